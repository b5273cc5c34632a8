"""The programs that the iterative methods run, each derived from the cell's own."""

from collections.abc import Callable, Sequence
from functools import cache

from .._graph.tracer import Tracer
from .._plan.jacobian import is_continuous, jacobian, step
from .._plan.program import Draft, Port, Program, Role, derived, split
from . import links
from .links import Link
from .options import Elk, Method, Newton, Quasi
from .updates import update_of


def slack(program: Program, usual: float) -> float:
    """Where the last bit of the state can flip a branch, only exact agreement will do."""
    return usual if is_continuous(program) else 0.0


class _Links(Draft):
    """A draft that knows the size of a state and of a link."""

    def __init__(self, slots: int, dtype: str, channels: int, reverse: bool) -> None:
        super().__init__(channels, reverse)
        self.slots, self.dtype = slots, dtype

    def state(self, role: Role) -> Tracer:
        return self.take(Port(role, self.slots, self.dtype))

    def link(self, role: Role) -> Link:
        return Link.unpack(self.take(Port(role, Link.width(self.slots), self.dtype)), self.slots)

    def number(self) -> Tracer:
        return self.take(Port("param", 1, self.dtype, "shared"))[0]

    def others(self, program: Program) -> list[Tracer]:
        """The cell's operands after its state."""
        return self.take_all(program.operands[len(program.state) :], len(self.operands) - len(program.state))


Kind = tuple[int, str, int, bool]


def kind(program: Program) -> Kind:
    """All that the programs between chunks know of a cell, so that cells share their kernels."""
    return program.slots, program.state[0].dtype, program.channels, program.reverse


@cache
def beginning(kind: Kind) -> Program:
    """state -> the link of no steps from it"""
    draft = _Links(*kind)
    draft.give("output", links.blank(draft.state("input")).pack())
    return draft.finish()


@derived
def tracking(program: Program) -> Program:
    """The cell, with the link of its steps so far for a state."""
    draft = _Links(*kind(program))
    link = draft.link("state")
    others = draft.others(program)
    end, *rest = step(program, link.end, others)
    draft.give("state", links.extend(link, links.ran(link.end, end, jacobian(program, link.end, others))).pack())
    for value, port in zip(rest, program.results[len(program.state) :], strict=True):
        draft.give(port.role, value, port.layout)
    return draft.finish()


@cache
def merging(kind: Kind) -> Program:
    """a rerun so far, the earlier run so far and to its end, slack -> the spliced link, and whether to go on"""
    draft = _Links(*kind)
    rerun, stored, earlier = (draft.link("input") for _ in range(3))
    draft.give("output", links.splice(rerun, earlier).pack())
    draft.give("output", ~links.merges(rerun, stored.end, draft.number()))
    return draft.finish()


@cache
def judging(kind: Kind, keep_standing: bool) -> Program:
    """A scan over links, given slack, tolerance and damping -> the next starts, and each link's verdict."""
    draft = _Links(*kind)
    xp = draft.tape.xp
    before, link = draft.link("state"), draft.link("input")
    slack, tol, damping = (draft.number() for _ in range(3))
    start, verdict = links.judge(before, link, slack, tol)
    start = xp.where(verdict.rejected & (damping > 0), start + damping * (link.start - start), start)
    draft.give("state", links.compose(before, link).pack())
    for value in (xp.where(verdict.rejected, start, link.start) if keep_standing else start, *verdict):
        draft.give("output", value)
    return draft.finish()


@derived
def assembling(program: Program) -> Program:
    """The state before each step, and the cell's operands -> each step's link. This is Jacobian assembly."""
    draft = _Links(*kind(program))
    start = draft.state("input")
    others = draft.others(program)
    draft.give("output", links.ran(start, step(program, start, others)[0], jacobian(program, start, others)).pack())
    return draft.finish()


@derived
def emitting(program: Program, unfinished: bool) -> Program:
    """The states before and after each step, and the cell's operands -> its outputs, and the terms of its totals."""
    draft = _Links(*kind(program))
    xp = draft.tape.xp
    start, iterate = draft.state("input"), draft.state("input")
    end, *rest = step(program, start, draft.others(program))
    if unfinished:  # Store the iterate itself wherever the cell would have stored its own step.
        for part, (own, wanted) in enumerate(zip(split(program, end), split(program, iterate), strict=True)):
            stored = rest[part]
            same = (stored == draft.tape.cast(own, stored.type)) | xp.isnan(stored)
            rest[part] = draft.tape.cast(xp.where(same, wanted, stored), stored.type)
    for value, port in zip(rest, program.results[len(program.state) :], strict=True):
        draft.give("output", value, port.layout)
    return draft.finish()


@derived
def stepping(program: Program) -> Program:
    """The state before each step, and the cell's operands -> the state after it."""
    draft = _Links(*kind(program))
    draft.give("output", step(program, draft.state("input"), draft.others(program))[0])
    return draft.finish()


@derived
def jacobians(program: Program) -> Program:
    """The state before each step, and the cell's operands -> each channel's block of the Jacobian."""
    draft = _Links(*kind(program))
    draft.give("output", jacobian(program, draft.state("input"), draft.others(program), guarded=True), "interleaved")
    return draft.finish()


@derived
def linearizing(program: Program) -> Program:
    """The first state, the cell's other operands and a trajectory, twice -> the Jacobians and the residuals."""
    draft, parts = Draft(program.channels), len(program.state)
    first = [port._replace(role="param") for port in program.state]
    others = draft.take_all([*first, *program.operands[parts:]])[parts:]
    before, after = (
        draft.tape.xp.concat(
            [draft.take(port._replace(role="input", lag=lag, edge=at * lag)) for at, port in enumerate(program.state)]
        )
        for lag in (1, 0)
    )
    draft.give("output", jacobian(program, before, others, guarded=True), "interleaved")
    draft.give("output", after - step(program, before, others)[0], "interleaved")
    return draft.finish()


def iteration_programs(program: Program, method: Method) -> list[Program]:
    """All that the core's driver runs for a method. The one that holds the cell's Jacobian is first."""
    own = kind(program)
    if isinstance(method, Newton):
        return [assembling(program), emitting(program, not method.finish), beginning(own), judging(own, False)]
    if isinstance(method, (Quasi, Elk)):
        return [*iteration_programs(program, Newton()), stepping(program), *update_of(program, method)]
    return [tracking(program), beginning(own), merging(own), judging(own, True)]


@derived
def with_jacobian(program: Program, guessed: bool) -> Program:
    """For a driver on the device: the cell, with its Jacobian as a last total, and perhaps a guess as last inputs."""
    draft = Draft(program.channels, program.reverse)
    operands, parts = draft.take_all(program.operands), len(program.state)
    for port in program.state if guessed else ():
        draft.take(port._replace(role="input"))
    for value, port in zip(draft.tape.inline(program.graph, operands), program.results, strict=True):
        draft.give(port.role, value, port.layout)
    draft.give("total", jacobian(program, draft.tape.xp.concat(operands[:parts]), operands[parts:]))
    return draft.finish()


@cache
def rule(slots: int, dtype: str) -> dict[str, Program]:
    """For a driver on the device: the acceptance rule's functions, each on vectors of the one type."""

    def function(body: Callable[[_Links], Sequence[Tracer]]) -> Program:
        draft = _Links(slots, dtype, 1, False)
        for value in body(draft):
            draft.give("output", draft.tape.cast(value, dtype))
        return draft.finish()

    def advance(draft: _Links) -> list[Tracer]:
        link, end = draft.link("input"), draft.state("input")
        product = draft.tape.xp.reshape(draft.take(Port("input", slots * slots, dtype)), (slots, slots))
        return [links.extend(link, links.ran(link.end, end, product, draft.number())).pack()]

    def judge(draft: _Links) -> list[Tracer]:
        start, verdict = links.judge(draft.link("input"), draft.link("input"), draft.number())
        return [start, *verdict]

    return {
        "blank": function(lambda draft: [links.blank(draft.state("input")).pack()]),
        "advance": function(advance),
        "compose": function(lambda draft: [links.compose(draft.link("input"), draft.link("input")).pack()]),
        "judge": function(judge),
        "merges": function(lambda draft: [links.merges(draft.link("input"), draft.state("input"), draft.number())]),
        "splice": function(lambda draft: [links.splice(draft.link("input"), draft.link("input")).pack()]),
    }
