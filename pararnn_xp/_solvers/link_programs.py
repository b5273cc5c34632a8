"""The programs that Newton's method and shooting run. A docstring gives a program's operands -> its results."""

from functools import cache
from typing import NamedTuple

from .._graph.tracer import Tracer
from .._program.jacobian_assembly import jacobian, step
from .._program.layout import split
from .._program.program import Draft, Port, Program, Role, derived
from . import acceptance
from .acceptance import Link


class LinkKind(NamedTuple):
    """All that the programs between links know of a cell, so that cells share their kernels."""

    slots: int
    dtype: str
    channels: int
    reverse: bool

    @staticmethod
    def of(program: Program) -> "LinkKind":
        return LinkKind(program.slots, program.state[0].dtype, program.channels, program.reverse)


class LinkDraft(Draft):
    """A draft that knows the size of a state and of a link."""

    def __init__(self, kind: LinkKind) -> None:
        super().__init__(kind.channels, kind.reverse)
        self.slots, self.dtype = kind.slots, kind.dtype

    def state(self, role: Role) -> Tracer:
        return self.take(Port(role, self.slots, self.dtype))

    def link(self, role: Role) -> Link:
        return Link.unpack(self.take(Port(role, Link.width(self.slots), self.dtype)), self.slots)

    def matrix(self, role: Role) -> Tracer:
        return self.tape.xp.reshape(self.take(Port(role, self.slots**2, self.dtype)), (self.slots, self.slots))

    def number(self, role: Role = "param") -> Tracer:
        return self.take(Port(role, 1, self.dtype, "shared"))[0]


@cache
def blank_link(kind: LinkKind) -> Program:
    """state -> the link of no steps from it"""
    draft = LinkDraft(kind)
    draft.give("output", acceptance.blank(draft.state("input")).pack())
    return draft.finish()


@derived
def step_link(program: Program) -> Program:
    """the state before a step, the cell's operands -> the step's link, which holds its Jacobian"""
    draft = LinkDraft(LinkKind.of(program))
    start, others = draft.state("input"), draft.take_others(program)
    link = acceptance.ran(start, step(program, start, others)[0], jacobian(program, start, others))
    draft.give("output", link.pack())
    return draft.finish()


@derived
def with_link(program: Program) -> Program:
    """The cell, with the link of its steps so far for a state."""
    draft = LinkDraft(LinkKind.of(program))
    link, others = draft.link("state"), draft.take_others(program)
    end, *rest = step(program, link.end, others)
    latest = acceptance.ran(link.end, end, jacobian(program, link.end, others))
    draft.give("state", acceptance.extend(link, latest).pack())
    draft.give_all([*program.outputs, *program.totals], rest)
    return draft.finish()


@cache
def merge_test(kind: LinkKind) -> Program:
    """a rerun so far, the earlier run so far and to its end, slack -> the spliced link, and whether they are apart"""
    draft = LinkDraft(kind)
    rerun, stored, earlier = (draft.link("input") for _ in range(3))
    draft.give("output", acceptance.splice(rerun, earlier).pack())
    draft.give("output", ~acceptance.merges(rerun, stored.end, draft.number()))
    return draft.finish()


@cache
def acceptance_scan(kind: LinkKind, keeps_standing: bool) -> Program:
    """the link so far, a link, slack, tolerance, damping -> the two joined, the link's next start, its verdict"""
    draft = LinkDraft(kind)
    xp = draft.tape.xp
    before, link = draft.link("state"), draft.link("input")
    slack, tol, damping = (draft.number() for _ in range(3))
    start, verdict = acceptance.judge(before, link, slack, tol)
    start = xp.where(verdict.rejected & (damping > 0), start + damping * (link.start - start), start)
    draft.give("state", acceptance.compose(before, link).pack())
    for value in (xp.where(verdict.rejected, start, link.start) if keeps_standing else start, *verdict):
        draft.give("output", value)
    return draft.finish()


@derived
def step_outputs(program: Program, unfinished: bool) -> Program:
    """the states before and after a step, the cell's operands -> its outputs, and the terms of its totals"""
    draft = LinkDraft(LinkKind.of(program))
    xp = draft.tape.xp
    start, iterate = draft.state("input"), draft.state("input")
    end, *rest = step(program, start, draft.take_others(program))
    if unfinished:  # Store the iterate itself wherever the cell would have stored its own step.
        for part, (own, wanted) in enumerate(zip(split(program, end), split(program, iterate), strict=True)):
            stored = rest[part]
            same = (stored == draft.tape.cast(own, stored.type)) | xp.isnan(stored)
            rest[part] = draft.tape.cast(xp.where(same, wanted, stored), stored.type)
    for value, port in zip(rest, (*program.outputs, *program.totals), strict=True):
        draft.give("output", value, port.layout)
    return draft.finish()
