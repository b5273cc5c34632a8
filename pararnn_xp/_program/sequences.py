"""Takes the batch out of a traced step, leaving the step of one sequence, whatever the batch's size."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from .._arrays import Array, Shape
from .._errors import Untraceable
from .._graph.graph import Graph
from .._graph.index_maps import Reading
from .._graph.node import Node
from .._graph.operations import OPERATIONS
from .._graph.tape import Tape
from .._graph.tracer import Tracer

# For each axis of a value, the axis of the batch that runs along it, counted from the end, or None.
BatchAxes = tuple[int | None, ...]
MIXED = "it mixes the sequences of the batch"


class Source(NamedTuple):
    """How an argument of the step becomes (*batch, [time], *features)."""

    leaf: int
    order: tuple[int, ...] | None  # Of its axes, with time among them. None where it needs no arranging.
    lead: Shape
    features: Shape
    timed: bool

    def arrange(self, xp: Any, array: Array) -> Array:
        if self.order is None:
            return array
        time = (array.shape[self.order[sum(size != 1 for size in self.lead)]],) if self.timed else ()
        array = array if self.order == tuple(range(array.ndim)) else xp.permute_dims(array, self.order)
        return xp.reshape(array, (*self.lead, *time, *self.features))


def _usual(shape: Shape) -> BatchAxes:
    """The axes of a value whose last axis holds its features."""
    return tuple(
        axis - len(shape) + 1 if size != 1 and axis < len(shape) - 1 else None for axis, size in enumerate(shape)
    )


def _source(leaf: int, node: Node, axes: BatchAxes, time_first: bool) -> Source:
    timed = node.attr == "input"
    if axes == _usual(node.shape) and (not time_first or len(axes) == 1 or node.attr == "number"):
        return Source(leaf, None, (), node.shape[-1:], timed)
    if not (timed or time_first) and all(axis is None for axis in axes):
        return Source(leaf, None, (), node.shape, timed)
    batch = {which: axis for axis, which in enumerate(axes) if which is not None}
    rest = [axis for axis, which in enumerate(axes) if which is None]
    lead = tuple(node.shape[batch[which]] if which in batch else 1 for which in range(min(batch, default=0), 0))
    order = [*(batch[which] for which in sorted(batch)), *rest]
    if timed:
        time = 0 if time_first else len(axes) - 1
        order = [axis + (axis >= time) for axis in order]
        order.insert(len(batch), time)
    return Source(leaf, tuple(order), lead, (prod(node.shape[axis] for axis in rest),), timed)


def _place(shape: Shape, axis: int) -> tuple[int, int]:
    """A reshape keeps an axis if it keeps its size and the count before it. Any size but 1 can stand in for zero."""
    return prod(size or 7 for size in shape[:axis]), shape[axis]


def _argument_axes(graph: Graph, node: Node, axes: BatchAxes) -> list[BatchAxes]:
    """Where the batch runs in each of a node's arguments."""

    def flattened(shape: Shape) -> BatchAxes:
        places = {_place(node.shape, axis): batch for axis, batch in enumerate(axes) if batch is not None}
        found = tuple(places.pop(_place(shape, axis), None) for axis in range(len(shape)))
        if places:
            raise Untraceable(MIXED)
        return found

    def followed(reading: Reading, size: int) -> int | None:
        if reading.axis is None or not reading.step or axes[reading.axis] is None:
            return None
        if (reading.start, reading.step, size) != (0, 1, node.shape[reading.axis]):
            raise Untraceable(MIXED)
        return axes[reading.axis]

    args = [graph.nodes[arg] for arg in node.args]
    pairs = zip(args, OPERATIONS[node.op].index_maps(node, args), strict=True)
    return [flattened(arg.shape) if each is None else tuple(map(followed, each, arg.shape)) for arg, each in pairs]


def per_sequence(graph: Graph, lanes: Sequence[BatchAxes] | None = None) -> tuple[Graph, tuple[Source, ...]]:
    """The graph with every batch axis cut to length 1, and where each of its inputs comes from.

    In `scan`, time is the first axis of an input, and `lanes` says where the batch runs in each of the graph's outputs.
    In `solve` it is the last but one, and the batch is all axes but the last.
    """
    of_outputs = [_usual(node.shape) for node in graph.results] if lanes is None else lanes
    of_carry = dict(zip(graph.with_role("state"), of_outputs, strict=False))
    needs: list[dict[BatchAxes, list[BatchAxes]]] = [{} for _ in graph.nodes]  # And their arguments' axes.
    for index, axes in (*of_carry.items(), *zip(graph.outputs, of_outputs, strict=True)):
        needs[index][axes] = []
    for node, wanted in zip(reversed(graph.nodes), reversed(needs), strict=True):
        for axes in wanted:
            wanted[axes] = _argument_axes(graph, node, axes)
            for arg, theirs in zip(node.args, wanted[axes], strict=True):
                needs[arg][theirs] = []
    if any(len(needs[index]) > 1 for index in of_carry):
        raise Untraceable(MIXED)

    tape, sources = Tape(), []
    values: dict[tuple[int, BatchAxes], Tracer] = {}
    for index, node in enumerate(graph.nodes):
        for axes, of_args in needs[index].items():
            shape = tuple(size if batch is None else 1 for batch, size in zip(axes, node.shape, strict=True))
            if node.op == "input":
                sources.append(_source(graph.inputs.index(index), node, axes, lanes is not None))
                value = tape.xp.reshape(tape.input(node.attr, sources[-1].features, node.dtype), shape)
            else:
                args = [values[each] for each in zip(node.args, of_args, strict=True)]
                value = tape.copy(node._replace(shape=shape), args)
            values[index, axes] = value
    outputs = [values[each] for each in zip(graph.outputs, of_outputs, strict=True)]
    return tape.finish([tape.xp.reshape(value, (value.size,)) for value in outputs]), tuple(sources)
