"""`map` and `scan` as sweeps over chunks of time, for a backend whose sweep is a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import isqrt, prod

from .._arrays import Array, Shape
from .._methods.scan import chunked_scan
from .._methods.spans import Chunks, Span
from .._plan.program import Program
from .._plan.unroll import can_unroll
from .base import Backend


class Chunking(Backend, ABC):
    @abstractmethod
    def lanes_wanted(self) -> int:
        """How many lanes keep the device busy."""

    def unrolls(self, program: Program) -> bool:
        """Whether a sweep of the program is a kernel of scalar code."""
        return can_unroll(program)

    def _chunks(self, program: Program, batch: Shape, length: int, most: int) -> Chunks:
        count = min(most, self.lanes_wanted() // (prod(batch) * program.channels))
        return Chunks(batch, length, length // max(count, 1), program.reverse)

    def map(
        self,
        program: Program,
        batch: Shape,
        length: int,
        operands: Sequence[Array],
        outputs: Sequence[Array] | None = None,
    ) -> list[Array]:
        if not self.unrolls(program):
            return super().map(program, batch, length, operands)
        if not length * prod(batch):
            return self.sweep(program, Span.whole(batch, length), operands, outputs)
        chunks = self._chunks(program, batch, length, length)
        head = self.sweep(program, chunks.head, operands, outputs) if chunks.head.steps else None
        results = self.sweep(program, chunks.span(0, chunks.size), operands, head or outputs)
        for at, port in enumerate(program.results):
            if port.role == "total":
                results[at] = self.xp.sum(results[at], axis=-2) + (head[at] if head else 0)
        return results

    def scan(self, program: Program, batch: Shape, length: int, operands: Sequence[Array]) -> list[Array]:
        if not self.unrolls(program):
            return super().scan(program, batch, length, operands)
        chunks = self._chunks(program, batch, length, isqrt(length))
        if length < 256 or chunks.number < 4:
            return self.sweep(program, Span.whole(batch, length), operands)
        return chunked_scan(self, program, chunks, operands)
