"""Which steps a sweep covers."""

from typing import NamedTuple

from .._arrays import Shape
from .program import Port, Program


class Span(NamedTuple):
    """`steps` steps from time `start`, in sequences of `length` steps, run in the program's direction.

    With `chunks`, that many such stretches, `stride` steps apart, are run at once. The state and the
    totals then have an axis of chunks before their last.
    """

    batch: Shape
    length: int
    start: int
    steps: int
    chunks: int | None = None
    stride: int = 0

    @staticmethod
    def whole(batch: Shape, length: int) -> "Span":
        return Span(batch, length, 0, length)

    def result_shape(self, program: Program, port: Port) -> Shape:
        own = (self.length,) if port.role == "output" else () if self.chunks is None else (self.chunks,)
        return (*self.batch, *own, program.extent(port))


class Chunks(NamedTuple):
    """Time cut into equal chunks, in order of time. The steps left over are the `head`, which is run first."""

    batch: Shape
    length: int
    size: int
    reverse: bool

    @property
    def number(self) -> int:
        return self.length // self.size

    @property
    def head(self) -> Span:
        spare = self.length % self.size
        return Span(self.batch, self.length, self.length - spare if self.reverse else 0, spare)

    def span(self, first: int, stop: int) -> Span:
        """The steps from `first` to `stop` of every chunk, counted in the order that they are run."""
        start = self.size - stop if self.reverse else self.length % self.size + first
        return Span(self.batch, self.length, start, stop - first, self.number, self.size)

    def times(self, step: int) -> slice:
        """The time of one step of every chunk."""
        start = self.span(step, step + 1).start
        return slice(start, start + (self.number - 1) * self.size + 1, self.size)
