"""Prints a graph of scalars as code. Nothing but operations, types and numbers from the graph is printed."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .._graph import portable
from .._graph.graph import Graph
from .._graph.node import Node
from .._graph.tape import Tape
from .._graph.tracer import Tracer


class Target(NamedTuple):
    """A language, as tables."""

    # Operations defined by simpler ones: `(xp, *args)` gives a tracer, or None to leave the operation be.
    expansions: Mapping[str, Callable[..., Tracer | None]]
    # The code that gives a node a name: `(node, name, its arguments' names, their types)`.
    statement: Callable[[Node, str, list[str], list[str]], str]


def expand(graph: Graph, target: Target) -> Graph:
    """The graph in the operations that the target prints. A definition may use others, so this repeats."""
    tape = Tape()

    def visit(node: Node, args: list[Tracer]) -> Tracer:
        if node.op == "chain" and not node.attr:
            return args[0] * args[1]
        define = target.expansions.get(node.op) or portable.FOR_KERNELS.get(node.op)
        value = define(tape.xp, *args) if define else None
        return tape.copy(node, args) if value is None else value

    values = graph.fold(tape.inputs_of(graph), visit)
    expanded = tape.finish([values[index] for index in graph.outputs])
    return graph if expanded == graph else expand(expanded, target)


def render(graph: Graph, target: Target, indices: Sequence[int], prefix: str = "v") -> list[str]:
    """A statement for each of these nodes, inputs aside. Node i is named `{prefix}{i}`."""
    lines = []
    for index in indices:
        node = graph.nodes[index]
        if node.op != "input":
            names, types = ([f"{prefix}{arg}" for arg in node.args], [graph.nodes[arg].dtype for arg in node.args])
            lines.append(target.statement(node, f"{prefix}{index}", names, types))
    return lines
