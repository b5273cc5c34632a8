"""The acceptance rule of shooting without a Jacobian. It takes arrays as well as tracers.

A rerun carries a twin that starts one rounding away, and so measures the loop's noise. `docs/methods.md` explains it.
"""

from typing import Any

from .._arrays import Array
from .acceptance import CHAOS

NOISE_SLACK, ROUNDING_SLACK = 8, 4  # A unit's gap may be this many times its twin's, or this many roundings.
LARGE_SHIFT = 256  # In roundings. A shift this large cannot pass for noise later, so it shows whether a unit forgets.
FADING = 0.9  # Of the remembered noise, in each step.


def twin_of(xp: Any, start: Array, index: Array, rounding: float) -> Array:
    """The start, moved by a rounding. A unit's `index` decides whether up or down."""
    nudge = xp.astype(index * 5 % 7 < 4, start.dtype) * 4 - 2
    return start + start * (nudge * rounding)


def follow_twin(
    xp: Any, own: Array, following: Array, twin: Array, noise: Array, met: Array, rounding: float
) -> tuple[Array, Array, Array]:
    """After a step from `own` to `following`: the twin, a unit's recent distance from it, and whether they have met.

    Units that only pass their values round, as in a ring, never meet their twins.
    """
    # What is remembered shrinks with its unit, so that a unit that dies away is still judged by its own size.
    noise = noise * (FADING * xp.where(abs(following) < abs(own), abs(following / own), 1))
    distance, meets = abs(following - twin), following == twin
    # A twin that stayed equal would show no noise, so it moves one rounding away again.
    twin = xp.where(meets, following + following * (2 * rounding), twin)
    return twin, xp.where(noise > distance, noise, distance), xp.where(meets, 1, met)


def has_forgotten(xp: Any, gap: Array, shift: Array, start: Array, rounding: float) -> Array:
    """Whether a unit's start had a large `shift`, and the gap has since changed. A counter's never does."""
    changed = xp.isfinite(gap) & ~(abs(gap - shift) <= abs(shift) / 2)
    return (changed & (abs(shift) > LARGE_SHIFT * rounding * abs(start))) | ~xp.isfinite(shift)


def is_lost(gap: Array, shift: Array, own: Array, noise: Array, forgets: Array, rounding: float) -> Array:
    """Whether the gap is lost in the noise, and the unit's shift cannot have lived on as a small gap in any unit."""
    small = (gap == 0) | (abs(gap) <= NOISE_SLACK * noise) | (abs(gap) <= ROUNDING_SLACK * rounding * abs(own))
    return small & (forgets | (shift == 0))


def has_merged(equal: Array, lost: Array, distance: Array, continuous: bool) -> Array:
    """Given whether all units are equal in the two runs, and whether all their gaps are lost."""
    return (equal | lost if continuous else equal) & (distance <= CHAOS)


def distance_of(xp: Any, gap: Array, state: Array) -> Array:
    """From 0 to 1, given the largest size of any unit's gap and of any unit's state."""
    share = gap / state
    return xp.where(gap == 0, gap, xp.where(share < 1, share, xp.ones_like(share)))
