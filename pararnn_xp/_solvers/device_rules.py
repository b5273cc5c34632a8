"""The acceptance rules as small programs, for a kernel that iterates on the device to print and call."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._graph.tracer import Tracer
from .._program.jacobian_assembly import jacobian
from .._program.program import Draft, Port, Program, derived
from . import acceptance, noise_probe
from .acceptance import SHOOTING_SLACK, Link, difference, slack_of
from .driver import PROGRESS
from .link_programs import LinkDraft, LinkKind


class DeviceRules:
    """For one cell."""

    progress = PROGRESS

    def __init__(self, program: Program) -> None:
        self.program, self.dtype = program, program.state[0].dtype
        self.link_width, self.slack = Link.width(program.slots), slack_of(program, SHOOTING_SLACK)

    def with_jacobian(self, guessed: bool = False) -> Program:
        """The cell, with its Jacobian as a last total, and perhaps a guess as last inputs."""
        return _with_jacobian(self.program, guessed)

    def on_links(self) -> dict[str, Program]:
        """The functions of shooting with a Jacobian, by name. Each takes and gives vectors of the state's type."""
        return _link_functions(LinkKind(self.program.slots, self.dtype, 1, False))

    def on_twins(self) -> dict[str, Program]:
        """Those of shooting without one, each on single numbers."""
        return _twin_functions(self.dtype, self.program.is_continuous)


@derived
def _with_jacobian(program: Program, guessed: bool) -> Program:
    draft = Draft(program.channels, program.reverse)
    carry, others = program.split_carry(draft.take_all(program.operands))
    draft.take_all([port._replace(role="input") for port in program.state if guessed])
    draft.give_all(program.results, draft.tape.inline(program.graph, [*carry, *others]))
    draft.give("total", jacobian(program, draft.tape.xp.concat(carry), others))
    return draft.finish()


@cache
def _link_functions(kind: LinkKind) -> dict[str, Program]:
    def function(body: Callable[[LinkDraft], Sequence[Tracer]]) -> Program:
        draft = LinkDraft(kind)
        for value in body(draft):
            draft.give("output", draft.tape.cast(value, kind.dtype))
        return draft.finish()

    def advance(draft: LinkDraft) -> list[Tracer]:
        link, end = draft.link("input"), draft.state("input")
        product = draft.tape.xp.reshape(draft.take(Port("input", kind.slots**2, kind.dtype)), (kind.slots, kind.slots))
        return [acceptance.extend(link, acceptance.ran(link.end, end, product, draft.number())).pack()]

    def judge(draft: LinkDraft) -> list[Tracer]:
        start, verdict = acceptance.judge(draft.link("input"), draft.link("input"), draft.number())
        return [start, *verdict]

    return {
        "blank": function(lambda draft: [acceptance.blank(draft.state("input")).pack()]),
        "advance": function(advance),
        "compose": function(lambda draft: [acceptance.compose(draft.link("input"), draft.link("input")).pack()]),
        "judge": function(judge),
        "merges": function(
            lambda draft: [acceptance.merges(draft.link("input"), draft.state("input"), draft.number())]
        ),
        "splice": function(lambda draft: [acceptance.splice(draft.link("input"), draft.link("input")).pack()]),
    }


@cache
def _twin_functions(dtype: str, continuous: bool) -> dict[str, Program]:
    rounding = ROUNDING[dtype]

    def function(body: Callable[..., Sequence[Array]]) -> Program:
        draft = Draft(1)
        numbers = [draft.take(Port("input", 1, dtype)) for _ in range(len(signature(body).parameters) - 1)]
        for value in body(draft.tape.xp, *numbers):
            draft.give("output", value)
        return draft.finish()

    def compare(xp: Any, own: Any, stored: Any, noise: Any, met: Any, start: Any, shift: Any, forgets: Any) -> Any:
        gap = difference(xp, own, stored)
        forgets = (forgets != 0) | noise_probe.has_forgotten(xp, gap, shift, start, rounding)
        return [gap, forgets, noise_probe.is_lost(gap, shift, own, noise, forgets & (met != 0), rounding)]

    def follow(xp: Any, own: Array, following: Array, twin: Array, noise: Array, met: Array) -> Sequence[Array]:
        return noise_probe.follow_twin(xp, own, following, twin, noise, met, rounding)

    def merged(xp: Any, equal: Array, lost: Array, distance: Array) -> list[Array]:
        return [noise_probe.has_merged(equal != 0, lost != 0, distance, continuous)]

    return {
        "difference": function(lambda xp, a, b: [difference(xp, a, b)]),
        "twin_of": function(lambda xp, start, index: [noise_probe.twin_of(xp, start, index, rounding)]),
        "follow": function(follow),
        "compare": function(compare),
        "has_merged": function(merged),
        "distance_of": function(lambda xp, gap, state: [noise_probe.distance_of(xp, gap, state)]),
    }
