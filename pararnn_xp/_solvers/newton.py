"""Newton's method: every step is a link."""

from collections.abc import Sequence
from math import inf
from typing import Any

from .._arrays import Array
from .._program.layout import lagged
from .._program.program import Program
from .acceptance import NEWTON_SLACK, slack_of
from .driver import Task
from .link_programs import step_link, step_outputs
from .link_solver import Linked, LinkSolver
from .options import Newton
from .windows import fold_windows


class NewtonSolver(LinkSolver):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        method = self.job.method
        assert isinstance(method, Newton)
        self.max_iters, self.finishes = method.max_iters, method.finish
        self.patience = method.patience if method.finish else inf
        self.tol, self.damping = float(method.tol), float(method.damping)
        self.origin = self.packed(self.program.split_carry(task.operands)[0])
        self.starts = self.first_guess(self.job.steps, task.guess)

    def slack(self, first: bool) -> float:
        return slack_of(self.program, NEWTON_SLACK)

    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        """The starts stand for the links, which `judge` makes a window at a time."""
        return starts, ()

    def judge(self, origin: Array, links: Array, numbers: Sequence[float]) -> list[Array]:
        """Errors and noise pass from one window to the next in the link of all that came before."""

        def fold(before: Array, made: list[Array]) -> tuple[Array, list[Array]]:
            whole, *verdicts = self.judge_links(before, made[0], numbers)
            return whole, verdicts

        program, operands = step_link(self.program), [links, *self.others]
        whole, verdicts = fold_windows(self.executor, self.job, program, operands, fold, origin)
        return [whole, *verdicts]

    def results(self, last: Linked) -> list[Array]:
        xp, program, starts = self.xp, self.program, last.starts
        final, ends = self.part_of(last.whole, "end") + self.part_of(last.whole, "offset"), starts
        if not self.finishes:
            final = xp.where(xp.isfinite(final), final, starts[..., 0 if program.reverse else -1, :])
            ends = lagged(xp, starts, final, -program.direction)
        stored = self._stored(step_outputs(program, not self.finishes), [starts, ends, *self.others])
        return [*self.unpacked(final), *stored]

    def _stored(self, program: Program, operands: Sequence[Array]) -> list[Array]:
        """The outputs, and then the totals. A term of a weight's gradient is as large as a Jacobian."""
        job, given, count = self.job, self.task.outputs, len(self.program.outputs)

        def fold(totals: list[Array] | None, mapped: list[Array]) -> tuple[list[Array], list[Array]]:
            sums = [self.xp.sum(terms, axis=-2) for terms in mapped[count:]]
            return sums if totals is None else list(map(self.xp.add, totals, sums)), mapped[:count]

        if not program.results:  # Only the final state is wanted.
            return []
        if given is None:
            totals, outputs = fold_windows(self.executor, job, program, operands, fold, None)
        else:
            totals, outputs = fold(None, self.executor.map(program, job.batch, job.steps, operands, given))
        return [*outputs, *totals]
