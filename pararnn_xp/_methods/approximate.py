"""`quasi` and `elk`: inexact updates come close, and Newton's exact rule decides whether the result stands.

Neither a diagonal nor a damped update tells how large the error is, so their own residual only ends the updates.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, sqrt
from typing import TYPE_CHECKING, Any, NamedTuple

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._plan.program import Program
from . import programs
from .iterate import iterate, lagged
from .links import PROGRESS
from .newton import newton_iteration
from .options import Elk, Newton, Quasi
from .status import counting
from .updates import elementwise, update_of
from .windows import SMALL_BLOCK, fold_windows

if TYPE_CHECKING:
    from .._backend.base import Backend, Job

CHECKS = 3  # A check that fails has worked out Newton's correction, which the next one checks.
SETTLED = 4  # Roundings of a slot's peak, within which a mismatch is not worth an update.


class Approximation(NamedTuple):
    starts: Array
    ends: Array  # One step on from each start.
    following: Array  # The next start.
    mismatch: Array  # Of each end with the next start, or zero where that is not finite.
    share: Array  # Each lane's mean mismatch, as a share of its states' peaks.
    worst: Array  # The largest such share.
    lowest: Array  # The distance at the last update that made progress.
    strikes: Array  # The updates since then.
    updates: Array


class _Approach:
    def __init__(self, backend: Backend, job: Job, origin: Array, others: Sequence[Array]) -> None:
        assert isinstance(job.method, (Quasi, Elk))
        self.backend, self.xp, self.job, self.method = backend, backend.xp, job, job.method
        self.origin, self.others = origin, others
        self.update, self.each = update_of(job.program, job.method), elementwise(job.program)
        self.rounding = ROUNDING[job.program.state[0].dtype]
        self.last_strikes = 2 if job.program.slots > SMALL_BLOCK else 0  # A small cell's check costs only an update.
        self.lag = -1 if job.program.reverse else 1

    def map(self, program: Program, *operands: Array) -> list[Array]:
        return self.backend.map(program, self.job.batch, self.job.steps, operands)

    def measured(self, starts: Array, lowest: Array, strikes: Array, updates: Array) -> Approximation:
        xp, job, program = self.xp, self.job, self.job.program
        (ends,) = self.map(programs.stepping(program), starts, *self.others)
        following = lagged(xp, starts, ends[..., 0 if program.reverse else -1, :], -self.lag)
        mismatch, size = self.map(self.each.comparing, ends, following)
        shares, share, distance = self.map(self.each.sharing, ends, following, xp.max(size, axis=-2))
        share = xp.mean(xp.reshape(share, (*job.batch, program.slots, program.channels)), axis=-2) / job.steps
        distance = xp.astype(xp.sum(distance), xp.float32)
        better = distance <= PROGRESS * lowest
        lowest, strikes = xp.where(better, distance, lowest), xp.where(better, 0.0, strikes + 1)
        return Approximation(starts, ends, following, mismatch, share, xp.max(shares), lowest, strikes, updates)

    def advanced(self, last: Approximation) -> Approximation:
        backend, xp, job, (elements, scan) = self.backend, self.xp, self.job, self.update

        def fold(before: Array, mapped: list[Array]) -> tuple[Array, list[Array]]:
            whole, *changes = backend.scan(scan, job.batch, mapped[0].shape[-2], [before, *mapped])
            return whole, changes

        penalty = last.share * (float(self.method.penalty) if isinstance(self.method, Elk) else 0.0)
        first = xp.zeros((*job.batch, scan.extent(scan.state[0])), dtype=last.ends.dtype, device=backend.device)
        operands = [last.starts, last.mismatch, penalty, *self.others]
        _, (change,) = fold_windows(backend, job, elements, operands, fold, first)
        (states,) = self.map(self.each.changing, last.ends, last.following, last.mismatch, change)
        starts = lagged(xp, states, self.origin, self.lag)
        return self.measured(starts, last.lowest, last.strikes, last.updates + 1)

    def is_close(self, at: Approximation) -> Array:
        """Whether one of Newton's corrections should remove what is left."""
        return at.worst <= sqrt(self.rounding)

    def unfinished(self, at: Approximation) -> Array:
        stalled = (at.strikes >= self.method.patience) | (self.is_close(at) & (at.strikes >= self.last_strikes))
        return (at.worst > SETTLED * self.rounding) & (at.updates < self.method.max_iters) & ~stalled


def approximate(
    backend: Backend, job: Job, operands: Sequence[Array], guess: Sequence[Array], outputs: Sequence[Array] | None
) -> list[Array]:
    assert isinstance(job.method, (Quasi, Elk))
    xp, checking = backend.xp, Newton(max_iters=CHECKS, window=job.method.window)
    exact = newton_iteration(backend, job._replace(method=checking), operands, guess, outputs)
    approach = _Approach(backend, job, exact.origin, exact.others)
    zero = xp.zeros((), dtype=xp.float32, device=backend.device)
    first = approach.measured(exact.starts, zero + inf, zero, zero)
    end = backend.while_loop(approach.unfinished, approach.advanced, first)

    def check() -> list[Any]:
        exact.starts = end.starts
        return counting(xp, end.updates, iterate(exact))

    return backend.cond(approach.is_close(end), check, lambda: exact.fall_back(end.updates))
