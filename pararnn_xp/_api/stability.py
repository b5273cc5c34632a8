"""How a small change in the state grows or fades along the trajectory."""

from bisect import bisect_left
from math import inf, log

import numpy as np

from .._graph.derivative_rules import or_zero
from .._graph.derivatives import push_forward
from .._graph.dtypes import ROUNDING
from .._program.layout import split
from .._program.program import Draft, Port, Program, derived

FORGOTTEN = 1e-3  # A change is forgotten once it stays under this share of its first size.


@derived
def with_growth(program: Program) -> Program:
    """The power method along the loop: a direction, the cell's operands and a fresh direction -> each step's growth.

    Growth is a logarithm. A change that shrinks to less than a rounding in one step counts as one rounding.
    """
    draft, dtype, parts = Draft(program.channels, program.reverse), program.state[0].dtype, len(program.state)
    xp, rounding = draft.tape.xp, ROUNDING[dtype]
    direction = draft.take(Port("state", program.slots, dtype))
    operands = draft.take_all(program.operands, 1)
    fresh = draft.take(Port("param", program.slots, dtype))
    seeds = [*split(program, direction), *[None] * (len(operands) - parts)]
    values, tangents = push_forward(program.graph, operands, seeds)
    moved = xp.concat([or_zero(tangents[part], values[part]) for part in range(parts)])
    before, after = (xp.sqrt(xp.sum(each * each)) for each in (direction, moved))
    # A trace of the fresh direction keeps alive the slots that fade for a while, and may grow later.
    draft.give("state", xp.where((after > 0) & xp.isfinite(after), moved / after + rounding * fresh, fresh))
    for value, port in zip(values, program.state, strict=False):
        draft.give("state", value, port.layout)
    defined = xp.isfinite(after) & ~xp.any(xp.isnan(xp.concat(values[:parts])))
    draft.give("output", xp.where(defined, xp.log(xp.maximum(after / before, rounding)), float("nan")))
    return draft.finish()


class Growth:
    """Each step's growth, (lanes, T) in the order that the steps are run, with NaN for a step that does not count."""

    def __init__(self, growth: np.ndarray, restarts: np.ndarray) -> None:
        self.growth, self.restarts, self.counted = growth, restarts, ~np.isnan(growth)
        self.total = np.cumsum(np.pad(np.where(self.counted, growth, 0), [(0, 0), (1, 0)]), axis=1, dtype=float)
        self.reached = np.where(self.counted, self.total[:, 1:], -inf)
        self.longest = int(self.counted.sum(axis=1).max(initial=0))

    def exponent(self) -> float:
        """The largest mean growth of any lane. A step that starts from `h0` says nothing of the cell's own."""
        own = self.counted & ~self.restarts
        sums, steps = self.growth.sum(axis=1, where=own, dtype=float), own.sum(axis=1)
        return float((sums[steps > 0] / steps[steps > 0]).max()) if steps.any() else float("nan")

    def left_after(self, steps: int) -> float:
        """The logarithm of the most that is left of a change, made at any time, this many steps later."""
        return self._most(self.reached, steps)

    def _most(self, reached: np.ndarray, steps: int) -> float:
        starts = self.counted.shape[1] - steps + 1
        left = reached[:, steps - 1 :] - self.total[:, :starts]
        return float(left.max(initial=-inf, where=self.counted[:, :starts]))

    def memory(self) -> float:
        """The steps after which every change is forgotten, or infinity if the sequences are too short to show it."""
        spans = range(1, self.longest + 1)
        highest = np.maximum.accumulate(self.reached[:, ::-1], axis=1)[:, ::-1]  # A change may fade and grow back.
        at = bisect_left(spans, True, key=lambda steps: self._most(highest, steps) <= log(FORGOTTEN))
        return float(spans[at]) if at < len(spans) else inf
