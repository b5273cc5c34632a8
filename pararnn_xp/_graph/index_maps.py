"""Which elements of its arguments each element of a node is computed from.

An operation gives one map for each argument. The planner follows them to find lanes, and to lower a graph to scalars.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from .node import Node


class Reading(NamedTuple):
    """An argument's index on one axis is `start + step * i`, where the result's index on `axis` is `i`.

    With no `axis`, every index is read, as in a sum. Where the index is out of range, the argument is not read.
    """

    axis: int | None
    start: int = 0
    step: int = 1


# A reading for each of the argument's axes. None means that each element keeps its place in the flattened array.
IndexMap = tuple[Reading, ...] | None
SUMMED = Reading(None)


def _aligned(sizes: Sequence[int], rank: int) -> tuple[Reading, ...]:
    """Axes that line up with the last of `rank` axes. One of size 1 broadcasts."""
    return tuple(Reading(axis, 0, int(size != 1)) for axis, size in enumerate(sizes, rank - len(sizes)))


def broadcast(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    return [None if arg.shape == node.shape else _aligned(arg.shape, len(node.shape)) for arg in args]


def reshape(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    return [None]


def permute(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    return [tuple(Reading(node.attr.index(axis)) for axis in range(len(node.shape)))]


def slice_(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    return [tuple(Reading(axis, start, step) for axis, (start, step) in enumerate(node.attr))]


def concat(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    offsets = accumulate((arg.shape[node.attr] for arg in args[:-1]), initial=0)
    return [tuple(Reading(axis, -at * (axis == node.attr)) for axis in range(len(node.shape))) for at in offsets]


def sum_(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    return [tuple(SUMMED if axis in node.attr else Reading(axis) for axis in range(len(node.shape)))]


def matmul(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    rank = len(node.shape)
    left, right = (_aligned(arg.shape[:-2], rank - 2) for arg in args)
    return [(*left, Reading(rank - 2), SUMMED), (*right, SUMMED, Reading(rank - 1))]


def everything(node: Node, args: Sequence[Node]) -> list[IndexMap]:
    return [(SUMMED,) * len(arg.shape) for arg in args]


def follow(index_map: IndexMap, node: Node, arg: Node, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of these flat `positions` in a node that sums nothing: which read the argument, and its flat positions there."""
    reads, flat = np.ones(positions.shape, bool), np.zeros_like(positions)
    if index_map is None:
        return reads, positions
    index = np.unravel_index(positions, node.shape or (1,))
    for (axis, start, step), size in zip(index_map, arg.shape, strict=True):
        assert axis is not None
        own = start + step * index[axis]
        reads, flat = reads & (own >= 0) & (own < size), flat * size + own
    return reads, flat
