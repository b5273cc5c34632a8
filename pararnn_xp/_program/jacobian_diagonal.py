"""The diagonal of a step's Jacobian, without the rest of it where the graph allows."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .._graph.index_maps import follow
from .._graph.node import Node
from .._graph.operations import ELEMENTWISE, OPERATIONS
from .._graph.tracer import Tracer
from .jacobian_assembly import jacobian
from .program import Program

Positions = tuple[int, ...]  # Of elements in a flattened value.
Origin = tuple[np.ndarray, int, Positions]  # Which of the wanted elements read an argument, that, and its positions.


def _gather(value: Tracer, positions: Positions) -> Tracer:
    """The elements at these positions, with one slice for each evenly spaced run."""
    xp = value.tape.xp
    flat, runs, at = xp.reshape(value, (value.size,)), [], 0
    while at < len(positions):
        stop = at + 1
        stride = positions[stop] - positions[at] if stop < len(positions) else 0
        while stop < len(positions) and positions[stop] - positions[stop - 1] == stride:
            stop += 1
        first = positions[at]
        runs.append(flat[first::stride][: stop - at] if stride else xp.broadcast_to(flat[first], (stop - at,)))
        at = stop
    return xp.concat(runs)


def diagonal(program: Program, state: Tracer, others: Sequence[Tracer]) -> Tracer:
    """Computes only K elements of the Jacobian, by following them back through operations that sum nothing.

    A product or a sum is computed whole. For the state times fixed weights, that is the same at every step.
    """
    tape, whole = state.tape, jacobian(program, state, others)
    nodes = [Node(*node) for node in tape.nodes[: whole.index + 1]]
    wide: set[int] = set()  # The nodes that hold a value for each of the K directions.
    for at, node in enumerate(nodes):
        if node.op == "eye" or not wide.isdisjoint(node.args):
            wide.add(at)

    def origins(at: int, positions: Positions) -> list[Origin]:
        node, found, operation = nodes[at], [], OPERATIONS[nodes[at].op]
        if at in wide and operation.kind in ("elementwise", "view", "join"):
            for arg, index_map in zip(
                node.args, operation.index_maps(node, [nodes[i] for i in node.args]), strict=True
            ):
                reads, theirs = follow(index_map, node, nodes[arg], np.array(positions))
                found += [(np.flatnonzero(reads), arg, tuple(theirs[reads].tolist()))] if reads.any() else []
        return found

    main = tuple(range(0, whole.size, state.size + 1))
    wanted: dict[int, dict[Positions, list[Origin]]] = defaultdict(dict)
    wanted[whole.index][main] = []
    for at in reversed(range(len(nodes))):
        for positions in wanted[at]:
            wanted[at][positions] = origins(at, positions)
            for _, arg, theirs in wanted[at][positions]:
                wanted[arg][theirs] = []

    built: dict[tuple[int, Positions], Tracer] = {}
    for at, node in enumerate(nodes):
        for positions, sources in wanted[at].items():
            args = [built[arg, theirs] for _, arg, theirs in sources]
            if not sources:
                value = _gather(Tracer(tape, at, node.shape, node.dtype), positions)
            elif node.op not in ELEMENTWISE:
                order = np.argsort(np.concatenate([own for own, _, _ in sources]))
                value = _gather(tape.xp.concat(args), tuple(order.tolist()))
            else:
                value = tape.add(node.op, args, node.attr, (len(positions),), node.dtype)
            built[at, positions] = value
    return built[whole.index, main]
