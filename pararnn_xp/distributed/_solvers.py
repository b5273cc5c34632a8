"""The iterative methods, when time is shared out. To the other ranks, a rank's whole stretch is one link."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from .._arrays import Array
from .._program.program import Program
from .._program.spans import Span
from .._solvers.acceptance import compose
from .._solvers.driver import Task
from .._solvers.link_programs import LinkDraft, LinkKind, step_link, with_link
from .._solvers.link_solver import Linked, LinkSolver
from .._solvers.newton import NewtonSolver
from .._solvers.options import Newton, Shooting
from .._solvers.shooting import ShootingSolver


@cache
def link_scan(kind: LinkKind) -> Program:
    """the link so far, a link -> the two joined, and the first again"""
    draft = LinkDraft(kind)
    before, link = draft.link("state"), draft.link("input")
    draft.give("state", compose(before, link).pack())
    draft.give("output", before.pack())
    return draft.finish()


class _Across(LinkSolver):
    """Every rank gets the same verdict, so all take the same path through the driver."""

    executor: Any  # A `Rank`.
    exact = 1  # How many of the first rank's links start from the true state at once.

    def __init__(self, task: Task) -> None:
        """The task's state is the one before the first rank's stretch."""
        rank: Any = task.executor
        (first, others), xp = task.job.program.split_carry(task.operands), rank.xp
        guessed = [rank.halo(part, h0, task.job.program.reverse) for part, h0 in zip(task.guess, first, strict=False)]
        entering = [xp.where(xp.isfinite(part), part, h0) for part, h0 in zip(guessed, first, strict=False)] or first
        self.begin(task._replace(operands=[*entering, *others]))
        self.origin, self.task = self.packed(first), task

    def begin(self, task: Task) -> None:
        """Sets up the method as if the stretch were all of time, and began at the task's state."""
        super().__init__(task)

    def earliest(self, links: Array, count: int = 1) -> Array:
        return links[..., -count:, :] if self.program.reverse else links[..., :count, :]

    def judge(self, origin: Array, links: Array, numbers: Sequence[float]) -> list[Array]:
        rank, xp, batch, kind = self.executor, self.xp, self.job.batch, LinkKind.of(self.program)
        blank = self.blank_links(self.part_of(self.earliest(links), "start"))
        own = rank.scan(link_scan(kind), batch, links.shape[-2], [blank[..., 0, :], links])[0]
        stretches = xp.moveaxis(rank.gather(own), 0, -2)
        before = rank.sweep(link_scan(kind), Span.whole(batch, rank.size), [origin, stretches])[1]
        judged = self.judge_links(before[..., rank.index, :], links, numbers)
        whole, starts, rejected, distances, residuals, chaotic = judged
        summary = [xp.any(rejected), xp.sum(distances), xp.max(residuals)]
        summary += [xp.any(self.earliest(chaotic, self.exact)), xp.any(chaotic)]
        table = rank.gather(xp.stack([xp.astype(value, xp.float32) for value in summary]))
        # The driver asks about the first link and about all, so these two stand for the links' flags.
        flags = [table[rank.first(self.program.reverse), 3], xp.max(table[:, 4])]
        chaotic = xp.stack(flags[::-1] if self.program.reverse else flags)[:, None] > 0
        return [whole, starts, table[:, 0] > 0, table[:, 1], table[:, 2], chaotic]

    def loop(self) -> list[Array]:
        return self.executor.relay(self.job, self.task.operands)


class _NewtonAcross(_Across, NewtonSolver):
    """All its links are held at once, since they are joined before they are judged."""

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        return self.executor.map(step_link(self.program), self.job.batch, self.job.steps, [starts, *self.others])[0], ()


class _ShootingAcross(_Across, ShootingSolver):
    """The steps that fill no chunk are one more link, since only the first rank knows where they start."""

    def begin(self, task: Task) -> None:
        super().begin(task)
        spare = self.chunks.head
        self.spare = spare._replace(chunks=1, stride=spare.steps)
        if spare.steps:
            entering = self.packed(self.program.split_carry(task.operands)[0])
            self.starts, self.exact = self.joined(self.xp.expand_dims(entering, axis=-2), self.starts), 2
            # The head has run from a guess, so its totals must not count.
            nothing = self.executor.sweep(self.program, spare._replace(steps=0), task.operands, self.head.outputs)
            self.head = self.program.group(nothing)

    def joined(self, earlier: Array, later: Array) -> Array:
        return self.xp.concat([later, earlier] if self.program.reverse else [earlier, later], axis=-2)

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        """Remembers what shooting does, and the totals of the spare steps."""
        if not self.spare.steps:
            links, kept = super().links(starts, memory and memory[0])
            return links, (kept, [])
        later = starts[..., :-1, :] if self.program.reverse else starts[..., 1:, :]
        links, (outputs, *kept) = super().links(later, memory and memory[0])
        program, operands = with_link(self.program), [self.blank_links(self.earliest(starts)), *self.others]
        (link,), outputs, totals = program.group(self.executor.sweep(program, self.spare, operands, outputs))
        return self.joined(link, links), ((outputs, *kept), totals)

    def results(self, last: Linked) -> list[Array]:
        kept, totals = last.memory
        results = super().results(last._replace(memory=kept))
        for at, total in enumerate(totals, len(results) - len(totals)):
            results[at] = results[at] + total[..., 0, :]
        return results


SOLVERS: dict[type, Any] = {Newton: _NewtonAcross, Shooting: _ShootingAcross}
