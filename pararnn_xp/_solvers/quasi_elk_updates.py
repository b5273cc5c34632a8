"""The updates of `quasi` and `elk`. Each maps the steps to elements, and scans those for the change in each state.

The element of zeros stands for the first state, which does not change.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from .._graph.dtypes import ROUNDING
from .._graph.tracer import Tracer
from .._program.jacobian_assembly import jacobian
from .._program.jacobian_diagonal import diagonal
from .._program.program import Draft, Port, Program, Role, derived
from .acceptance import flattened, flushed, identity
from .options import Elk, Quasi


class Update(NamedTuple):
    elements: Program  # The state before each step, its mismatch, each lane's penalty and the cell's operands.
    scan: Program


def _finite(value: Tracer) -> Tracer:
    return value.tape.xp.where(value.tape.xp.isfinite(value), value, 0)


def _elements_draft(program: Program, diagonal_only: bool) -> tuple[Draft, Tracer, Tracer, Tracer]:
    """A draft of the elements, with the step's Jacobian or its diagonal, the mismatch and the penalty."""
    draft, dtype = Draft(program.channels, program.reverse), program.state[0].dtype
    start, mismatch = (draft.take(Port("input", program.slots, dtype)) for _ in range(2))
    penalty = draft.take(Port("param", 1, dtype))[0]
    others = draft.take_others(program)
    return draft, _finite((diagonal if diagonal_only else jacobian)(program, start, others)), mismatch, penalty


@cache
def _affine_scan(dtype: str, channels: int, reverse: bool) -> Program:
    draft = Draft(channels, reverse)
    xp = draft.tape.xp
    first, second = (draft.take(Port(role, 2, dtype)) for role in ("state", "input"))
    change = xp.chain(second[0], first[1]) + second[1]
    draft.give("state", xp.stack([flushed(xp.chain(second[0], first[0])), change]))
    draft.give("output", change)
    return draft.finish()


@derived
def _quasi(program: Program) -> Update:
    """In the scan, each slot is a channel of its own."""
    draft, slopes, mismatch, _ = _elements_draft(program, True)
    draft.give("output", draft.tape.xp.concat([slopes, mismatch]))
    scan = _affine_scan(program.state[0].dtype, program.slots * program.channels, program.reverse)
    return Update(draft.finish(), scan)


class _Filter(NamedTuple):
    """A stretch of a Kalman filter, as a function of the change `x` in the state before it.

    After the stretch, the change has the mean `transition @ x + mean` and the `covariance`. The stretch's
    observations have the log-likelihood `evidence @ x - x @ precision @ x / 2`.
    """

    mean: Tracer
    evidence: Tracer
    transition: Tracer
    covariance: Tracer
    precision: Tracer

    @staticmethod
    def unpack(vector: Tracer, slots: int) -> "_Filter":
        xp = vector.tape.xp
        parts = xp.pieces(vector, [slots, 2 * slots, (2 + slots) * slots, (2 + 2 * slots) * slots], 0)
        return _Filter(*parts[:2], *(xp.reshape(part, (slots, slots)) for part in parts[2:]))


def _inverse(matrix: Tracer) -> Tracer:
    """Of a positive definite matrix, by halves, so that the work is in matrix products and needs no pivoting."""
    xp, half = matrix.tape.xp, matrix.shape[0] // 2
    if not half:
        return 1 / matrix
    upper, corner = _inverse(matrix[:half, :half]), matrix[:half, half:]
    solved = upper @ corner
    lower = _inverse(matrix[half:, half:] - corner.mT @ solved)
    mixed = -solved @ lower
    return xp.concat([xp.concat([upper - mixed @ solved.mT, mixed], axis=1), xp.concat([mixed.mT, lower], axis=1)])


def _joined(first: _Filter, second: _Filter) -> _Filter:
    """Two stretches as one. This is associative."""
    covariance = first.covariance + ROUNDING[first.mean.type] * identity(first.mean)  # The first state has none.
    # (I + precision @ covariance)⁻¹, from a system that is positive definite.
    shrinkage = _inverse(covariance + covariance @ second.precision @ covariance) @ covariance
    forward, backward = second.transition @ shrinkage.mT, first.transition.mT @ shrinkage
    return _Filter(
        forward @ (first.mean + first.covariance @ second.evidence) + second.mean,
        backward @ (second.evidence - second.precision @ first.mean) + first.evidence,
        flushed(forward @ first.transition),
        forward @ first.covariance @ second.transition.mT + second.covariance,
        backward @ second.precision @ first.transition + first.precision,
    )


@cache
def _filter_scan(slots: int, dtype: str, channels: int, reverse: bool) -> Program:
    draft, width = Draft(channels, reverse), 2 * slots + 3 * slots * slots
    whole = _joined(*(_Filter.unpack(draft.take(Port(role, width, dtype)), slots) for role in ("state", "input")))
    draft.give("state", flattened(whole))
    draft.give("output", whole.mean)
    return draft.finish()


@derived
def _elk(program: Program, diagonal_only: bool) -> Update:
    """The change follows the linearised step with unit noise, and is observed to be zero with precision `penalty`."""
    draft, slopes, mismatch, penalty = _elements_draft(program, diagonal_only)
    kept, gain = 1 / (1 + penalty), penalty / (1 + penalty)
    if diagonal_only:
        pulled, eye, squared = mismatch * slopes, draft.tape.xp.ones_like(slopes), slopes * slopes
    else:
        pulled, eye, squared = mismatch @ slopes, identity(mismatch), slopes.mT @ slopes
    draft.give("output", flattened(_Filter(kept * mismatch, -gain * pulled, kept * slopes, kept * eye, gain * squared)))
    slots = 1 if diagonal_only else program.slots
    channels = program.channels * program.slots // slots
    return Update(draft.finish(), _filter_scan(slots, program.state[0].dtype, channels, program.reverse))


def update_of(program: Program, method: Quasi | Elk) -> Update:
    return _quasi(program) if isinstance(method, Quasi) else _elk(program, method.diagonal)


class SlotPrograms(NamedTuple):
    """The work around an update, on each number of the state by itself. An end is one step on from a start."""

    mismatch: Program  # end, next start -> their mismatch and the end's size, both finite
    relative_mismatch: Program  # the same, the peak -> the mismatch's share of it, its total, the total share of ends
    changed_start: Program  # the same, the mismatch and a change -> the new next start


@derived
def slot_programs(program: Program) -> SlotPrograms:
    def write(body: Callable[..., None], *roles: Role) -> Program:
        draft = Draft(program.slots * program.channels)
        body(draft, *(draft.take(Port(role, 1, program.state[0].dtype)) for role in ("input", "input", *roles)))
        return draft.finish()

    def gap(end: Tracer, start: Tracer) -> Tracer:
        return end.tape.xp.where(end == start, 0, end - start)

    def mismatch_of(draft: Draft, end: Tracer, start: Tracer) -> None:
        draft.give("output", _finite(gap(end, start)))
        draft.give("output", abs(_finite(end)))

    def relative_mismatch(draft: Draft, end: Tracer, start: Tracer, peak: Tracer) -> None:
        size = abs(gap(end, start))
        by_peak, by_end = (  # Progress is not judged by the peak, which a wild iterate inflates.
            draft.tape.xp.where(size < scale, size / scale, draft.tape.cast(size != 0, size.type))
            for scale in (peak, abs(_finite(end)))
        )
        draft.give("output", by_peak)
        draft.give("total", by_peak)
        draft.give("total", by_end)

    def changed_start(draft: Draft, end: Tracer, start: Tracer, mismatch: Tracer, change: Tracer) -> None:
        xp, state = draft.tape.xp, end + (change - mismatch)  # Exactly `end`, if earlier steps are right.
        draft.give("output", xp.where(xp.isfinite(state), state, xp.where(xp.isfinite(end), end, start)))

    return SlotPrograms(write(mismatch_of), write(relative_mismatch, "param"), write(changed_start, "input", "input"))
