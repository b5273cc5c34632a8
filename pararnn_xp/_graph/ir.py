"""A graph is an immutable list of nodes, each after its arguments. Equal graphs compare equal."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from .._arrays import Shape
from .dtypes import FLOATS, ITEMSIZE

# Elementwise operations, by how the type of the result follows from those of the operands.
FLOATING = frozenset(
    "acos acosh asin asinh atan atan2 atanh copysign cos cosh divide exp expm1 hypot log log10 log1p log2 "
    "logaddexp nextafter normal_cdf relu sigmoid sin sinh sqrt tan tanh".split()
)
ROUNDINGS = frozenset(["ceil", "floor", "round", "trunc"])
ARITHMETIC = ROUNDINGS | frozenset(
    "abs add floor_divide maximum minimum multiply negative pow remainder sign subtract".split()
)
BITWISE = frozenset("bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor".split())
PREDICATES = frozenset("equal greater greater_equal less less_equal not_equal signbit".split())
# These two are `maximum` and `minimum`, with a third operand: the first one's share of the derivative at a tie.
TIED = frozenset(["tied_maximum", "tied_minimum"])
# `chain` is the chain rule's product: a zero in either factor annihilates infinity and NaN.
ELEMENTWISE = FLOATING | ARITHMETIC | BITWISE | PREDICATES | TIED | {"cast", "chain", "where"}
VIEWS = frozenset(["broadcast", "permute", "reshape", "slice"])
BINARY = (BITWISE | PREDICATES) - {"bitwise_invert", "signbit"} | frozenset(
    "add atan2 copysign divide floor_divide hypot logaddexp maximum minimum multiply nextafter "
    "remainder subtract".split()
)

# The other operations, with what `attr` holds:
#   input     its role                     const    its value         eye     nothing
#   reshape   nothing                      permute  the axes          slice   (start, step) for each axis
#   broadcast nothing                      concat   the axis          sum     the axes, which are kept
#   matmul    whether it is a `chain`      call     a Python function that could not be traced


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    attr: Any
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return prod(self.shape)


class Graph:
    """A pure function of its `input` nodes. Nodes that no output needs are dropped, inputs aside."""

    def __init__(self, nodes: Sequence[tuple[Any, ...]], outputs: Sequence[int]) -> None:
        needed = ancestors(nodes, outputs)
        moved: dict[int, int] = {}
        kept: list[Node] = []
        for index, (op, args, attr, shape, dtype) in enumerate(nodes):
            if index in needed or op == "input":
                moved[index] = len(kept)
                kept.append(Node(op, tuple(moved[arg] for arg in args), attr, tuple(shape), dtype))
        self.nodes = tuple(kept)
        self.inputs = tuple(index for index, node in enumerate(kept) if node.op == "input")
        self.outputs = tuple(moved[index] for index in outputs)
        self.opaque = any(node.op == "call" for node in kept)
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
