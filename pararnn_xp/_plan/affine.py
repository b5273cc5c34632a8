"""Whether a program's next state is affine in its state, as a linear scan's, a tangent's and an adjoint's are."""

from .._graph.dtypes import ROUNDING
from .._graph.ir import Graph, Node
from .program import Program, derived

_LINEAR = frozenset("add broadcast cast concat negative permute reshape slice subtract sum where".split())
_BILINEAR = frozenset(["chain", "matmul", "multiply"])


def _keeps_affine(node: Node, moving: set[int]) -> bool:
    moves = [arg in moving for arg in node.args]
    if node.dtype not in ROUNDING:  # Such as a condition, so `where` needs no test of its own.
        return False
    if node.op in _BILINEAR:
        return not all(moves)
    return node.op in ("input", *_LINEAR) or (node.op == "divide" and not moves[1])


@derived
def is_affine(program: Program) -> bool:
    """If so, one step of Newton's method solves it from any guess, but for rounding. Its outputs may be anything."""
    graph = Graph(program.graph.nodes, program.graph.outputs[: len(program.state)])
    moving = graph.dependents(graph.with_role("state"))
    return all(_keeps_affine(graph.nodes[index], moving) for index in moving)
