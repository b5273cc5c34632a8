"""`map` and `scan` as sweeps over chunks of time, for a backend whose sweep is a kernel."""

from abc import abstractmethod
from collections.abc import Sequence
from math import isqrt, prod
from typing import Any

from .._arrays import Array, Shape
from .._codegen.scalar import can_unroll
from .._program.program import Program
from .._program.spans import Chunks, Span
from .._solvers.parallel_scan import chunked_scan
from .backend import Backend


class Chunking(Backend):
    @abstractmethod
    def lanes_wanted(self) -> int:
        """How many lanes keep the device busy."""

    def unrolls(self, program: Program) -> bool:
        """Whether a sweep of the program is a kernel of scalar code."""
        return can_unroll(program)

    def _chunks(self, program: Program, batch: Shape, length: int, most: int) -> Chunks:
        count = min(most, self.lanes_wanted() // (prod(batch) * program.channels))
        return Chunks(batch, length, length // max(count, 1), program.reverse)

    def map(self, program: Program, batch: Shape, length: int, operands: Sequence[Array], outputs: Any = None) -> Any:
        if not self.unrolls(program):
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
        if not self.unrolls(program):
            return super().scan(program, batch, length, operands)
        chunks = self._chunks(program, batch, length, isqrt(length))
        if length < 256 or chunks.number < 4:
            return self.sweep(program, Span.whole(batch, length), operands)
        return chunked_scan(self, program, chunks, operands)
