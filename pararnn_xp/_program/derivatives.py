"""A program's tangent and adjoint. Each is a program again, so one kernel generator serves every order."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from .._graph.derivative_rules import Derivative, or_zero
from .._graph.derivatives import pull_back, push_forward
from .._graph.dtypes import FLOATS, widened
from .._graph.graph import ancestors
from .._graph.tracer import Tracer
from .program import Draft, Port, Program, derived

# Where an operand of a derivative comes from: one of the program's own, a part of its first state laid out as the
# states are, the states that this part went through, or a seed (an operand's tangent, or a result's cotangent).
Supply = tuple[Literal["operand", "edge", "states", "seed"], int]
_TRANSPOSED: Any = {"state": "state", "input": "output", "output": "input", "param": "total", "total": "param"}


class Derived(NamedTuple):
    program: Program
    sources: tuple[Supply, ...]
    targets: tuple[int, ...]  # For each of its results, the result or the operand that it is the derivative of.


def stored_ports(program: Program) -> list[Port]:
    """How a derivative reads the states. Those that are stored just for it are planar, which kernels move fastest."""
    return [port if program.keeps_states else port._replace(layout="planar") for port in program.state]


class _Derivation(Draft):
    def __init__(self, program: Program, reverse: bool) -> None:
        super().__init__(program.channels, reverse)
        self.program = program
        self.sources: list[Supply] = []
        self.targets: dict[str, list[int]] = {"state": [], "output": [], "total": []}

    def source(self, source: Supply, port: Port) -> Tracer:
        self.sources.append(source)
        return self.take(port)

    def primals(self) -> list[Tracer]:
        """The program's operands at one step. Its state is read back from what it stored a step before."""
        program, first, stored = self.program, len(self.operands), stored_ports(self.program)
        self.sources += [("edge" if at < len(stored) else "operand", at) for at in range(len(program.operands))]
        edges = [port._replace(role="param") for port in stored]
        others = program.split_carry(self.take_all([*edges, *program.split_carry(program.operands)[1]], first))[1]
        states = [port._replace(role="input", lag=program.direction, edge=first + at) for at, port in enumerate(stored)]
        return [self.source(("states", at), port) for at, port in enumerate(states)] + others

    def target(self, at: int, port: Port, value: Tracer) -> None:
        self.targets[port.role].append(at)
        self.give(port.role, self.tape.cast(value, port.dtype), port.layout)

    def pruned(self) -> Derived:
        """Without the operands that it does not read. A linear program's derivative needs no states."""
        whole = self.finish()
        used = ancestors(whole.graph.nodes, whole.graph.outputs)
        kept = {at for at, port in enumerate(whole.operands) if port.role == "state" or whole.graph.inputs[at] in used}
        order = sorted(kept | {whole.operands[at].edge for at in kept if whole.operands[at].lag})
        draft = Draft(whole.channels, whole.reverse)
        inputs = []
        for at, port in enumerate(whole.operands):
            port = port._replace(edge=order.index(port.edge)) if port.lag and at in order else port
            inputs.append(draft.take(port) if at in order else draft.tape.constant(0, port.dtype, (port.width,)))
        draft.give_all(whole.results, draft.tape.inline(whole.graph, inputs))
        targets = tuple(at for group in self.targets.values() for at in group)
        return Derived(draft.finish(), tuple(self.sources[at] for at in order), targets)


def _real_state(program: Program) -> list[int]:
    return [at for at, port in enumerate(program.state) if port.dtype in FLOATS]


@derived
def tangent(program: Program, moved: tuple[int, ...]) -> Derived:
    """The tangents of the results, given those of the `moved` operands. It is linear in its seeds."""
    draft = _Derivation(program, program.reverse)
    seeds: list[Derivative] = [None] * len(program.operands)
    for at in sorted({*_real_state(program), *moved}):
        seeds[at] = draft.source(("seed", at), program.operands[at])
    values, tangents = push_forward(program.graph, draft.primals(), seeds)
    for at, port in enumerate(program.results):
        if port.dtype in FLOATS:
            draft.target(at, port, or_zero(tangents[at], values[at]))
    return draft.pruned()


@derived
def adjoint(program: Program, wanted: tuple[int, ...], given: tuple[int, ...], guarded: bool = True) -> Derived:
    """The cotangents of the state and the `wanted` operands, from those of the `given` results.

    It runs against the program's direction, and gives each lane's share: what was broadcast is yet to be summed.
    """
    draft = _Derivation(program, not program.reverse)
    seeds: list[Derivative] = [None] * len(program.results)
    for at in sorted({*_real_state(program), *given}):
        port = program.results[at]
        seed = draft.source(("seed", at), port._replace(role=_TRANSPOSED[port.role]))
        seeds[at] = draft.tape.cast(seed, widened(port.dtype))
    primals = draft.primals()
    cotangents = pull_back(program.graph, primals, seeds, guarded)
    for at in sorted({*_real_state(program), *wanted}):
        port = program.operands[at]
        if port.role == "param" or port.layout == "shared":
            port = port._replace(dtype=widened(port.dtype), layout="planar" if port.layout == "shared" else port.layout)
        draft.target(at, port._replace(role=_TRANSPOSED[port.role]), or_zero(cotangents[at], primals[at]))
    return draft.pruned()


@derived
def with_states(program: Program, only: bool = True) -> Program:
    """The program with its states for its first outputs, or its `only` ones."""
    draft = Draft(program.channels, program.reverse)
    following = draft.tape.inline(program.graph, draft.take_all(program.operands))
    stored = stored_ports(program)
    for value, port, kept in zip(following, program.state, stored, strict=False):
        draft.give("state", value, port.layout)
        draft.give("output", value, kept.layout)
    if not only:
        draft.give_all(program.results[len(stored) :], following[len(stored) :])
    return replace(draft.finish(), keeps_states=stored == list(program.state))


@derived
def without_lags(program: Program) -> Program:
    """The program for inputs that are shifted already."""
    return replace(program, operands=tuple(port._replace(lag=0, edge=0) for port in program.operands))
