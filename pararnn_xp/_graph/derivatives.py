"""Forward and reverse mode on graphs. None stands for a derivative that is zero."""

from collections.abc import Sequence
from typing import Any

from .derivative_rules import Application, Derivative, plus
from .dtypes import FLOATS, widened
from .graph import Graph
from .node import Node
from .operations import OPERATIONS
from .tracer import Tracer


def push_forward(
    graph: Graph, inputs: Sequence[Tracer], seeds: Sequence[Derivative], guarded: bool = True
) -> tuple[list[Tracer], list[Derivative]]:
    """The graph's outputs and their tangents, on the tape of `inputs`."""
    tape = inputs[0].tape

    def visit(node: Node, pairs: list[Any]) -> tuple[Tracer, Derivative]:
        args, tangents = [arg for arg, _ in pairs], [tangent for _, tangent in pairs]
        value = tape.copy(node, args)
        if node.dtype not in FLOATS or all(tangent is None for tangent in tangents):
            return value, None
        return value, OPERATIONS[node.op].derivative.push(Application(tape.xp, node, value, args, guarded), tangents)

    pairs = graph.fold(list(zip(inputs, seeds, strict=True)), visit)
    return [pairs[i][0] for i in graph.outputs], [pairs[i][1] for i in graph.outputs]


def pull_back(
    graph: Graph, inputs: Sequence[Tracer], seeds: Sequence[Derivative], guarded: bool = True
) -> list[Derivative]:
    """The cotangents of the graph's inputs, given those of its outputs."""
    tape, xp = inputs[0].tape, inputs[0].tape.xp
    values = graph.fold(inputs, tape.copy)
    totals: list[Derivative] = [None] * len(values)
    for index, seed in zip(graph.outputs, seeds, strict=True):
        totals[index] = plus(totals[index], seed)
    for index in reversed(range(len(values))):
        node, total = graph.nodes[index], totals[index]
        args = [values[arg] for arg in node.args]
        for which, arg in enumerate(args):
            if total is None or arg.type not in FLOATS:
                continue
            share = OPERATIONS[node.op].derivative.pull(
                Application(xp, node, values[index], args, guarded), which, total
            )
            if share is not None:
                own = (1,) * (share.ndim - arg.ndim) + arg.shape
                share = xp.sum(share, axis=[i for i, size in enumerate(own) if size == 1], keepdims=True)
                share = tape.cast(xp.reshape(share, arg.shape), widened(arg.type))
                totals[node.args[which]] = plus(totals[node.args[which]], share)
    return [totals[index] for index in graph.inputs]
