"""The acceptance rules as small programs, for a kernel that iterates on the device to print and call."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from .._graph.dtypes import ROUNDING
from .._graph.tracer import Tracer
from .._program.jacobian_assembly import jacobian
from .._program.program import Draft, Program, derived
from .acceptance import SHOOTING_SLACK, Link, blank, compose, difference, extend, judge, merges, ran, slack_of, splice
from .driver import PROGRESS
from .link_programs import LinkDraft, LinkKind
from .noise_probe import distance_of, follow_twin, has_forgotten, has_merged, is_lost, twin_of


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


def _function(kind: LinkKind, body: Callable[..., Sequence[Any]], *takes: str) -> Program:
    """`body(xp, *arguments)` as a program. It `takes` a "link", a "state", a "matrix" or a "number" for each."""
    draft = LinkDraft(kind)
    for value in body(draft.tape.xp, *[getattr(draft, what)("input") for what in takes]):
        draft.give("output", draft.tape.cast(value.pack() if isinstance(value, Link) else value, kind.dtype))
    return draft.finish()


@cache
def _link_functions(kind: LinkKind) -> dict[str, Program]:
    def advance(xp: Any, link: Link, end: Tracer, jacobian: Tracer, steps: Tracer) -> list[Link]:
        return [extend(link, ran(link.end, end, jacobian, steps))]

    def verdict(xp: Any, before: Link, link: Link, slack: Tracer) -> list[Tracer]:
        start, verdict = judge(before, link, slack)
        return [start, *verdict]

    return {
        "blank": _function(kind, lambda xp, start: [blank(start)], "state"),
        "advance": _function(kind, advance, "link", "state", "matrix", "number"),
        "compose": _function(kind, lambda xp, *links: [compose(*links)], "link", "link"),
        "judge": _function(kind, verdict, "link", "link", "number"),
        "merges": _function(kind, lambda xp, *args: [merges(*args)], "link", "state", "number"),
        "splice": _function(kind, lambda xp, *links: [splice(*links)], "link", "link"),
    }


@cache
def _twin_functions(dtype: str, continuous: bool) -> dict[str, Program]:
    rounding, kind = ROUNDING[dtype], LinkKind(1, dtype, 1, False)

    def compare(xp: Any, own: Any, stored: Any, noise: Any, met: Any, start: Any, shift: Any, forgets: Any) -> Any:
        gap = difference(xp, own, stored)
        forgets = (forgets != 0) | has_forgotten(xp, gap, shift, start, rounding)
        return [gap, forgets, is_lost(gap, shift, own, noise, forgets & (met != 0), rounding)]

    functions: dict[str, tuple[int, Callable[..., Any]]] = {
        "difference": (2, lambda *args: [difference(*args)]),
        "twin_of": (2, lambda xp, start, index: [twin_of(xp, start, index, rounding)]),
        "follow": (5, partial(follow_twin, rounding=rounding)),
        "compare": (7, compare),
        "has_merged": (3, lambda xp, equal, lost, distance: [has_merged(equal != 0, lost != 0, distance, continuous)]),
        "distance_of": (2, lambda *args: [distance_of(*args)]),
    }
    return {name: _function(kind, body, *["number"] * count) for name, (count, body) in functions.items()}
