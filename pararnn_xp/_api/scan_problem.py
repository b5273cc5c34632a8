"""A call in `scan`'s convention, checked and captured."""

from collections.abc import Sequence
from typing import Any

from .._arrays import Array, cast, dtype_named, is_array
from .._capture import trees
from .._capture.arguments import STATE, Arguments, ScanArguments
from .._capture.calling import Convention, Operands, Step, nested
from .._capture.capture import Untraced
from .._capture.scan_step import ScanLoop, trace_scan
from .._capture.trace import Traced
from .._program.plan import Plan
from .._runtime.backend import Backend
from .._runtime.scanning import Scanning
from .._solvers.job import Job
from .._solvers.options import Method
from .cell import Cell
from .problem import CapturedCall

SCAN_LABELS = ("init", "xs", "params")


class ScanProblem(CapturedCall):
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
