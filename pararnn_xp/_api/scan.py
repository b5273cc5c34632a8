"""`scan`, which is `jax.lax.scan` for every library."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arrays import Array, cast, dtype_named, is_array, is_compiling
from .._capture import trees
from .._capture.arguments import STATE, Arguments, ScanArguments
from .._capture.calling import Convention, Operands, Step, nested
from .._capture.capture import Untraced
from .._capture.compiled import uncut
from .._capture.number import values_of
from .._capture.scan_step import ScanLoop, trace_scan
from .._capture.trace import Traced
from .._program.plan import Plan
from .._runtime.backend import Backend
from .._runtime.scanning import Scanning
from .._solvers.job import Job
from .._solvers.options import Method, as_method
from .cell import Cell
from .executable import is_repeatable, look_up
from .explain import report
from .problem import CapturedCall

SCAN_LABELS = ("init", "xs", "params")


class ScanProblem(CapturedCall):
    """A call in `scan`'s convention."""

    def __init__(
        self, step: Step, nested: Any, backend: str | None, reverse: bool, steps: Any, trace: Any = trace_scan
    ):
        arguments = ScanArguments((*nested, None, None, None), backend, SCAN_LABELS, self.opens_params(step))
        super().__init__(step, arguments, Convention(trace, ScanLoop), reverse, steps)

    @staticmethod
    def opens_params(step: Step) -> bool:
        return isinstance(step, Cell)

    def operands(self, masks: Sequence[Array | None]) -> Operands:
        arguments = self.arguments
        carry = as_carried(self.backend, arguments.state, self.form.carried) if self.form.carried else arguments.state
        return Operands(carry, arguments.inputs, self.parameters())

    def runs_as_loop(self, method: Method) -> str | None:
        return self.captured.reason if isinstance(self.captured, Untraced) else None

    def main_job(self, method: Method) -> tuple[Plan, Job] | None:
        if isinstance(self.captured, Untraced):
            return None
        scanning = Scanning.of(self.backend, self.captured.trace, method, self.steps)
        plan = scanning.main.plan
        steps = scanning.block(self.steps, needs_gradient=False)
        return None if plan is None else (plan, scanning.job(scanning.main, steps))

    def check_outputs_fit(self) -> None:
        if isinstance(self.captured, Traced) and not self.backend.compiling():
            size = self.steps * self.captured.trace.stored_bytes
            self.check_fits(size, "ys", "Give out less, add it up in the carry, or scan a part of xs at a time.")

    def execute(self, method: Method) -> tuple[Any, Any]:
        self.check_outputs_fit()
        with self.working():
            if isinstance(self.captured, Untraced):
                loop = self.captured.loop
                return _restored(loop.arguments, loop.form.structure, *loop.finish()[:2])
            results = self.backend.execute(self.captured.trace, method, (), self.steps, self.leaves, [])
            return self.restored(results[: len(self.arguments.state)], results[len(self.arguments.state) :])

    def restored(self, carry: Sequence[Array], ys: Sequence[Array]) -> tuple[Any, Any]:
        return _restored(self.arguments, self.form.structure, as_carried(self.backend, carry, self.form.final), ys)


def as_carried(backend: Backend, leaves: Sequence[Any], types: Sequence[str]) -> list[Array]:
    xp, pairs = backend.xp, zip(leaves, types, strict=True)
    return [
        cast(xp, leaf, name)
        if is_array(leaf)
        else xp.full((), leaf, dtype=dtype_named(xp, name), device=backend.device)
        for leaf, name in pairs
    ]


def _restored(
    arguments: Arguments, structure: trees.Structure, carry: Sequence[Any], ys: Sequence[Any]
) -> tuple[Any, Any]:
    carry, ys = ([arguments.restore(array) for array in group] for group in (carry, ys))
    return nested(arguments, STATE, carry), trees.unflatten(structure, ys)


class _ScanExecutable:
    """Takes the leaves of init, xs and params, and gives what `ScanProblem.execute` does. It keeps none of them."""

    def __init__(self, problem: ScanProblem, method: Method) -> None:
        traced, arguments = problem.captured, problem.arguments
        assert isinstance(traced, Traced)
        self.reach, self.captured, self.form, self.steps = traced.reach, traced.captured, traced.form, problem.steps
        self.scanning = Scanning.of(problem.backend, traced.trace, method, problem.steps)
        self.parts, self.first_param = len(arguments.state), len(arguments.state) + len(arguments.inputs)
        self.structure = trees.flatten(arguments.trees[STATE])[1]

    def __call__(self, leaves: list[Any]) -> tuple[Any, Any]:
        backend, form, params = self.scanning.backend, self.form, leaves[self.first_param :]
        with backend.semantics.working_on(backend.device):
            given = as_carried(backend, leaves[: self.parts], form.carried) + leaves[self.parts : self.first_param]
            given += [*filter(is_array, params), *values_of(self.captured, params)]
            carry, ys = self.scanning.run(dict(zip(self.scanning.plan.graph.inputs, given, strict=True)), self.steps)
            carry = carry if form.final == form.carried else as_carried(backend, carry, form.final)
        return trees.unflatten(self.structure, carry), trees.unflatten(form.structure, ys)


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
        step.keep(key, _ScanExecutable(problem, method))
    return results
