"""`scan`, which is `jax.lax.scan` for every library."""

from collections.abc import Callable
from typing import Any

from .._arrays import is_compiling
from .._capture.compiled import uncut
from .._solvers.options import Method, as_method
from .cell import Cell
from .executable import ScanExecutable, is_repeatable, look_up
from .explain import report
from .scan_problem import ScanProblem


def scan(
    f: Callable[..., Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    params: Any = None,
    method: str | Method = "auto",
    backend: str | None = None,
) -> tuple[Any, Any]:
    """The last carry and the stacked `ys` of `for x in xs: carry, y = f(carry, x)`. Nothing else is stored.

    f: one step, or a `Cell`. With `params` it is `f(carry, x, params)`. `y` may be None.
    init: the first carry: nested arrays of any shapes and types, or Python numbers.
    xs: nested arrays whose first axis is time; or None, with `length`.
    reverse: run from the last step to the first. `ys` stay in the order of `xs`.
    unroll: ignored. It is there for code that was written for `jax.lax.scan`.
    method, backend: as in `solve`.
    """
    return _scan(f, (init, xs, params), as_method(method), backend, reverse, length)


@uncut
def _scan(step: Any, nested: Any, method: Method, backend: str | None, reverse: bool, steps: Any) -> tuple[Any, Any]:
    key = None
    if isinstance(step, Cell) and not is_compiling():
        executable, leaves, key = look_up(step, nested, backend, steps, method, bool(reverse), "scan")
        if executable:
            return executable(leaves)
    problem = ScanProblem(step, nested, backend, reverse, steps)
    report(problem, method)
    results = problem.execute(method)
    if key and is_repeatable(problem, leaves):
        step.keep(key, ScanExecutable(problem, method, leaves))
    return results
