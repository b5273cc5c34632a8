"""A program's step on one vector of slots, with its Jacobian."""

from collections.abc import Sequence

from .._graph.derivatives import or_zero, push_forward
from .._graph.dtypes import ROUNDING
from .._graph.evaluate import evaluate
from .._graph.ir import ROUNDINGS, TIED, Graph
from .._graph.tape import Tape
from .._graph.tracer import Tracer
from .program import Program, derived, split

_JUMPS = ROUNDINGS | {"atan2", "copysign", "floor_divide", "remainder", "sign"}


def step(program: Program, state: Tracer, others: Sequence[Tracer]) -> list[Tracer]:
    """The next state as one vector, and then the program's other results."""
    results = state.tape.inline(program.graph, [*split(program, state), *others])
    return [state.tape.xp.concat(results[: len(program.state)]), *results[len(program.state) :]]


def _tangent_graph(program: Program, guarded: bool) -> Graph:
    tape = Tape()
    direction, state = (tape.input("value", (program.slots,), program.state[0].dtype) for _ in range(2))
    others = [tape.input("value", (port.width,), port.dtype) for port in program.operands[len(program.state) :]]
    seeds = [*split(program, direction), *[None] * len(others)]
    results, tangents = push_forward(program.graph, [*split(program, state), *others], seeds, guarded)
    parts = [or_zero(tangents[part], results[part]) for part in range(len(program.state))]
    return tape.finish([tape.xp.concat(parts)])


def jacobian(program: Program, state: Tracer, others: Sequence[Tracer], guarded: bool = False) -> Tracer:
    """The (K, K) derivative of the next state in `state`: the tangent, mapped over all K directions."""
    xp = state.tape.xp
    basis = state.tape.add("eye", (), None, state.shape * 2, state.type)
    (columns,) = evaluate(_tangent_graph(program, guarded), xp, None, [basis, state, *others])
    return xp.broadcast_to(columns, basis.shape).mT


@derived
def is_continuous(program: Program) -> bool:
    """False if the last bit of the state can flip a branch, which no Jacobian would show."""
    values = [node._replace(args=node.args[:2]) if node.op in TIED else node for node in program.graph.nodes]
    graph = Graph(values, program.graph.outputs[: len(program.state)])
    moving = [graph.nodes[index] for index in graph.dependents(graph.with_role("state"))]
    return all(node.op not in _JUMPS and node.dtype in ROUNDING for node in moving)
