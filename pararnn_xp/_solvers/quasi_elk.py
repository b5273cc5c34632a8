"""`quasi` and `elk`: inexact updates come close, and Newton's exact rule decides whether the result stands.

Neither a diagonal nor a damped update tells how large the error is, so their own residual only ends the updates.
"""

from math import sqrt
from typing import NamedTuple

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._program.jacobian_assembly import next_state
from .._program.layout import lagged
from .._program.program import Program
from .acceptance import difference
from .driver import Progress, Solver, Task, drive
from .newton import NewtonSolver
from .options import Elk, Newton, Quasi
from .quasi_elk_updates import slot_programs, update_of
from .windows import fold_windows

CHECKS = 3  # A check that fails has worked out Newton's correction, which the next one checks.
SETTLED = 4  # Roundings of a slot's peak, within which a mismatch is not worth an update.


class Approximation(NamedTuple):
    starts: Array
    ends: Array  # One step on from each start.
    following: Array  # The next start.
    mismatch: Array  # Of each end with the next start, or zero where that is not finite.
    share: Array  # Each lane's mean mismatch, as a share of its states' peaks.
    worst: Array  # The largest such share.
    distance: Array


class ApproximateSolver(Solver):
    first_iterations, forgives = 0, True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        method = self.job.method
        assert isinstance(method, (Quasi, Elk))
        self.max_iters, self.patience = method.max_iters, method.patience
        self.penalty = float(method.penalty) if isinstance(method, Elk) else 0.0
        self.update, self.each = update_of(self.program, method), slot_programs(self.program)
        self.rounding = ROUNDING[self.program.state[0].dtype]
        self.exact = NewtonSolver(task._replace(job=self.job._replace(method=Newton(CHECKS, window=method.window))))

    def solve(self) -> list[Array]:
        end = drive(self)

        def check() -> list[Array]:
            self.exact.starts = end.iterate.starts
            return self.exact.solve(end)

        return self.executor.cond(self.is_close(end.iterate), check, lambda: self.fall_back(end))

    def map(self, program: Program, *operands: Array) -> list[Array]:
        return self.executor.map(program, self.job.batch, self.job.steps, operands)

    def advance(self, last: Approximation | None) -> Approximation:
        xp, job, program = self.xp, self.job, self.program
        starts = self.exact.starts if last is None else self.updated(last)
        (ends,) = self.map(next_state(program), starts, *self.others)
        following = lagged(xp, starts, ends[..., 0 if program.reverse else -1, :], -program.direction)
        mismatch, size = self.map(self.each.mismatch, ends, following)
        shares, share, distance = self.map(self.each.relative_mismatch, ends, following, xp.max(size, axis=-2))
        share = xp.mean(xp.reshape(share, (*job.batch, program.slots, program.channels)), axis=-2) / job.steps
        distance = xp.astype(xp.sum(distance), xp.float32)
        return Approximation(starts, ends, following, mismatch, share, xp.max(shares), distance)

    def updated(self, last: Approximation) -> Array:
        """The next starts."""
        executor, job, (elements, scan) = self.executor, self.job, self.update

        def fold(before: Array, mapped: list[Array]) -> tuple[Array, list[Array]]:
            whole, *changes = executor.scan(scan, job.batch, mapped[0].shape[-2], [before, *mapped])
            return whole, changes

        first = executor.zeros((*job.batch, scan.extent(scan.state[0])), scan.state[0].dtype)
        operands = [last.starts, last.mismatch, last.share * self.penalty, *self.others]
        _, (change,) = fold_windows(executor, job, elements, operands, fold, first)
        (states,) = self.map(self.each.changed_start, last.ends, last.following, last.mismatch, change)
        return lagged(self.xp, states, self.exact.origin, self.program.direction)

    def is_close(self, iterate: Approximation) -> Array:
        """Whether one of Newton's corrections should remove what is left."""
        return iterate.worst <= sqrt(self.rounding)

    def unfinished(self, at: Progress) -> Array:
        # Once close, it is checked at once if that costs about as much as an update, and else when progress stops.
        ready = self.is_close(at.iterate) & (at.strikes >= (0 if self.program.has_cheap_jacobian else 2))
        return (at.iterate.worst > SETTLED * self.rounding) & ~ready

    def mismatch(self, iterate: Approximation) -> Array:
        return abs(difference(self.xp, iterate.ends, iterate.following))
