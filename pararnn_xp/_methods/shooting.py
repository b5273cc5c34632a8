"""Multiple shooting: every chunk of time is a link, found by running the cell over it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from .._arrays import Array
from .._plan.program import SMALL_SLOTS
from . import programs
from .iterate import Iteration, iterate
from .links import SHOOTING_SLACK, difference
from .options import Shooting
from .relaxation import Relaxation
from .spans import Chunks
from .status import counting

if TYPE_CHECKING:
    from .._backend.base import Backend, Job

FIRST_MARK, MARK_GROWTH = 64, 4  # A rerun looks for a merge after 64 steps, 256, 1,024 and so on.
# All of a dense cell's units must pass at one look, which they do about a third of the time at 128 units, and a tenth
# at 256. So each look is repeated at once, the more often the wider the cell.
DENSE_LOOKS, SLOTS_PER_LOOK, MAX_LOOKS, LOOK_SPACING = 3, 16, 16, 4
# A trial's two runs must have come this close, at a pace that would merge them within this share of a chunk.
TRIAL_GAP, TRIAL_SHARE, MERGED_GAP = 0.3, 1 / 4, 1e-6


def _segments(size: int, looks: int) -> list[tuple[int, int]]:
    """A chunk's steps, cut wherever a rerun looks for a merge."""
    marks, mark = [0], FIRST_MARK
    while 2 * mark <= size:
        marks += range(mark, mark + looks * LOOK_SPACING, LOOK_SPACING)
        mark *= MARK_GROWTH
    return list(pairwise([*marks, size]))


class ShootingIteration(Iteration):
    keeps_standing = True

    def __init__(
        self,
        backend: Backend,
        job: Job,
        operands: Sequence[Array],
        guess: Sequence[Array],
        outputs: Sequence[Array] | None,
    ) -> None:
        super().__init__(backend, job, operands, outputs)
        assert isinstance(job.method, Shooting) and job.method.chunk
        self.max_iters, self.patience = job.method.max_iters, job.method.patience
        self.chunks = Chunks(job.batch, job.steps, min(job.method.chunk, job.steps), self.program.reverse)
        self.head = backend.sweep(self.program, self.chunks.head, operands, outputs)
        self.outputs, self.has_trial = self.program.pick(self.head, "output"), job.method.trial and backend.eager
        self.origin = self.packed(self.program.pick(self.head, "state"))
        ends = self.chunks.times(self.chunks.size - 1)
        self.starts = self.first_guess(self.chunks.number, [part[..., ends, :] for part in guess])
        slots = self.program.slots
        looks = 1 if slots <= SMALL_SLOTS else min(MAX_LOOKS, max(DENSE_LOOKS, slots // SLOTS_PER_LOOK))
        self.segments = _segments(self.chunks.size, looks if backend.eager else 0)

    def run_segment(self, starts: Array, segment: tuple[int, int], outputs: Any) -> list[Array]:
        """The cell's own results on one segment of every chunk."""
        operands = [*self.unpacked(starts), *self.others]
        return self.backend.sweep(self.program, self.chunks.span(*segment), operands, outputs)

    def forgets(self) -> bool:
        """The trial: whether every unit draws together early in the chunks, in runs from two different states."""

        def after(state: Array, segment: tuple[int, int]) -> Array:
            ends = self.program.pick(self.run_segment(state, segment, self.outputs), "state")
            return self.packed(ends, self.chunks.number)

        def gaps(one: Array, other: Array) -> Array:
            return xp.sum(abs(difference(xp, one, other)), axis=-2)

        xp, share, (first, *later) = self.xp, TRIAL_SHARE * self.chunks.size, _segments(self.chunks.size, 1)
        one = after(self.starts, first)
        other, initial = after(one, first), gaps(self.starts, one)
        for steps, stop in later:
            rounding = MERGED_GAP * xp.sum(abs(one), axis=-2)
            if xp.all(gaps(one, other) <= min(TRIAL_GAP, MERGED_GAP ** (steps / share)) * initial + rounding):
                return True
            if stop > share:
                return False
            one, other = after(one, (steps, stop)), after(other, (steps, stop))
        return True

    def slack(self, first: bool) -> float:
        return 0.0 if first else programs.slack(self.program, SHOOTING_SLACK)  # A guess must be exact to stand.

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        """Remembers the outputs, and for each segment the links up to its end and its totals."""
        backend, kind, tracking = self.backend, programs.kind(self.program), programs.tracking(self.program)
        boundaries = (self.job.batch, self.chunks.number)
        blank: list[Any] = [None] * len(self.segments)
        outputs, marks, totals = memory or (self.outputs, blank, blank)
        marks, totals = list(marks), list(totals)
        (link,) = backend.map(programs.beginning(kind), *boundaries, [starts])
        for at, segment in enumerate(self.segments):
            results = backend.sweep(tracking, self.chunks.span(*segment), [link, *self.others], outputs)
            link, outputs, totals[at] = (results[0], tracking.pick(results, "output"), tracking.pick(results, "total"))
            stored, marks[at] = marks[at], link
            if memory and at + 1 < len(self.segments):
                compared = [link, stored, marks[-1], self.slack(False)]
                spliced, apart = backend.map(programs.merging(kind), *boundaries, compared)
                if not self.xp.any(apart):
                    marks[-1] = spliced
                    break
        return marks[-1], (outputs, marks, totals)

    def results(self, starts: Array, whole: Array, memory: Any) -> list[Array]:
        outputs, _, segments = memory
        return [*self.unpacked(self.part_of(whole, 1)), *outputs, *self.summed(segments)]

    def summed(self, segments: Sequence[Sequence[Array]]) -> list[Array]:
        """The totals over the head, and over every segment of every chunk."""
        totals = self.program.pick(self.head, "total")
        for segment in segments:
            totals = [total + self.xp.sum(part, axis=-2) for total, part in zip(totals, segment, strict=True)]
        return totals


def shoot(
    backend: Backend, job: Job, operands: Sequence[Array], guess: Sequence[Array], outputs: Sequence[Array] | None
) -> list[Array]:
    """A dense cell starts without a Jacobian, and adds it only if that stalls and the Jacobian pays."""
    shooting = ShootingIteration(backend, job, operands, guess, outputs)
    if shooting.has_trial and not shooting.forgets():
        return shooting.fall_back(0)
    if job.program.slots <= SMALL_SLOTS:
        return iterate(shooting)
    relaxation = Relaxation(shooting)
    last = relaxation.run()

    def persevere() -> list[Array]:
        if not backend.jacobian_pays(job):
            return shooting.fall_back(last.iterations)
        shooting.starts = backend.xp.where(backend.xp.isfinite(last.starts), last.starts, shooting.starts)
        return counting(backend.xp, last.iterations, iterate(shooting))

    return backend.cond(relaxation.converged(last), lambda: relaxation.results(last), persevere)
