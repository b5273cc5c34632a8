"""The three primitives, built from launches of a kernel that sweeps."""

from abc import abstractmethod
from collections.abc import Sequence
from math import isqrt, prod
from typing import Any

from .._arrays import Array, Shape
from .._codegen.dense import has_kernel
from .._codegen.scalar import can_unroll
from .._program.program import Program
from .._program.spans import Chunks, Span
from .._solvers.executor import Outputs
from .._solvers.job import Job
from .._solvers.parallel_scan import chunked_scan
from .backend import Backend


class LaunchingBackend(Backend):
    """A program that has no kernel is left to the Array API."""

    has_kernel, can_unroll = staticmethod(has_kernel), staticmethod(can_unroll)

    @abstractmethod
    def lanes_wanted(self) -> int:
        """How many lanes keep the device busy."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Array:
        """A result for `launch` to fill."""

    @abstractmethod
    def launch(self, program: Program, span: Span, operands: Sequence[Array], results: list[Array]) -> list[Array]:
        """Sweeps by a kernel, and returns the `results`, filled."""

    def sweep(self, program: Program, span: Span, operands: Sequence[Array], outputs: Outputs = None) -> list[Array]:
        if not self.has_kernel(program):
            return super().sweep(program, span, operands, outputs)
        given = dict(enumerate(outputs or (), len(program.state)))
        shapes = enumerate((span.result_shape(program, port), port.dtype) for port in program.results)
        return self.launch(
            program, span, operands, [given[at] if at in given else self.empty(*it) for at, it in shapes]
        )

    def fill_by_sweeps(self, job: Job, operands: Sequence[Any], guess: Any, results: Any, store: Any) -> None:
        """The core's solvers on a resolved job. Outputs go straight into their buffers; `store` gets the rest."""
        found = self.run_solvers(job, operands, guess, job.program.group(results).outputs)
        for buffer, value in zip(results, found, strict=False):
            if value is not buffer:
                store(buffer, value)

    def jacobian_pays(self, job: Job) -> bool:
        """A dense Jacobian has no kernel, and array calls cannot beat a loop that has one."""
        return not self.has_kernel(job.program) and super().jacobian_pays(job)

    def _chunks(self, program: Program, batch: Shape, length: int, most: int) -> Chunks:
        count = min(most, self.lanes_wanted() // (prod(batch) * program.channels))
        return Chunks(batch, length, length // max(count, 1), program.reverse)

    def map(self, program: Program, batch: Shape, length: int, operands: Sequence[Array], outputs: Any = None) -> Any:
        if not self.can_unroll(program):
            return super().map(program, batch, length, operands)
        if not length * prod(batch):
            return self.sweep(program, Span.whole(batch, length), operands, outputs)
        chunks = self._chunks(program, batch, length, length)
        before: Sequence[Any] = [0] * len(program.totals)
        if chunks.head.steps:
            _, outputs, before = program.group(self.sweep(program, chunks.head, operands, outputs))
        _, outputs, totals = program.group(self.sweep(program, chunks.span(0, chunks.size), operands, outputs))
        return [*outputs, *(self.xp.sum(part, axis=-2) + head for part, head in zip(totals, before, strict=True))]

    def scan(self, program: Program, batch: Shape, length: int, operands: Sequence[Array]) -> list[Array]:
        if not self.can_unroll(program):
            return super().scan(program, batch, length, operands)
        chunks = self._chunks(program, batch, length, isqrt(length))
        if length < 256 or chunks.number < 4:
            return self.sweep(program, Span.whole(batch, length), operands)
        return chunked_scan(self, program, chunks, operands)


class Borrower(LaunchingBackend):
    """The core's solvers on a framework's own arrays and memory, with another backend's `kernels`, if there are any."""

    kernels: Any

    def lanes_wanted(self) -> int:
        return self.kernels.lanes_wanted()

    def has_kernel(self, program: Program) -> bool:
        return self.kernels is not None and has_kernel(program)

    def can_unroll(self, program: Program) -> bool:
        return self.kernels is not None and can_unroll(program)
