from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pararnn_xp import Error

from ._check import Check, Skip, select
from ._run import read_expected
from ._subject import Subject


def parametrize_with_checks(
    backend: str, *patterns: str, seed: int = 0, full: bool = False, expected_failures: str | Path | None = None
) -> Callable[[Any], Any]:
    """A pytest mark that gives a test the argument `check`, which it should call, once for each check that applies."""
    import pytest  # The command line does without it.

    def run(check: Check) -> None:
        try:
            Subject(backend, check, seed, full).run()
        except Skip as skip:
            pytest.skip(str(skip))

    def applies(check: Check) -> bool:
        try:
            Subject(backend, check, seed, full).require_applicable()
        except Error as error:  # If the backend is unavailable, each test says why.
            return not isinstance(error, Skip)
        return True

    expected = read_expected(expected_failures).get(backend, {})
    cases = []
    for check in filter(applies, select(*patterns)):
        marks = [pytest.mark.xfail(reason=expected[check.name], strict=True)] if check.name in expected else []
        cases.append(pytest.param(partial(run, check), id=check.name, marks=marks))
    return pytest.mark.parametrize("check", cases)
