"""Reads the Jacobian's structure off one sequence's step, and hoists what need not be in the loop."""

from math import gcd
from typing import Any

from .._graph.graph import Graph
from .._graph.node import Node
from .._graph.tape import MAX_NODES, Tape
from .._graph.tracer import Tracer
from .elements import Element, NotScalar, Scalars, Value, is_bulky
from .program import MAX_SPARSE_SLOTS, Draft, Layout, Port, Program, Role

MAX_CHANNEL_SLOTS = 16  # The most numbers that the state of one channel may have.
MAX_FUSED_WEIGHTS = 2**15  # In float32, 128 kB, which stays in a core's own cache.
MAX_WIDTH = 64  # A wider operand is passed by the columns that are used.


class _Split:
    """A step as a prologue, which computes operands for all of time at once, and a program."""

    def __init__(self, graph: Graph, channels: int, reverse: bool) -> None:
        self.graph = graph
        self.draft = Draft(channels, reverse)
        self.before = Tape()
        inputs = self.before.inputs_of(graph)
        self.values = graph.fold(inputs, self.before.copy)
        self.operands: list[Tracer] = []
        self.state = graph.with_role("state")
        self.timed = graph.dependents(graph.with_role("input"))
        self.hoistable = set(range(len(graph.nodes))) - graph.dependents(self.state)

    def operand(self, index: int, width: int, layout: Layout, columns: slice = slice(None)) -> Tracer:
        value = self.values[index]
        role: Role = "state" if index in self.state else "input" if index in self.timed else "param"
        self.operands.append(self.before.xp.reshape(value, (value.size,))[columns])
        return self.draft.take(Port(role, width, value.type, layout))

    def finish(self, results: list[Tracer], layout: Layout) -> tuple[Graph, Program]:
        for position, value in enumerate(results):
            self.draft.give("state" if position < len(self.state) else "output", value, layout)
        return self.before.finish(self.operands), self.draft.finish()


def _columns(size: int, channels: int, layout: Layout) -> list[Element]:
    if layout == "shared":
        return [(j, 0) for j in range(size)]
    width = size // channels
    return [(j * channels, 1) if layout == "planar" else (j, width) for j in range(width)]


def _load(split: _Split, index: int, elements: list[Element], layouts: list[Layout]) -> dict[Value, Tracer]:
    """A leaf's elements: from the whole array where they fit one of `layouts`, or else from slices of it."""
    size, channels = split.graph.nodes[index].size, split.draft.channels
    for layout in layouts:
        width = size if layout == "shared" else size // channels
        if width <= MAX_WIDTH and (layout == "shared" or size % channels == 0):
            columns = _columns(size, channels, layout)
            if set(elements) <= set(columns):
                vector = split.operand(index, width, layout)
                return {(index, element): vector[columns.index(element)] for element in elements}
    if index in split.state:
        raise NotScalar
    loaded = {}
    for start, step in elements:
        stop = start + step * channels if step else start + 1
        taken = slice(start, stop if stop >= 0 else None, step or 1)
        loaded[index, (start, step)] = split.operand(index, 1, "planar" if step else "shared", taken)[0]
    return loaded


def _channelwise(graph: Graph, channels: int, layout: Layout, reverse: bool) -> tuple[Graph, Program]:
    split = _Split(graph, channels, reverse)
    wanted = [[(i, element) for element in _columns(graph.nodes[i].size, channels, layout)] for i in graph.outputs]
    scalars = Scalars(graph, [value for vector in wanted for value in vector], channels, split.hoistable, 4 * MAX_NODES)
    leaves: dict[Value, Tracer] = {}
    for index in sorted({*split.state, *scalars.leaves}):
        layouts: list[Layout] = [layout] if index in split.state else ["planar", "interleaved", "shared"]
        leaves |= _load(split, index, scalars.leaves.get(index, []), layouts)
    tape = split.draft.tape
    values = scalars.build(tape, leaves)
    return split.finish([tape.xp.stack([values[value] for value in vector]) for vector in wanted], layout)


def _fused_products(split: _Split) -> set[int]:
    """The products of the inputs that a dense cell does in its loop, if all its weights stay close at hand.

    Stored for all of time, their results would be several times the size of the states.
    """
    nodes, state = split.graph.nodes, split.graph.nodes[split.state[0]]
    products = {index for index, node in enumerate(nodes) if node.op == "matmul" and is_bulky(split.graph, node)}
    plain = all(nodes[index].dtype == state.dtype and nodes[index].args[1] not in split.timed for index in products)
    weights = sum(nodes[nodes[index].args[1]].size for index in products)
    dense = state.size > MAX_SPARSE_SLOTS and not products <= split.hoistable
    return products & split.timed if dense and plain and weights <= MAX_FUSED_WEIGHTS else set()


def _one_channel(graph: Graph, reverse: bool) -> tuple[Graph, Program]:
    split = _Split(graph, 1, reverse)

    # A kernel multiplies by matrices as they lie in memory, so one that is computed is computed beforehand.
    factors = {arg for node in graph.nodes if node.op == "matmul" and is_bulky(graph, node) for arg in node.args}
    matrices = {graph.viewed(index) for index in factors & split.hoistable - split.timed}

    fused = _fused_products(split)

    def hoisted(index: int, node: Node) -> bool:
        if index in fused:
            return False
        return node.op == "input" or index in matrices or (index in split.hoistable and is_bulky(graph, node))

    needed = {*split.state, *graph.outputs}
    for index in reversed(range(len(graph.nodes))):
        if index in needed and not hoisted(index, graph.nodes[index]):
            needed.update(graph.nodes[index].args)
    tape = split.draft.tape
    values: dict[int, Any] = {}
    for index in sorted(needed):
        node = graph.nodes[index]
        if node.size == 0:
            values[index] = tape.constant(0, node.dtype, node.shape)
        elif hoisted(index, node):
            values[index] = tape.xp.reshape(split.operand(index, node.size, "planar"), node.shape)
        else:
            values[index] = tape.copy(node, [values[arg] for arg in node.args])
    return split.finish([values[index] for index in graph.outputs], "planar")


def split_channels(graph: Graph, reverse: bool) -> tuple[Graph, Program]:
    """The prologue and the program, with as many independent channels as the step has.

    The graph's first inputs are the state, and its outputs the next state and then what to store.
    """
    widths = [graph.nodes[index].size for index in graph.with_role("state")]
    common = gcd(*(node.size for node in graph.results))
    for parts in range(1, MAX_CHANNEL_SLOTS + 1):
        channels = common // parts
        if common % parts or channels == 1 or sum(widths) > MAX_CHANNEL_SLOTS * channels:
            continue
        layouts: list[Layout] = ["planar"] if max(widths) == channels else ["planar", "interleaved"]
        for layout in layouts:
            try:
                return _channelwise(graph, channels, layout, reverse)
            except NotScalar:
                pass
    return _one_channel(graph, reverse)
