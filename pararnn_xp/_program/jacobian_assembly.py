"""Jacobian assembly: a program's step on one vector of slots, its Jacobian, and the programs that store them."""

from collections.abc import Callable, Sequence
from functools import partial

from .._graph.derivative_rules import or_zero
from .._graph.derivatives import push_forward
from .._graph.evaluate import evaluate
from .._graph.graph import Graph
from .._graph.tape import Tape
from .._graph.tracer import Tracer
from .layout import split
from .program import Draft, Layout, Port, Program, derived


def step(program: Program, state: Tracer, others: Sequence[Tracer]) -> list[Tracer]:
    """The next state as one vector, and then the program's other results."""
    carry, outputs, totals = program.group(state.tape.inline(program.graph, [*split(program, state), *others]))
    return [state.tape.xp.concat(carry), *outputs, *totals]


def _tangent_graph(program: Program, guarded: bool) -> Graph:
    tape = Tape()
    direction, state = (tape.input("value", (program.slots,), program.state[0].dtype) for _ in range(2))
    others = [tape.input("value", (port.width,), port.dtype) for port in program.split_carry(program.operands)[1]]
    seeds = [*split(program, direction), *[None] * len(others)]
    results, tangents = push_forward(program.graph, [*split(program, state), *others], seeds, guarded)
    return tape.finish([tape.xp.concat(list(map(or_zero, program.group(tangents).carry, results)))])


def jacobian(program: Program, state: Tracer, others: Sequence[Tracer], guarded: bool = False) -> Tracer:
    """The (K, K) derivative of the next state in `state`: the tangent, mapped over all K directions."""
    xp = state.tape.xp
    basis = state.tape.add("eye", (), None, state.shape * 2, state.type)
    (columns,) = evaluate(_tangent_graph(program, guarded), xp, None, [basis, state, *others])
    return xp.broadcast_to(columns, basis.shape).mT


def _at_each_step(program: Program, function: Callable[..., Tracer], layout: Layout) -> Program:
    draft = Draft(program.channels, program.reverse)
    state = draft.take(Port("input", program.slots, program.state[0].dtype))
    draft.give("output", function(program, state, draft.take_others(program)), layout)
    return draft.finish()


@derived
def next_state(program: Program) -> Program:
    """the state before a step, the cell's operands -> the state after it"""
    return _at_each_step(program, lambda *args: step(*args)[0], "planar")


@derived
def step_jacobian(program: Program) -> Program:
    """the state before a step, the cell's operands -> each channel's block of the Jacobian"""
    return _at_each_step(program, partial(jacobian, guarded=True), "interleaved")


@derived
def jacobian_and_residual(program: Program) -> Program:
    """the cell's operands, a trajectory, the same again -> each step's Jacobian and residual"""
    draft, (_, others) = Draft(program.channels), program.split_carry(program.operands)
    first = [port._replace(role="param") for port in program.state]
    operands = program.split_carry(draft.take_all([*first, *others]))[1]

    def state(lag: int) -> Tracer:
        ports = [port._replace(role="input", lag=lag, edge=at * lag) for at, port in enumerate(program.state)]
        return draft.tape.xp.concat([draft.take(port) for port in ports])

    before, after = state(1), state(0)
    draft.give("output", jacobian(program, before, operands, guarded=True), "interleaved")
    draft.give("output", after - step(program, before, operands)[0], "interleaved")
    return draft.finish()
