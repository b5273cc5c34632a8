"""Shooting without a Jacobian, for dense cells: each chunk restarts from its neighbour's end until none moves.

Every chunk then starts exactly where the one before it ended, so the only jumps are where a rerun merges
with the run before it. `noise_probe.py` has the rule for that.
"""

from math import inf
from typing import Any, NamedTuple

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._program.jacobian_assembly import step
from .._program.layout import lagged
from .._program.program import Draft, Port, Program, derived
from . import noise_probe
from .acceptance import difference
from .driver import PROGRESS, Progress, Solver, drive
from .shooting import ShootingSolver


@derived
def with_twin(program: Program) -> Program:
    """The cell with four states: its own, and the three of `follow_twin`."""
    draft = Draft(program.channels, program.reverse)
    xp = draft.tape.xp
    own, twin, noise, met = (draft.take(Port("state", program.slots, program.state[0].dtype)) for _ in range(4))
    others = draft.take_others(program)
    (following, *rest), shadow = step(program, own, others), step(program, twin, others)[0]
    for value in (following, *noise_probe.follow_twin(xp, own, following, shadow, noise, met, ROUNDING[own.type])):
        draft.give("state", value)
    draft.give_all([*program.outputs, *program.totals], rest)
    return draft.finish()


class Pass(NamedTuple):
    """What is known after a pass. States are packed, (..., chunks, K)."""

    starts: Array
    marks: list[Array]  # The state after each segment. The last is the end that the next chunk starts from.
    final: Array  # The end of the latest run that got that far.
    outputs: list[Array]
    totals: list[list[Array]]
    # A unit's small gaps could add up, unless it has been seen both to forget a large shift and to meet its twin.
    forgets: Array
    met: Array
    shifted: Array  # The distance between this pass's starts and those of the pass before.
    distance: Array  # Between the two runs, where this one stopped.
    residual: Array


def _distance(xp: Any, gap: Array, state: Array) -> Array:
    """Of each chunk."""
    sizes = (xp.max(abs(each), axis=-1, keepdims=True) for each in (gap, state))
    return xp.astype(noise_probe.distance_of(xp, *sizes), xp.float32)


class JacobianFreeSolver(Solver):
    """It has the chunks and the first guess of `shooting`."""

    def __init__(self, shooting: ShootingSolver) -> None:
        super().__init__(shooting.task)
        self.shooting, self.max_iters, self.patience = shooting, shooting.max_iters, shooting.patience
        self.rounding = ROUNDING[self.program.state[0].dtype]

    def solve(self) -> list[Array]:
        """If this stalls, shooting goes on with the Jacobian where that pays, and otherwise the loop runs."""
        xp, shooting, end = self.xp, self.shooting, drive(self)
        last, converged = end.iterate, ~self.unfinished(end)

        def accept() -> list[Array]:
            final = shooting.unpacked(last.final[..., 0 if self.program.reverse else -1, :])
            return [*final, *last.outputs, *shooting.summed(last.totals), self.status(end, last.residual, converged)]

        def persevere() -> list[Array]:
            if not self.executor.jacobian_pays(self.job):
                return self.fall_back(end)
            shooting.starts = xp.where(xp.isfinite(last.starts), last.starts, shooting.starts)
            return shooting.solve(end)

        return self.executor.cond(converged, accept, persevere)

    def next_starts(self, last: Pass) -> Array:
        return lagged(self.xp, last.marks[-1], self.shooting.origin, self.program.direction)

    def mismatch(self, iterate: Pass) -> Array:
        return abs(difference(self.xp, self.next_starts(iterate), iterate.starts))

    def unfinished(self, at: Progress) -> Array:
        return self.xp.any(self.mismatch(at.iterate) != 0)

    def to_beat(self, lowest: Array, iterate: Pass) -> Array:
        return PROGRESS * self.xp.minimum(lowest, iterate.shifted)

    def advance(self, last: Pass | None) -> Pass:
        return self.first() if last is None else self.rerun(last)

    def first(self) -> Pass:
        shooting, xp = self.shooting, self.xp
        state, outputs, marks, totals = shooting.starts, shooting.head.outputs, [], []
        for segment in shooting.segments:
            carry, outputs, sums = shooting.run_segment(state, segment, outputs)
            marks.append(state := shooting.packed(carry, shooting.chunks.number))
            totals.append(sums)
        zero, unseen = self.zero, (xp.zeros_like(state, dtype=xp.bool), xp.zeros_like(state))
        return Pass(shooting.starts, marks, state, outputs, totals, *unseen, zero + inf, zero + inf, zero)

    def rerun(self, last: Pass) -> Pass:
        shooting, xp, program = self.shooting, self.xp, with_twin(self.program)
        starts, marks, totals = self.next_starts(last), list(last.marks), list(last.totals)
        outputs, forgets, final, continuous = last.outputs, last.forgets, last.final, self.program.is_continuous

        def every(flags: Array) -> Array:
            return xp.all(flags, axis=-1, keepdims=True)

        shift = difference(xp, starts, last.starts)
        merged, distances = every(shift == 0), _distance(xp, shift, starts)
        twin = noise_probe.twin_of(xp, starts, xp.arange(starts.shape[-1], device=self.executor.device), self.rounding)
        state, shifted = [starts, twin, xp.zeros_like(starts), last.met], xp.sum(distances)
        for at, segment in enumerate(shooting.segments):
            results = self.executor.sweep(program, shooting.chunks.span(*segment), [*state, *shooting.others], outputs)
            state, outputs, totals[at] = program.group(results)
            own, _, noise, met = state
            gap = difference(xp, own, marks[at])
            forgets = forgets | noise_probe.has_forgotten(xp, gap, shift, starts, self.rounding)
            lost = noise_probe.is_lost(gap, shift, own, noise, forgets & (met != 0), self.rounding)
            distances = _distance(xp, gap, own)
            # A chunk that has merged stays so, unless chaos has since driven its two runs apart.
            merged = noise_probe.has_merged(every(gap == 0), merged | every(lost), distances, continuous)
            distance = xp.sum(xp.where(merged, xp.zeros_like(distances), distances))
            if at + 1 == len(marks):
                marks[at], final = xp.where(merged, marks[at], own), own
                break
            marks[at] = own
            if xp.all(merged):
                break
        residual = xp.astype(xp.max(xp.where(merged, abs(gap), xp.zeros_like(gap))), xp.float32)
        return Pass(starts, marks, final, outputs, totals, forgets, met, shifted, distance, residual)
