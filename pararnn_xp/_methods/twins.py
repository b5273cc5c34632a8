"""The rule of shooting without a Jacobian, apart from its loops. It takes arrays as well as tracers.

A rerun carries a twin that starts one rounding away, and so measures the loop's noise. `docs/methods.md` explains it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._plan.program import Draft, Port, Program
from .links import CHAOS, difference

NOISE_SLACK, ROUNDING_SLACK = 8, 4  # A unit's gap may be this many times its twin's, or this many roundings.
EXCUSED_GAP = 2.0**-10  # Of a unit's own size.
FADING = 0.9  # Of the remembered noise, in each step.


def twin_of(xp: Any, start: Array, index: Array, rounding: float) -> Array:
    """Each unit moves up or down, as its `index` decides."""
    nudge = xp.astype(index * 5 % 7 < 4, start.dtype) * 4 - 2
    return start + start * (nudge * rounding)


def next_noise(xp: Any, noise: Array, own: Array, following: Array, twin: Array) -> Array:
    """A unit's recent distance from its twin, after a step from `own` to `following`."""
    # What is remembered shrinks with its unit, so that a unit that dies away is still judged by its own size.
    noise = noise * (FADING * xp.where(abs(following) < abs(own), abs(following / own), 1))
    distance = abs(following - twin)
    return xp.where(noise > distance, noise, distance)


def has_moved(xp: Any, gap: Array, shift: Array) -> Array:
    """Whether the gap between two runs has changed from the `shift` of their starts. A counter's never does."""
    return (xp.isfinite(gap) & ~(abs(gap - shift) <= abs(shift) / 2)) | ~xp.isfinite(shift)


def is_lost(gap: Array, own: Array, noise: Array, moves: Array, rounding: float, continuous: bool) -> Array:
    """Whether the gap is lost in the noise."""
    small = (abs(gap) <= NOISE_SLACK * noise) | (abs(gap) <= ROUNDING_SLACK * rounding * abs(own))
    return (gap == 0) | (moves & small) if continuous else gap == 0


def is_excused(gap: Array, own: Array, was_lost: Array, continuous: bool) -> Array:
    """Among many units one is often near zero, or equal to its twin, by chance. It may stand on the look before."""
    return was_lost & (abs(gap) <= (EXCUSED_GAP if continuous else 0) * abs(own))


def has_merged(lost: Array, excused: Array, distance: Array, distance_before: Array, rounding: float) -> Array:
    """Given whether all units are lost, and whether all are lost or excused. An excuse needs two very close looks."""
    close = (distance <= ROUNDING_SLACK * rounding) & (distance_before <= ROUNDING_SLACK * rounding)
    return (lost | (excused & close)) & (distance <= CHAOS)


def distance_of(xp: Any, gap: Array, state: Array) -> Array:
    """From 0 to 1, given the largest size of any unit's gap and of any unit's state."""
    share = gap / state
    return xp.where(gap == 0, gap, xp.where(share < 1, share, xp.ones_like(share)))


@cache
def twin_rule(dtype: str, continuous: bool) -> dict[str, Program]:
    """For a driver on the device: the rule's functions, each on numbers of the one type."""
    rounding = ROUNDING[dtype]

    def function(body: Callable[..., Sequence[Array]]) -> Program:
        draft = Draft(1)
        numbers = [draft.take(Port("input", 1, dtype)) for _ in range(len(signature(body).parameters) - 1)]
        for value in body(draft.tape.xp, *numbers):
            draft.give("output", value)
        return draft.finish()

    def compare(
        xp: Any, own: Array, stored: Array, noise: Array, shift: Array, moves: Array, was_lost: Array
    ) -> list[Array]:
        gap = difference(xp, own, stored)
        moves = (moves != 0) | has_moved(xp, gap, shift)
        lost = is_lost(gap, own, noise, moves, rounding, continuous)
        return [gap, moves, lost, lost | is_excused(gap, own, moves & (was_lost != 0), continuous)]

    def merged(xp: Any, lost: Array, excused: Array, distance: Array, before: Array) -> list[Array]:
        return [has_merged(lost != 0, excused != 0, distance, before, rounding)]

    return {
        "difference": function(lambda xp, a, b: [difference(xp, a, b)]),
        "twin_of": function(lambda xp, start, index: [twin_of(xp, start, index, rounding)]),
        "next_noise": function(lambda xp, noise, own, following, twin: [next_noise(xp, noise, own, following, twin)]),
        "compare": function(compare),
        "has_merged": function(merged),
        "distance_of": function(lambda xp, gap, state: [distance_of(xp, gap, state)]),
    }
