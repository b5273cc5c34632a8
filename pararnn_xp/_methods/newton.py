"""Newton's method: every step is a link."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arrays import Array
from .._plan.program import Program
from . import programs
from .iterate import Iteration, lagged
from .links import NEWTON_SLACK
from .options import Newton
from .windows import fold_windows, window_size

if TYPE_CHECKING:
    from .._backend.base import Backend, Job


class NewtonIteration(Iteration):
    def __init__(
        self,
        backend: Backend,
        job: Job,
        operands: Sequence[Array],
        guess: Sequence[Array],
        outputs: Sequence[Array] | None,
    ) -> None:
        super().__init__(backend, job, operands, outputs)
        assert isinstance(job.method, Newton)
        self.max_iters, self.patience, self.finishes = (job.method.max_iters, job.method.patience, job.method.finish)
        self.tol, self.damping = float(job.method.tol), float(job.method.damping)
        self.origin = self.packed(operands[: len(self.program.state)])
        self.starts = self.first_guess(job.steps, guess)

    def slack(self, first: bool) -> float:
        return programs.slack(self.program, NEWTON_SLACK)

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        assembling = programs.assembling(self.program)
        return self.backend.map(assembling, self.job.batch, self.job.steps, [starts, *self.others])[0], ()

    def results(self, starts: Array, whole: Array, memory: Any) -> list[Array]:
        xp, program = self.xp, self.program
        final, ends = self.part_of(whole, 1) + self.part_of(whole, 2), starts
        if not self.finishes:
            last = starts[..., 0 if program.reverse else -1, :]
            final = xp.where(xp.isfinite(final), final, last)
            ends = lagged(xp, starts, final, 1 if program.reverse else -1)
        emitting, operands = programs.emitting(program, not self.finishes), [starts, ends, *self.others]
        return [*self.unpacked(final), *self._emitted(emitting, operands)]

    def _emitted(self, emitting: Program, operands: Sequence[Array]) -> list[Array]:
        """The outputs, and then the totals. A term of a weight's gradient is as large as a Jacobian."""
        backend, job, stored = self.backend, self.job, len(self.program.pick(self.program.results, "output"))

        def fold(totals: list[Array] | None, emitted: list[Array]) -> tuple[list[Array], list[Array]]:
            sums = [self.xp.sum(terms, axis=-2) for terms in emitted[stored:]]
            return sums if totals is None else list(map(self.xp.add, totals, sums)), emitted[:stored]

        if not emitting.results:  # Only the final state is wanted.
            return []
        if self.outputs is None:
            totals, outputs = fold_windows(backend, job, emitting, operands, fold, None)
        else:
            totals, outputs = fold(None, backend.map(emitting, job.batch, job.steps, operands, self.outputs))
        return [*outputs, *totals]


class WindowedNewton(NewtonIteration):
    """The same iterates, from links that are made and judged a window at a time."""

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        return starts, ()

    def judge(self, origin: Array, links: Array, numbers: Sequence[float]) -> list[Array]:
        """`links` are only their starts. Errors and noise pass on in the link of all before a window."""

        def fold(before: Array, assembled: list[Array]) -> tuple[Array, list[Array]]:
            whole, *verdicts = NewtonIteration.judge(self, before, assembled[0], numbers)
            return whole, verdicts

        assembling = programs.assembling(self.program)
        whole, verdicts = fold_windows(self.backend, self.job, assembling, [links, *self.others], fold, origin)
        return [whole, *verdicts]


def newton_iteration(
    backend: Backend, job: Job, operands: Sequence[Array], guess: Sequence[Array], outputs: Sequence[Array] | None
) -> NewtonIteration:
    fits = window_size(job, programs.assembling(job.program)) == job.steps
    return (NewtonIteration if fits else WindowedNewton)(backend, job, operands, guess, outputs)
