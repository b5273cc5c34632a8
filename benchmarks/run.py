"""Times the library beside its peers, and prints a table for each group. Name some groups to run only those."""

import argparse
import re
import sys
from pathlib import Path

import chart
import drawn
import gpu_targets
import interfaces
import numpy as np
import series
import surface
import targets
from harness import Case, measure
from table import line, table

DOCS = Path(__file__).parent.parent / "docs"
ON_A_CPU = [targets.cpu_channelwise, targets.cpu_linear, targets.cpu_dense, series.cpu_series]
ON_A_GPU = [gpu_targets.gpu_channelwise, gpu_targets.gpu_layers, gpu_targets.gpu_linear, gpu_targets.gpu_dense]
ANYWHERE = [
    *(targets.never_converging, targets.growth, targets.overheads),
    *(surface.linear_solvers, surface.linearize, surface.methods, surface.untraceable, surface.layers),
    *(drawn.drawn_cells, drawn.drawn_scans, drawn.drawn_layers, drawn.auto),
]
GOALS = [*ON_A_CPU, *ON_A_GPU, targets.never_converging]
GROUPS = {group.__name__: group for group in ON_A_CPU + ON_A_GPU + ANYWHERE}


def settings(arguments=None):
    """What a group is given."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=", ".join(GROUPS))
    parser.add_argument(
        "-k", dest="pattern", default="", help="only the rows whose names match this regular expression"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if interfaces.has_gpu() else "cpu")
    parser.add_argument("--skip", action="append", default=[], metavar="INTERFACE", help="such as `compiled`")
    parser.add_argument("--seed", type=int, default=0, help="of the cells, shapes and data")
    parser.add_argument("--draws", type=int, default=24, help="in each group that draws at random")
    parser.add_argument(
        "--rounds", type=int, default=3, help="the turns that each call gets; thrice as many for a goal"
    )
    parser.add_argument(
        "--models", type=Path, metavar="FOLDER", help="trained models and a sound, for the dense groups"
    )
    parser.add_argument("--write", action="store_true", help="put the tables into the docs")
    run = parser.parse_args(arguments)
    if unknown := set(run.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    if run.write and (run.pattern or run.skip):
        parser.error("--write takes whole groups")
    run.interfaces = [each for each in interfaces.on(run.device) if each.name not in run.skip]
    run.eager = [each for each in run.interfaces if each.name != "compiled"]
    run.rng = lambda: np.random.default_rng(run.seed)
    return run


def measured(group, run):
    for each in group(run):
        if re.search(run.pattern, each.name):
            row = measure(each, run.rounds * (3 if group in GOALS else 1)) if isinstance(each, Case) else each
            print(line(row, list(row.ours)), row.profile, file=sys.stderr, flush=True)
            yield row


def publish(name, text):
    """Replaces what stands between the group's marks. A group that has none yet goes at the end of the tables."""
    marked = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    pages = {page: page.read_text("utf-8") for page in (DOCS / "performance.md", DOCS / "benchmarks.md")}
    if not any(re.search(marked, old) for old in pages.values()):
        pages[DOCS / "benchmarks.md"] += f"\n## {name}\n\n<!-- {name} -->\n<!-- end -->\n"
    for page, old in pages.items():
        page.write_text(re.sub(marked, lambda _: f"\n{text}\n\n", old, count=1), "utf-8")


def main():
    run = settings()
    for name in run.groups or GROUPS:
        if GROUPS[name] in ON_A_GPU and not interfaces.has_gpu():
            print(f"## {name}\n\n{GROUPS[name].__doc__}\n\nNot measured: there is no GPU.\n")
        elif rows := list(measured(GROUPS[name], run)):
            print(f"## {name}\n\n{table(rows)}\n", flush=True)
            if run.write:
                publish(f"{name} on {run.device}" if GROUPS[name] in ANYWHERE else name, table(rows))
    if run.write:
        chart.draw()


if __name__ == "__main__":
    main()
