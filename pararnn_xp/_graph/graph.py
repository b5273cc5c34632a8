"""A graph is an immutable list of nodes, each after its arguments. Equal graphs compare equal."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .dtypes import FLOATS, ITEMSIZE
from .node import Node
from .operations import VIEWS


class Phases(NamedTuple):
    """Which nodes a kernel computes before its loop, which it keeps from there, and which it computes in each step."""

    before: list[int]
    kept: list[int]
    each_step: list[int]
    operations: int  # How many nodes differ from step to step.


class Graph:
    """A pure function of its `input` nodes. Nodes that no output needs are dropped, inputs aside."""

    def __init__(self, nodes: Sequence[tuple[Any, ...]], outputs: Sequence[int]) -> None:
        needed = ancestors(nodes, outputs)
        moved: dict[int, int] = {}
        kept: list[Node] = []
        for index, (op, args, attr, shape, *rest) in enumerate(nodes):
            if index in needed or op == "input":
                moved[index] = len(kept)
                kept.append(Node(op, tuple(moved[arg] for arg in args), attr, tuple(shape), *rest))
        self.nodes = tuple(kept)
        self.inputs = tuple(index for index, node in enumerate(kept) if node.op == "input")
        self.outputs = tuple(moved[index] for index in outputs)
        self.opaque: bool = any(node.op == "call" or any(each.opaque for each in node.subgraphs) for node in kept)
        self._hash = hash((self.nodes, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self.nodes, self.outputs) == (other.nodes, other.outputs)

    def __repr__(self) -> str:
        return f"Graph({[tuple(node) for node in self.nodes]}, {self.outputs})"

    @property
    def arguments(self) -> list[Node]:
        return [self.nodes[index] for index in self.inputs]

    @property
    def results(self) -> list[Node]:
        return [self.nodes[index] for index in self.outputs]

    def with_role(self, *roles: str) -> list[int]:
        return [index for index in self.inputs if self.nodes[index].attr in roles]

    def dependents(self, sources: Iterable[int]) -> set[int]:
        """`sources`, and every node computed from one of them."""
        found = set(sources)
        for index, node in enumerate(self.nodes):
            if not found.isdisjoint(node.args):
                found.add(index)
        return found

    def phases(self) -> Phases:
        every, moving = set(range(len(self.nodes))), self.dependents(self.with_role("state", "input"))
        constants = every - self.dependents(self.inputs)
        used = {arg for index in moving for arg in self.nodes[index].args} | set(self.outputs)
        each_step = moving | constants
        return Phases(sorted(every - moving), sorted(used - each_step), sorted(each_step), len(moving))

    def viewed(self, index: int) -> int:
        """The node whose elements this one merely rearranges, or widens without changing their values."""
        node = self.nodes[index]
        source = self.nodes[node.args[0]].dtype if node.op == "cast" else ""
        widens = {source, node.dtype} <= set(FLOATS) and ITEMSIZE[node.dtype] > ITEMSIZE[source]
        return self.viewed(node.args[0]) if widens or node.op in VIEWS else index

    def fold(self, inputs: Sequence[Any], visit: Callable[[Node, list[Any]], Any]) -> list[Any]:
        """A value for every node: the given ones for the inputs, and `visit(node, args)` for the rest."""
        given = iter(inputs)
        values: list[Any] = []
        for node in self.nodes:
            values.append(next(given) if node.op == "input" else visit(node, [values[i] for i in node.args]))
        return values


def ancestors(nodes: Sequence[tuple[Any, ...]], roots: Iterable[int]) -> set[int]:
    """`roots`, and every node that one of them is computed from."""
    found = set(roots)
    for index in range(len(nodes) - 1, -1, -1):
        if index in found:
            found.update(nodes[index][1])
    return found
