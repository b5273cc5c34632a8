"""Multiple shooting: every chunk of time is a link, found by running the cell over it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from .._arrays import Array
from .._program.program import Results
from .._program.spans import Chunks
from .acceptance import SHOOTING_SLACK, difference, slack_of
from .driver import Task
from .executor import Outputs
from .link_programs import LinkKind, merge_test, with_link
from .link_solver import Linked, LinkSolver
from .options import Shooting

FIRST_MARK, MARK_GROWTH = 64, 4  # A rerun looks for a merge after 64 steps, 256, 1,024 and so on.
# All of a dense cell's units must pass at one look, which they do about a third of the time at 128 units, and a tenth
# at 256. So each look is repeated at once, the more often the wider the cell.
DENSE_LOOKS, SLOTS_PER_LOOK, MAX_LOOKS, LOOK_SPACING = 3, 16, 16, 4
# In a trial, the gap between two runs must shrink to TRIAL_GAP, at a pace that reaches MERGED_GAP within TRIAL_SHARE
# of a chunk.
TRIAL_GAP, TRIAL_SHARE, MERGED_GAP = 0.3, 1 / 4, 1e-6


def _segments(size: int, looks: int) -> list[tuple[int, int]]:
    """A chunk's steps, cut wherever a rerun looks for a merge."""
    marks, mark = [0], FIRST_MARK
    while 2 * mark <= size:
        marks += range(mark, mark + looks * LOOK_SPACING, LOOK_SPACING)
        mark *= MARK_GROWTH
    return list(pairwise([*marks, size]))


class ShootingSolver(LinkSolver):
    keeps_standing = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        job, program, method = self.job, self.program, self.job.method
        assert isinstance(method, Shooting) and method.chunk
        self.max_iters, self.patience, self.has_trial = method.max_iters, method.patience, method.trial
        self.chunks = Chunks(job.batch, job.steps, min(method.chunk, job.steps), program.reverse)
        self.head = program.group(self.executor.sweep(program, self.chunks.head, task.operands, task.outputs))
        self.origin, ends = self.packed(self.head.carry), self.chunks.times(self.chunks.size - 1)
        self.starts = self.first_guess(self.chunks.number, [part[..., ends, :] for part in task.guess])
        looks = min(MAX_LOOKS, max(DENSE_LOOKS, program.slots // SLOTS_PER_LOOK)) if program.is_dense else 1
        self.segments = _segments(self.chunks.size, looks if self.executor.eager else 0)

    def run_segment(self, starts: Array, segment: tuple[int, int], outputs: Outputs) -> Results:
        """The cell's own results on one segment of every chunk."""
        operands = [*self.unpacked(starts), *self.others]
        return self.program.group(self.executor.sweep(self.program, self.chunks.span(*segment), operands, outputs))

    def forgets(self) -> bool:
        """The trial: whether every unit draws together early in the chunks, in runs from two different states."""

        def after(state: Array, segment: tuple[int, int]) -> Array:
            return self.packed(self.run_segment(state, segment, self.head.outputs).carry, self.chunks.number)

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
        return 0.0 if first else slack_of(self.program, SHOOTING_SLACK)  # No error is allowed in a guess.

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        """Remembers the outputs, and for each segment the links up to its end and its totals."""
        program, merging = with_link(self.program), merge_test(LinkKind.of(self.program))
        blank: list[Any] = [None] * len(self.segments)
        outputs, marks, totals = memory or (self.head.outputs, blank, blank)
        marks, totals, link = list(marks), list(totals), self.blank_links(starts)
        for at, segment in enumerate(self.segments):
            results = self.executor.sweep(program, self.chunks.span(*segment), [link, *self.others], outputs)
            (link,), outputs, totals[at] = program.group(results)
            stored, marks[at] = marks[at], link
            if memory and at + 1 < len(self.segments):
                compared = [link, stored, marks[-1], self.slack(False)]
                spliced, apart = self.executor.map(merging, self.job.batch, self.chunks.number, compared)
                if not self.xp.any(apart):
                    marks[-1] = spliced
                    break
        return marks[-1], (outputs, marks, totals)

    def results(self, last: Linked) -> list[Array]:
        outputs, _, segments = last.memory
        return [*self.unpacked(self.part_of(last.whole, "end")), *outputs, *self.summed(segments)]

    def summed(self, segments: Sequence[Sequence[Array]]) -> list[Array]:
        """The totals over the head, and over every segment of every chunk."""
        totals = self.head.totals
        for segment in segments:
            totals = [total + self.xp.sum(part, axis=-2) for total, part in zip(totals, segment, strict=True)]
        return totals
