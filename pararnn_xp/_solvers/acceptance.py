"""The acceptance rule, written once for every method and target. `docs/methods.md` explains it.

These functions run on tracers, for one lane. A state is a vector of K slots.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._graph.tracer import Tracer
from .._program.program import Program

# An error is negligible within this many times the loop's own noise. Newton may allow more, since its error is
# measured before an update that removes it, while shooting's stays in the result.
NEWTON_SLACK, SHOOTING_SLACK = 16.0, 2.5
MAX_ROUNDINGS = 2048  # However noisy the loop is, an error stays within this many roundings of the peak.
CHAOS = 1e-3  # Where the loop's own noise passes this share of the peak, rounding decides the trajectory.
# Where a cell amplifies rounding errors, a few of them decide its error, and a second run may be far less lucky than
# the loop. So the loop runs if a stretch has this much gain, and its noise is this many roundings of the peak.
LUCKY_GAIN, LUCKY_ROUNDINGS = 2, 5


class Link(NamedTuple):
    """A stretch of time, linearised: from `start` it ends at `end + offset`."""

    start: Tracer
    end: Tracer
    offset: Tracer  # The mismatches inside the stretch, carried to its end. Kept apart so that none is lost.
    peak: Tracer  # The largest size of each slot.
    jacobian: Tracer
    noise: Tracer  # The covariance of the rounding errors that a loop gathers, in squared roundings.
    gain: Tracer  # With one slot, the largest derivative of the end in any earlier state. Otherwise it is empty.

    @staticmethod
    def width(slots: int) -> int:
        return 4 * slots + 2 * slots * slots + (slots == 1)

    @staticmethod
    def unpack(vector: Tracer, slots: int) -> "Link":
        xp = vector.tape.xp
        start, end, offset, peak, *matrices, gain = xp.pieces(vector, list(accumulate([slots] * 4 + [slots**2] * 2)), 0)
        jacobian, noise = (xp.reshape(each, (slots, slots)) for each in matrices)
        return Link(start, end, offset, peak, jacobian, noise, gain)

    def pack(self) -> Tracer:
        return flattened(self)


class Verdict(NamedTuple):
    """On one link, given the link of all that comes before it."""

    rejected: Tracer
    distance: Tracer  # How far off a rejected link's start is, from 0 to 1.
    residual: Tracer
    chaotic: Tracer


def slack_of(program: Program, usual: float) -> float:
    """Where the last bit of the state can flip a branch, only exact agreement will do."""
    return usual if program.is_continuous else 0.0


def flattened(parts: Sequence[Tracer]) -> Tracer:
    xp = parts[0].tape.xp
    return xp.concat([xp.reshape(part, (part.size,)) for part in parts])


def flushed(value: Tracer) -> Tracer:
    return value.tape.xp.where(abs(value) < 1e-30, 0, value)  # Subnormal numbers are slow, and never decay.


def identity(like: Tracer) -> Tracer:
    """The matrix that leaves such a vector as it is."""
    return like.tape.add("eye", (), None, like.shape * 2, like.type)


def _gain(jacobian: Tracer) -> Tracer:
    return abs(jacobian[0]) if jacobian.size == 1 else jacobian.tape.constant(0, jacobian.type, (0,))


def _deviation(link: Link) -> Tracer:
    xp = link.end.tape.xp
    deviation = xp.sqrt(abs(xp.reshape(link.noise, (-1,))[:: link.end.size + 1]))
    # The square of a state that has faded underflows, though the loop still rounds it.
    return xp.where(deviation == 0, xp.minimum(abs(link.end), link.peak), deviation)


def difference(xp: Any, a: Array, b: Array) -> Array:
    """`a - b`, where NaN equals NaN and an infinity equals itself. It takes arrays as well as tracers."""
    return xp.where((a == b) | (xp.isnan(a) & xp.isnan(b)), xp.zeros_like(a), a - b)


def _carried(link: Link, error: Tracer) -> Tracer:
    xp = error.tape.xp
    return xp.sum(xp.chain(link.jacobian, error), axis=-1)


def _start_error(before: Link, link: Link) -> Tracer:
    return difference(link.start.tape.xp, before.end, link.start) + before.offset


def blank(start: Tracer) -> Link:
    """A stretch of no steps."""
    xp, eye = start.tape.xp, identity(start)
    return Link(start, start, xp.zeros_like(start), xp.zeros_like(start), eye, xp.zeros_like(eye), _gain(eye))


def ran(start: Tracer, end: Tracer, jacobian: Tracer, steps: Any = None) -> Link:
    """One step, or a few `steps`: the noise of the earlier ones counts as far as the cell remembers."""
    xp = start.tape.xp
    variance = end * end
    if steps is not None:
        variance *= 1 + (steps - 1) * xp.minimum(xp.sum(abs(jacobian), axis=-1), 1)
    noise = xp.chain(identity(start), variance, False)
    return Link(start, end, xp.zeros_like(start), abs(end), jacobian, noise, _gain(jacobian))


def extend(first: Link, second: Link) -> Link:
    """Joins two stretches of one run, which meet exactly."""
    xp = first.end.tape.xp
    jacobian = flushed(second.jacobian @ first.jacobian)
    noise = second.jacobian @ first.noise @ second.jacobian.mT + second.noise
    peak = xp.where(first.peak > second.peak, first.peak, second.peak)
    gain = xp.maximum(second.gain, first.gain * _gain(second.jacobian)) if first.gain.size else first.gain
    return Link(first.start, second.end, first.offset, peak, jacobian, noise, gain)


def compose(first: Link, second: Link) -> Link:
    """Joins any two stretches, carrying their mismatch forward. This is associative."""
    xp = first.end.tape.xp
    carried = _carried(second, _start_error(first, second))
    return extend(first, second)._replace(offset=second.offset + xp.where(xp.isfinite(carried), carried, 0))


def _negligible(error: Tracer, at: Link, slack: Tracer, tol: Any = 0) -> Tracer:
    xp, rounding = error.tape.xp, ROUNDING[error.type]
    deviation, size = _deviation(at), abs(error)
    # A slot that passes near zero keeps the noise of the larger numbers that it was computed from.
    # That is allowed for only while the error is small beside the slot, so that the Jacobians hold.
    scale = xp.maximum(deviation, xp.minimum(at.peak, deviation / (4096 * rounding)))
    allowed = xp.minimum(slack * scale, MAX_ROUNDINGS * at.peak) * rounding
    return xp.all((size == 0) | (xp.isfinite(deviation) & (size <= allowed)) | (size < tol * at.peak))


def judge(before: Link, link: Link, slack: Tracer, tol: Any = 0) -> tuple[Tracer, Verdict]:
    """Newton's prediction of the link's start, and whether the link may stand as it was run."""
    xp = slack.tape.xp
    error, whole = _start_error(before, link), extend(before, link)
    stands = _negligible(error, before, slack, tol) & _negligible(_carried(link, error), whole, slack, tol)
    predicted = before.end + before.offset
    predicted = xp.where(xp.isfinite(predicted), predicted, xp.where(xp.isfinite(before.end), before.end, link.start))
    distance = abs(error) / xp.maximum(abs(predicted), abs(link.start))
    distance = xp.max(xp.where(error == 0, 0, xp.where(distance < 1, distance, 1)))
    calm = ROUNDING[error.type] * _deviation(whole) <= CHAOS * xp.max(whole.peak)
    if whole.gain.size:
        calm &= ~((whole.gain > LUCKY_GAIN) & (_deviation(whole) > LUCKY_ROUNDINGS * whole.peak))
    chaotic = xp.all(xp.isfinite(link.end)) & ~xp.all(calm)
    residual = abs(difference(xp, before.end, link.start))
    residual = xp.max(xp.where(xp.isnan(residual), float("inf"), residual))
    return predicted, Verdict(~stands, xp.where(stands, 0, distance), residual, chaotic)


def merges(rerun: Link, stored: Tracer, slack: Tracer) -> Tracer:
    """Whether a rerun has met the state that the run before it had reached by the same step."""
    xp = slack.tape.xp
    gap = difference(xp, rerun.end, stored)
    forgets = xp.sum(abs(rerun.jacobian), axis=-1) < 0.5
    lost = abs(gap) <= slack * ROUNDING[gap.type] * xp.minimum(_deviation(rerun), MAX_ROUNDINGS * rerun.peak)
    return xp.all(gap == 0) | xp.all(forgets & lost & xp.isfinite(_deviation(rerun)))


def splice(rerun: Link, earlier: Link) -> Link:
    """A chunk whose rerun has merged with its `earlier` run, whose peak may have come from a wild start."""
    return earlier._replace(start=rerun.start, peak=rerun.end.tape.xp.maximum(rerun.peak, abs(earlier.end)))
