"""Shooting without a Jacobian, for dense cells: each chunk restarts from its neighbour's end until none moves.

Every chunk then starts exactly where the one before it ended, so the only jumps are where a rerun merges
with the run before it. `twins.py` has the rule for that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .._arrays import Array
from .._graph.dtypes import ROUNDING
from .._plan.jacobian import is_continuous, step
from .._plan.program import Draft, Port, Program, derived
from . import twins
from .iterate import lagged
from .links import PROGRESS, difference
from .status import status

if TYPE_CHECKING:
    from .shooting import ShootingIteration


@derived
def twinned(program: Program) -> Program:
    """The cell with four states: its own, and the three of `follow_twin`."""
    draft = Draft(program.channels, program.reverse)
    xp, parts = draft.tape.xp, len(program.state)
    own, twin, noise, met = (draft.take(Port("state", program.slots, program.state[0].dtype)) for _ in range(4))
    others = draft.take_all(program.operands[parts:], 4 - parts)
    (following, *rest), shadow = step(program, own, others), step(program, twin, others)[0]
    for value in (following, *twins.follow_twin(xp, own, following, shadow, noise, met, ROUNDING[own.type])):
        draft.give("state", value)
    for value, port in zip(rest, program.results[parts:], strict=True):
        draft.give(port.role, value, port.layout)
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
    iterations: Array
    strikes: Array
    lowest: Array
    residual: Array


def _distance(xp: Any, gap: Array, state: Array) -> Array:
    """Of each chunk."""
    sizes = (xp.max(abs(each), axis=-1, keepdims=True) for each in (gap, state))
    return xp.astype(twins.distance_of(xp, *sizes), xp.float32)


class Relaxation:
    def __init__(self, shooting: ShootingIteration) -> None:
        self.shooting, self.backend, self.xp, self.program = shooting, shooting.backend, shooting.xp, shooting.program
        self.rounding = ROUNDING[self.program.state[0].dtype]

    def next_starts(self, last: Pass) -> Array:
        return lagged(self.xp, last.marks[-1], self.shooting.origin, -1 if self.program.reverse else 1)

    def converged(self, last: Pass) -> Array:
        return self.xp.all(difference(self.xp, self.next_starts(last), last.starts) == 0)

    def first(self) -> Pass:
        shooting, xp, program = self.shooting, self.xp, self.program
        state, outputs, marks, totals = shooting.starts, list(shooting.outputs or ()), [], []
        for segment in shooting.segments:
            results = shooting.run_segment(state, segment, outputs)
            state = shooting.packed(program.pick(results, "state"), shooting.chunks.number)
            outputs = program.pick(results, "output")
            marks.append(state)
            totals.append(program.pick(results, "total"))
        zero = xp.zeros((), dtype=xp.float32, device=self.backend.device)
        unseen = xp.zeros_like(state, dtype=xp.bool), xp.zeros_like(state)
        return Pass(shooting.starts, marks, state, outputs, totals, *unseen, zero + 1, zero, zero + float("inf"), zero)

    def rerun(self, last: Pass) -> Pass:
        shooting, xp, program = self.shooting, self.xp, twinned(self.program)
        starts, marks, totals = self.next_starts(last), list(last.marks), list(last.totals)
        outputs, forgets, final, continuous = last.outputs, last.forgets, last.final, is_continuous(self.program)

        def every(flags: Array) -> Array:
            return xp.all(flags, axis=-1, keepdims=True)

        shift = difference(xp, starts, last.starts)
        merged, distances = every(shift == 0), _distance(xp, shift, starts)
        twin = twins.twin_of(xp, starts, xp.arange(starts.shape[-1], device=self.backend.device), self.rounding)
        state, initial = [starts, twin, xp.zeros_like(starts), last.met], xp.sum(distances)
        for at, segment in enumerate(shooting.segments):
            results = self.backend.sweep(program, shooting.chunks.span(*segment), [*state, *shooting.others], outputs)
            state, outputs, totals[at] = (program.pick(results, role) for role in ("state", "output", "total"))
            own, _, noise, met = state
            gap = difference(xp, own, marks[at])
            forgets = forgets | twins.has_forgotten(xp, gap, shift, starts, self.rounding)
            lost = twins.is_lost(gap, shift, own, noise, forgets & (met != 0), self.rounding)
            distances = _distance(xp, gap, own)
            # Two runs that have come within noise stay two runs of the one loop, unless chaos parts them.
            merged = twins.has_merged(every(gap == 0), merged | every(lost), distances, continuous)
            distance = xp.sum(xp.where(merged, xp.zeros_like(distances), distances))
            if at + 1 == len(marks):
                marks[at], final = xp.where(merged, marks[at], own), own
                break
            marks[at] = own
            if xp.all(merged):
                break
        strikes = last.strikes + xp.astype(distance > PROGRESS * xp.minimum(last.lowest, initial), xp.float32)
        residual = xp.astype(xp.max(xp.where(merged, abs(gap), xp.zeros_like(gap))), xp.float32)
        lowest = xp.minimum(distance, last.lowest)
        return Pass(starts, marks, final, outputs, totals, forgets, met, last.iterations + 1, strikes, lowest, residual)

    def run(self) -> Pass:
        shooting = self.shooting

        def unfinished(last: Pass) -> Array:
            return ~self.converged(last) & (last.iterations < shooting.max_iters) & (last.strikes < shooting.patience)

        return self.backend.while_loop(unfinished, self.rerun, self.first())

    def results(self, last: Pass) -> list[Array]:
        final = self.shooting.unpacked(last.final[..., 0 if self.program.reverse else -1, :])
        diagnostics = status(self.xp, last.iterations, last.residual, self.converged(last))
        return [*final, *last.outputs, *self.shooting.summed(last.totals), diagnostics]
