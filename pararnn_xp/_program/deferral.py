"""A dense cell's weights have a sum of outer products for a gradient. One product after the loop is far faster."""

from math import prod
from typing import Any, NamedTuple

from .._arrays import Array, moveaxis
from .._graph.evaluate import evaluate
from .._graph.graph import Graph
from .._graph.operations import OPERATIONS
from .elements import MAX_FUSED_PRODUCT
from .program import Draft, Program, derived

MIN_DEFERRED_SIZE = 65  # A smaller product is as quickly summed in the kernel.


class Factor(NamedTuple):
    output: int  # Of the loop's program.
    shape: tuple[int, ...]


class Deferred(NamedTuple):
    """`program` stores the factors in place of the `totals`, which `finish` makes from the factors' products."""

    program: Program
    factors: tuple[tuple[Factor, Factor], ...]
    finish: Graph
    totals: tuple[int, ...]


def _products(graph: Graph, root: int) -> list[int] | None:
    """The products that a node is a linear function of, if it is one of nothing else."""
    found, waiting = [], [root]
    while waiting:
        node = graph.nodes[index := waiting.pop()]
        if node.op == "matmul" and node.size >= MIN_DEFERRED_SIZE and min(node.shape[-2:]) > MAX_FUSED_PRODUCT:
            found.append(index)
        elif node.args and OPERATIONS[node.op].linearity == "linear":
            waiting += node.args
        elif node.op != "const" or node.attr != 0:
            return None
    return found


@derived
def defer(program: Program) -> Deferred | None:
    graph = program.graph
    totals = {
        at: _products(graph, graph.outputs[at]) for at, port in enumerate(program.results) if port.role == "total"
    }
    products = sorted({index for found in totals.values() for index in found or ()})
    if program.channels > 1 or not products:
        return None
    deferred = tuple(at for at, found in totals.items() if found)
    draft = Draft(1, program.reverse)
    values = graph.fold(draft.take_all(program.operands), draft.tape.copy)
    for at, port in enumerate(program.results):
        if at not in deferred:
            draft.give(port.role, values[graph.outputs[at]], port.layout)

    def unshaped(index: int) -> int:
        return unshaped(graph.nodes[index].args[0]) if graph.nodes[index].op == "reshape" else index

    stored = [unshaped(index) for index in program.group(graph.outputs).outputs]
    seeded = graph.dependents(graph.with_role("state"))

    def factor(index: int) -> Factor:
        if unshaped(index) not in stored:
            stored.append(unshaped(index))
            value, xp = values[index], draft.tape.xp
            # A value of the forward pass may be NaN where it was masked, and the other factor is zero.
            draft.give("output", value if index in seeded else xp.where(xp.isfinite(value), value, 0))
        return Factor(stored.index(unshaped(index)), graph.nodes[index].shape)

    factors = tuple((factor(graph.nodes[index].args[0]), factor(graph.nodes[index].args[1])) for index in products)
    nodes = [node._replace(op="input", args=()) if at in products else node for at, node in enumerate(graph.nodes)]
    nodes = [node._replace(op="const") if at in graph.inputs else node for at, node in enumerate(nodes)]
    return Deferred(draft.finish(), factors, Graph(nodes, [graph.outputs[at] for at in deferred]), deferred)


def _over_time(xp: Any, array: Array, factor: Factor, left: bool, rank: int) -> Array:
    """(..., T, W) as a matrix whose inner axis runs over time too."""
    shape = (1,) * (rank - len(factor.shape)) + factor.shape
    array = xp.reshape(array, (*array.shape[:-1], *shape))
    array = moveaxis(xp, xp.matrix_transpose(array) if left else array, -rank - 1, -3)
    array = xp.reshape(array, (*array.shape[:-3], array.shape[-3] * array.shape[-2], array.shape[-1]))
    return xp.matrix_transpose(array) if left else array


def complete(
    xp: Any, device: Any, program: Program, deferred: Deferred, results: list[Array], merged: int
) -> list[Array]:
    """The program's results, from those of the deferred one. Its products also sum over `merged` axes of the batch."""
    outputs, products = deferred.program.group(results).outputs, []
    outputs = [xp.reshape(x, (*[1] * merged, prod(x.shape[:-1]), x.shape[-1])) if merged else x for x in outputs]
    for (left, right), node in zip(deferred.factors, deferred.finish.arguments, strict=True):
        rank = len(node.shape)
        rows = _over_time(xp, outputs[left.output], left, True, rank)
        products.append(rows @ _over_time(xp, outputs[right.output], right, False, rank))
    summed = dict(zip(deferred.totals, evaluate(deferred.finish, xp, device, products), strict=True))
    rest = dict(zip(("state", "output", "total"), map(iter, deferred.program.group(results)), strict=True))
    return [summed[at] if at in summed else next(rest[port.role]) for at, port in enumerate(program.results)]
