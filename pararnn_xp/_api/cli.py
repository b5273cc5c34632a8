"""The `pararnn-xp` command."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .._errors import Error
from .._runtime.cache import cache_folder
from .._runtime.registry import backends


def _info(_: argparse.Namespace) -> int:
    print(f"pararnn-xp {version('pararnn-xp')}, with kernels cached in {cache_folder()}")
    for name, info in backends().items():
        print(f"{name:<10} {'; '.join(info.devices) if info.available else f'unavailable: {info.reason}'}")
    return 0


def _progress(checks: list[Any]) -> Iterator[Any]:
    for at, check in enumerate(checks):
        print(f"\r\033[K{at}/{len(checks)} {check.name}", end="", file=sys.stderr, flush=True)
        yield check
    print("\r\033[K", end="", file=sys.stderr)


def _conformance(options: argparse.Namespace) -> int:
    import pararnn_xp_conformance as suite  # It is a user of this package, and no part of it.

    if options.list:
        print("\n".join(check.name for check in suite.select(*options.select)))
        return 0
    report = suite.run(
        options.backend,
        options.select,
        seed=options.seed,
        full=options.full,
        expected_failures=options.expected_failures,
        progress=_progress if sys.stderr.isatty() else iter,
    )
    print(report.to_markdown())
    for path, text in ((options.json, report.to_json()), (options.markdown, report.to_markdown())):
        if path:
            path.write_text(text + "\n", "utf-8")
    return 0 if report.ok else 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pararnn-xp")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="list the backends, their devices, and why any is unavailable")
    info.set_defaults(run=_info)
    suite = commands.add_parser("conformance", help="check backends against the plain loop, and against each other")
    suite.set_defaults(run=_conformance)
    suite.add_argument("--backend", action="append", default=[], metavar="NAME", help="may be repeated; all by default")
    suite.add_argument(
        "-k", "--select", action="append", default=[], metavar="TEXT", help="checks whose names hold this"
    )
    suite.add_argument("--list", action="store_true", help="print the checks' names, and run none")
    suite.add_argument("--full", action="store_true", help="run the largest inputs too")
    suite.add_argument("--seed", type=int, default=0)
    suite.add_argument("--expected-failures", type=Path, metavar="TOML")
    suite.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    suite.add_argument("--markdown", type=Path, metavar="FILE", help="write the table here too")
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except (Error, OSError, ImportError) as error:
        parser.exit(2, f"pararnn-xp: {error}\n")
