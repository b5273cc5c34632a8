"""Follows single elements through a graph, for all channels at once, to give a graph of scalars."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

from .._arrays import Shape
from .._graph.dtypes import HALVES
from .._graph.graph import Graph
from .._graph.index_maps import Reading, broadcast
from .._graph.node import Node
from .._graph.operations import OPERATIONS
from .._graph.tape import Tape
from .._graph.tracer import Tracer

# In channel c, the element at the flat position `start + step * c`; or the same for an index on one axis.
Element = tuple[int, int]
Value = tuple[int, Element]  # A node, and one of its elements.


MAX_FUSED_PRODUCT = 2  # With so few terms, storing a product costs more than computing it.


class NotScalar(Exception):
    """An element does not follow from the same scalars in every channel, or from few enough."""


def _unravel(element: Element, shape: Shape, channels: int) -> list[Element]:
    first, second = element[0], element[0] + element[1]
    index = []
    for size in reversed(shape):
        (first, start), (second, following) = divmod(first, size), divmod(second, size)
        index.append((start, following - start))
        if not 0 <= start + (following - start) * (channels - 1) < size:
            raise NotScalar
    return index[::-1]


def _read(index: Sequence[Element], index_map: Sequence[Reading], shape: Shape, channels: int) -> list[Element]:
    """The elements of an argument of this `shape` that the result's element at `index` reads."""
    found = [(0, 0)]
    for (axis, start, step), size in zip(index_map, shape, strict=True):
        if axis is None:
            found = [(at * size + k, by * size) for at, by in found for k in range(size)]
            continue
        start, step = start + step * index[axis][0], step * index[axis][1]
        low, high = sorted((start, start + step * (channels - 1)))
        if high < 0 or low >= size:
            return []
        if low < 0 or high >= size:  # Some channels read this argument, and some another.
            raise NotScalar
        found = [(at * size + start, by * size + step) for at, by in found]
    return found


def _sources(graph: Graph, node: Node, elements: Iterable[Element], channels: int) -> Iterator[list[Value]]:
    """For each of these elements of a node, the values that it is computed from."""
    operation, args = OPERATIONS[node.op], [graph.nodes[arg] for arg in node.args]
    maps = operation.index_maps(node, args)
    for element in elements:
        if operation.kind == "opaque" or (node.op == "eye" and element[1]):
            raise NotScalar
        found: list[Value] = []
        for at, arg, index_map in zip(node.args, args, maps, strict=True):
            if index_map is None or (operation.index_maps is broadcast and arg.size in (1, node.size)):
                found.append((at, element if arg.size == node.size else (0, 0)))
            else:
                index = _unravel(element, node.shape, channels)
                found += [(at, each) for each in _read(index, index_map, arg.shape, channels)]
        yield found


def _constant(value: Tracer) -> Any:
    op, _, attr = value.tape.nodes[value.index][:3]
    return attr if op == "const" else None


def _simplified(tape: Tape, op: str, attr: Any, dtype: str, args: Sequence[Tracer]) -> Tracer:
    """One scalar operation. Derivatives are full of zeros and ones, which vanish here."""
    known = [_constant(arg) for arg in args]
    if op in ("chain", "cast", "negative") and 0 in known:
        return tape.constant(0, dtype)
    if op in ("chain", "multiply") and 1 in known:
        return args[1 - known.index(1)]
    if op == "add" and 0 in known:
        return args[1 - known.index(0)]
    if op == "where" and args[1].index == args[2].index:
        return args[1]
    return tape.add(op, args, attr, (), dtype)


def _scalar(tape: Tape, node: Node, element: Element, args: list[Tracer]) -> Tracer:
    if node.op in ("const", "eye"):
        return tape.constant(node.attr if node.op == "const" else element[0] % (node.shape[0] + 1) == 0, node.dtype)
    if node.op == "matmul":
        pairs = zip(args[: len(args) // 2], args[len(args) // 2 :], strict=True)
        args = [_simplified(tape, "chain", node.attr, node.dtype, pair) for pair in pairs]
    match OPERATIONS[node.op].kind:
        case "elementwise":
            return _simplified(tape, node.op, node.attr, node.dtype, args)
        case "view" | "join":
            return args[0]
        case "sum":
            terms = args or [tape.constant(0, node.dtype)]
            return reduce(lambda *pair: _simplified(tape, "add", None, node.dtype, pair), terms)
    raise KeyError(node.op)


def is_bulky(graph: Graph, node: Node) -> bool:
    """Whether the library computes a node faster, for all of time at once, than a kernel would in passing."""
    if node.op != "matmul":
        return node.op == "sum"
    return node.dtype in HALVES or graph.nodes[node.args[0]].shape[-1] > MAX_FUSED_PRODUCT


class Scalars:
    """Which scalars the `wanted` values come from, down to the `leaves`.

    A leaf is an input, a `given` node, or a `hoistable` node that is better computed whole or has no scalar form.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Iterable[Value],
        channels: int,
        hoistable: Collection[int],
        limit: int,
        given: Collection[int] = (),
    ) -> None:
        self.graph = graph
        self.leaves: dict[int, list[Element]] = {}
        self.sources: dict[Value, list[Value]] = {}
        needs: list[dict[Element, None]] = [{} for _ in graph.nodes]
        for index, element in wanted:
            needs[index][element] = None
        for index in reversed(range(len(graph.nodes))):
            node = graph.nodes[index]
            try:
                if node.op == "input" or index in given or (index in hoistable and is_bulky(graph, node)):
                    raise NotScalar
                found, kind = {}, OPERATIONS[node.op].kind
                for element, sources in zip(needs[index], _sources(graph, node, needs[index], channels), strict=True):
                    found[index, element] = sources
                    limit -= len(sources) if kind == "sum" else kind == "elementwise"
                    if limit < 0:
                        raise NotScalar
            except NotScalar:
                if limit < 0 or (node.op != "input" and index not in given and index not in hoistable):
                    raise
                if needs[index]:
                    self.leaves[index] = list(needs[index])
                continue
            self.sources.update(found)
            for arg, element in (source for sources in found.values() for source in sources):
                needs[arg][element] = None

    def build(self, tape: Tape, leaves: dict[Value, Tracer]) -> dict[Value, Tracer]:
        """Every scalar, on `tape`, given those of the leaves."""
        values = dict(leaves)
        for (index, element), sources in sorted(self.sources.items()):
            values[index, element] = _scalar(tape, self.graph.nodes[index], element, [values[s] for s in sources])
        return values
