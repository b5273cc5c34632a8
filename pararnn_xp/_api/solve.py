"""`solve`, and what it returns."""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

from .._arrays import Array, is_compiling, namespace
from .._capture.compiled import uncut
from .._runtime.registry import working_with
from .._solvers.options import Method, as_method
from .cell import Cell
from .executable import Executable, is_repeatable, look_up
from .explain import report
from .problem import Problem


class Solution(NamedTuple):
    """A trajectory. Its diagnostics are 0-d arrays on the device, so that making them waits for nothing."""

    states: Any
    """The state after each step, (..., T, D), nested as `h0` is."""
    final: Any
    """The last state, (..., D), from which a later call can go on."""
    status: Array
    """The four diagnostics below, in one array."""

    @property
    def iterations(self) -> Array:
        """Newton's updates, or shooting's passes. The loop takes none."""
        xp = namespace(self.status)
        with working_with(self.status):
            return xp.astype(self.status[..., 0], xp.int32)

    @property
    def residual(self) -> Array:
        """The largest mismatch between a state and the step that leads to it, at the last check."""
        return self.status[..., 1]

    @property
    def converged(self) -> Array:
        """False only for an iterate from `Newton(finish=False)`."""
        return self._flag(2)

    @property
    def fell_back(self) -> Array:
        """Whether the iteration stalled, so that the loop finished the job."""
        return self._flag(3)

    def _flag(self, at: int) -> Array:
        with working_with(self.status):
            return (self.status != 0)[..., at]


def solve(
    step: Callable[..., Any],
    h0: Any,
    xs: Any,
    params: Any = None,
    *,
    method: str | Method = "auto",
    backend: str | None = None,
    reverse: bool = False,
    lengths: Array | None = None,
    resets: Array | None = None,
    guess: Any = None,
    steps: int | None = None,
) -> Solution:
    """What `for x in xs: h = step(h, x, params)` gives, to rounding, with every state kept.

    step: one step, as Array API code for any leading axes, or a `Cell`.
    h0: the first state, (..., D), or such arrays in tuples, lists, dicts, dataclasses or registered pytrees.
    xs: the inputs, (..., T, F), nested likewise; or None, with `steps=T`.
    params: arrays and Python numbers, nested likewise. They broadcast as they would in the loop.
    method: "auto", "sequential", "shooting", "newton", "quasi" or "elk", or its options object.
    backend: a backend's name. By default the arrays choose it.
    reverse: run from the last valid step to the first.
    lengths: (...), each sequence's length. States past it are zero, and `final` is its last state.
    resets: (..., T), true where a step starts from `h0`.
    guess: a trajectory, shaped like `states`, to start iterating from.
    """
    return _solve(step, (h0, xs, params, lengths, resets, guess), as_method(method), backend, reverse, steps)


@uncut
def _solve(step: Any, nested: Any, method: Method, backend: str | None, reverse: bool, steps: int | None) -> Solution:
    key = None
    if isinstance(step, Cell) and nested[3] is nested[4] is nested[5] is None and not is_compiling():
        executable, leaves, key = look_up(step, nested[:3], backend, steps, method, bool(reverse))
        if executable:
            return Solution(*executable(leaves))
    problem = Problem(step, nested, backend, reverse, steps)
    report(problem, method)
    solution = Solution(*problem.execute(method))
    if key and is_repeatable(problem, leaves) and all(map(is_, problem.arguments.state, problem.leaves)):
        step.keep(key, Executable(problem, method, leaves))
    return solution
