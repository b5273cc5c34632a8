"""One operation in a graph."""

from math import prod
from typing import Any, NamedTuple

from .._arrays import Shape


class Node(NamedTuple):
    op: str  # A row of `OPERATIONS`, which also says what `attr` holds.
    args: tuple[int, ...]  # The places of its arguments in the graph.
    attr: Any
    shape: Shape
    dtype: str
    subgraphs: tuple[Any, ...] = ()  # Graphs that belong to the operation, as a body belongs to a loop.

    @property
    def size(self) -> int:
        return prod(self.shape)
