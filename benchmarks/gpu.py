"""Checks and times the library on a GPU, in parts that go on past a failure, and writes one report."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from pararnn_xp_conformance import select

import pararnn_xp as px

ROOT = Path(__file__).parent.parent
LIMIT_SECONDS = 470
COMMAND = [sys.executable, "-c", "import sys; from pararnn_xp._api.cli import main; sys.exit(main())"]
BACKENDS = ("cupy", "torch:cuda", "jax:cuda")
BENCHMARKS = ("gpu_channelwise", "gpu_layers", "gpu_linear", "gpu_dense")
# Between them, these launch each kind of kernel.
SANITIZED = (
    "methods.contract[s*-para_lstm]",
    "methods.contract[s*-gru]",
    "methods.contract[newton-para_gru]",
    "numerics.counters[parallel_scan]",
)


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def conformance(backend: str, *patterns: str) -> list[str]:
    return [*COMMAND, "conformance", "--backend", backend, *(f"--select={pattern}" for pattern in patterns)]


def parts(models: Path | None) -> dict[str, list[str]]:
    """The command for each part, by name."""
    groups = sorted({check.name.partition(".")[0] for check in select()})
    found = {"devices": [*COMMAND, "info"]}
    found |= {f"{backend} {group}": conformance(backend, f"{group}.") for backend in BACKENDS for group in groups}
    found["tests"] = [sys.executable, "-m", "pytest", "-q", "-rs", "tests/test_gpu.py"]
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck", "synccheck"):
            found[tool] = [sanitizer, "--tool", tool, "--error-exitcode", "1", *conformance("cupy", *SANITIZED)]
    options = ["--device", "cuda", *(["--models", str(models.resolve())] if models else [])]
    return found | {group: [sys.executable, "benchmarks/run.py", group, *options] for group in BENCHMARKS}


def attempt(command: list[str]) -> Outcome:
    start = time.perf_counter()
    try:
        done = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=LIMIT_SECONDS
        )
        verdict, output = "**failed**" if done.returncode else "ok", done.stdout
    except subprocess.TimeoutExpired as late:
        verdict, output = "**out of time**", late.stdout or b""
    return Outcome(verdict, time.perf_counter() - start, output.decode(errors="replace").strip())


def report(outcomes: dict[str, Outcome]) -> str:
    lines = ["# pararnn-xp on a GPU", "", "| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {outcome.verdict} | {outcome.seconds:.0f} |" for name, outcome in outcomes.items()]
    for name, outcome in outcomes.items():
        lines += ["", f"## {name}", "", "```", outcome.output, "```"]
    return "\n".join(lines) + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="pattern", default="", help="only the parts whose names match this expression")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="trained models and a sound, for gpu_dense")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    options, outcomes = parser.parse_args(arguments), {}
    chosen = {name: command for name, command in parts(options.models).items() if re.search(options.pattern, name)}
    if not chosen:
        parser.error(f"no part matches; there are {', '.join(parts(None))}")
    if not (cupy := px.backends()["cupy"]).available:
        parser.error(f"CuPy finds no GPU: {cupy.reason}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX would leave little of the card to the others.
    for at, (name, command) in enumerate(chosen.items(), 1):
        outcomes[name] = outcome = attempt(command)
        print(f"{at}/{len(chosen)} {name}: {outcome.verdict.strip('*')}, {outcome.seconds:.0f} s", flush=True)
        options.report.write_text(report(outcomes), "utf-8")  # After each part, so that an interruption loses none.
    print(f"Wrote {options.report}")
    return int(any(outcome.verdict != "ok" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
