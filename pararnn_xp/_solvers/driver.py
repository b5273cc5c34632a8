"""The one loop that every iterative method runs in, and the one rule by which it gives up."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from .._arrays import Array
from .executor import Executor, Outputs
from .job import Job

PROGRESS = 0.75  # An iteration that leaves more than this share of the lowest distance so far has made none.


class Task(NamedTuple):
    """A job with a definite method, its arrays, and what runs its programs."""

    executor: Executor
    job: Job
    operands: Sequence[Array]
    guess: Sequence[Array] = ()
    outputs: Outputs = None
    history: Array | None = None  # Room for each iterate's mismatch. If there is some, the status ends with it.

    def loop(self) -> list[Array]:
        return self.executor.sweep(self.job.program, self.job.span, self.operands, self.outputs)


class Progress(NamedTuple):
    iterate: Any
    iterations: Array  # With those of any solver that went before.
    strikes: Array  # The iterations that have made no progress.
    lowest: Array  # Of the distances so far.
    history: Array | None


class Solver(ABC):
    """A method's steps. Its iterates have a `distance` from the solution, in any measure that falls to zero."""

    first_iterations = 1  # How many iterations the first iterate counts as.
    forgives = False  # Whether progress clears the strikes, so that `patience` counts those in a row.
    max_iters: int
    patience: float

    def __init__(self, task: Task) -> None:
        self.task, self.executor, self.job, self.program = task, task.executor, task.job, task.job.program
        self.xp, self.others = task.executor.xp, task.job.program.split_carry(task.operands)[1]
        self.zero = task.executor.zeros((), "float32")

    @abstractmethod
    def advance(self, last: Any) -> Any:
        """The iterate after the `last`; or with None, the first."""

    @abstractmethod
    def unfinished(self, at: Progress) -> Array:
        """Whether another iteration is of any use."""

    @abstractmethod
    def mismatch(self, iterate: Any) -> Array:
        """How far states are from the steps that lead to them, for the history."""

    def to_beat(self, lowest: Array, iterate: Any) -> Array:
        """The distance within which an iterate has made progress."""
        return PROGRESS * lowest

    def start(self) -> Progress:
        return Progress(None, self.zero, self.zero, self.zero + inf, self.task.history)

    def status(self, end: Progress, residual: Array, converged: Array) -> Array:
        """Of an iteration whose own result stands."""
        fields = (end.iterations, residual, self.xp.astype(converged, self.xp.float32), self.zero)
        return self.xp.concat([field[None] for field in fields] + ([] if end.history is None else [end.history]))

    def loop(self) -> list[Array]:
        return self.task.loop()

    def fall_back(self, end: Progress) -> list[Array]:
        """The job's results from the loop, where the iterations have come to nothing."""
        parts = [end.iterations[None], self.executor.loop_status(fell_back=True)[1:], end.history]
        return [*self.loop(), self.xp.concat([part for part in parts if part is not None])]


def _judged(solver: Solver, last: Progress, iterate: Any) -> tuple[Array, Array]:
    """The stall rule: the strikes and the lowest distance after an iterate."""
    xp, failed = solver.xp, iterate.distance > solver.to_beat(last.lowest, iterate)
    if solver.forgives:
        return xp.where(failed, last.strikes + 1, 0.0), xp.where(failed, last.lowest, iterate.distance)
    return last.strikes + xp.astype(failed, xp.float32), xp.minimum(iterate.distance, last.lowest)


def drive(solver: Solver, before: Progress | None = None) -> Progress:
    """Iterates until the solver has finished, stalled or run out of iterations. Another may have gone `before`."""
    xp, start = solver.xp, solver.start()
    if before is not None:
        start = start._replace(iterations=before.iterations, history=before.history)

    def advance(last: Progress) -> Progress:
        iterate, history = solver.advance(last.iterate), last.history
        iterations = last.iterations + (solver.first_iterations if last.iterate is None else 1)
        if history is not None:
            mismatch = solver.mismatch(iterate)
            mismatch = xp.astype(xp.max(xp.where(xp.isnan(mismatch), inf, mismatch)), xp.float32)
            places = xp.arange(history.shape[0], dtype=xp.float32, device=solver.executor.device)
            history = xp.where(places == iterations - solver.first_iterations, mismatch, history)
        return Progress(iterate, iterations, *_judged(solver, last, iterate), history)

    def unfinished(at: Progress) -> Array:
        allowed = at.iterations < start.iterations + solver.max_iters
        return solver.unfinished(at) & allowed & (at.strikes < solver.patience)

    return solver.executor.while_loop(unfinished, advance, advance(start))
