"""Finds the axes of a scan's carry along which its step is independent, wherever they stand.

This only proposes them. `per_sequence` checks that they are independent.
"""

from collections import defaultdict
from math import prod
from typing import NamedTuple

from .._graph.graph import Graph
from .._graph.index_maps import IndexMap
from .._graph.node import Node
from .._graph.operations import OPERATIONS
from .._graph.tape import Tape
from .._graph.tracer import Tracer

MAX_REPETITION = 32  # A result that lacks the axis is worked out again in each lane. This bounds that waste.
MIN_SPREAD = 256  # For a smaller value, copying a parameter in each call would cost more than it gains.
NodeAxis = tuple[int, int]


class LaneAxis(NamedTuple):
    size: int
    places: tuple[int | None, ...]  # Which axis it is of each of the graph's outputs, if any.


def _followed(node: Node, arg: Node, index_map: IndexMap) -> dict[int, int]:
    """The axes of an argument that pass unchanged into axes of the node."""
    if index_map is None:
        ours = {(prod(node.shape[:axis]), size): axis for axis, size in enumerate(node.shape)}
        keys = [(prod(arg.shape[:axis]), size) for axis, size in enumerate(arg.shape)]
        return {axis: ours[key] for axis, key in enumerate(keys) if key in ours}
    return {
        axis: to
        for axis, (to, start, step) in enumerate(index_map)
        if to is not None and (start, step, node.shape[to]) == (0, 1, arg.shape[axis])
    }


def _classes(graph: Graph) -> list[set[NodeAxis]]:
    """Groups of axes that lead into each other, and that no operation on the carry cuts, joins or sums."""
    carry, neighbours, broken = graph.with_role("state"), defaultdict(list), set[NodeAxis]()
    moving = graph.dependents(carry)

    def join(first: NodeAxis, second: NodeAxis) -> None:
        neighbours[first].append(second)
        neighbours[second].append(first)

    for index in moving:
        node = graph.nodes[index]
        args = [graph.nodes[at] for at in node.args]
        for at, arg, index_map in zip(node.args, args, OPERATIONS[node.op].index_maps(node, args), strict=True):
            if at in moving:
                followed = _followed(node, arg, index_map)
                broken |= {(at, axis) for axis in range(len(arg.shape)) if axis not in followed}
                for axis, to in followed.items():
                    join((at, axis), (index, to))
    for before, after in zip(carry, graph.outputs, strict=False):
        for axis in range(len(graph.nodes[before].shape)):
            join((before, axis), (after, axis))

    found: list[set[NodeAxis]] = []
    for start in [(at, axis) for at in graph.outputs for axis, size in enumerate(graph.nodes[at].shape) if size > 1]:
        if not any(start in each for each in found):
            group, waiting = {start}, [start]
            while waiting:
                waiting += (new := set(neighbours[waiting.pop()]) - group)
                group |= new
            found.append(group)
    return [group for group in found if group.isdisjoint(broken) and len(dict(group)) == len(group)]


def find_lanes(graph: Graph) -> list[LaneAxis]:
    """In the order in which they first stand. Unconnected axes of one size count as one, so that they share lanes."""
    merged: list[tuple[int, dict[int, int]]] = []
    for group in map(dict, _classes(graph)):
        size = next(graph.nodes[at].shape[axis] for at, axis in group.items())
        alike = [other for count, other in merged if count == size and other.keys().isdisjoint(group)]
        if alike:
            alike[0].update(group)
        else:
            merged.append((size, group))
    lanes, sizes = [], [node.size for node in graph.results]
    for size, group in merged:
        places = tuple(group.get(at) for at in graph.outputs)
        grown = [each * size if place is None else each for each, place in zip(sizes, places, strict=True)]
        is_carried = any(at in group for at in graph.with_role("state"))
        if is_carried and sum(grown) <= MAX_REPETITION * sum(node.size for node in graph.results):
            lanes.append(LaneAxis(size, places))
            sizes = grown
    return lanes


def spread(graph: Graph) -> Graph:
    """The graph with its parameters broadcast before they meet the carry, so that each lane can be a channel."""
    tape, moving = Tape(), graph.dependents(graph.with_role("state"))
    timed = graph.dependents(graph.with_role("state", "input"))
    values: dict[int, Tracer] = dict(zip(graph.inputs, tape.inputs_of(graph), strict=True))
    for index, node in enumerate(graph.nodes):
        args = [values[at] for at in node.args]
        if index in moving and OPERATIONS[node.op].kind == "elementwise" and node.size >= MIN_SPREAD:
            args = [
                arg if at in timed or arg.size == 1 else tape.xp.broadcast_to(arg, node.shape)
                for at, arg in zip(node.args, args, strict=True)
            ]
        if index not in values:
            values[index] = tape.copy(node, args)
    return tape.finish([values[at] for at in graph.outputs])
