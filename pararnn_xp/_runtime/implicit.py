"""Iterating on a step that cannot be traced, in a way that its framework can differentiate."""

from collections.abc import Sequence
from typing import Any

from .._arrays import Array
from .._program.derivatives import with_states
from .._program.jacobian_assembly import next_state, step_jacobian
from .._program.layout import lagged, pack, unpack
from .._solvers.job import Job
from .._solvers.link_programs import step_outputs
from .backend import Backend


class Implicit:
    """The trajectory `s`, (..., T, D), as the root of `s = step(s)`.

    A backend finds it with `solve`, out of its framework's sight, and gives it the derivative that the
    equation implies: a linear recurrence in `jacobians(s)`, driven by the derivative of `step(s)` in all else.
    """

    def __init__(self, backend: Backend, job: Job, operands: Sequence[Any], guess: Sequence[Array]) -> None:
        """`job` is resolved."""
        self.backend, self.job, self.operands, self.guess = backend, job, operands, guess
        self.xp, self.program = backend.xp, job.program

    def solve(self) -> tuple[Array, Array]:
        """The trajectory and the status."""
        program = with_states(self.program)
        results = self.backend.run_solvers(self.job._replace(program=program), self.operands, self.guess)
        return pack(self.xp, program, program.group(results).outputs), results[-1]

    def _map(self, program: Any, states: Array, *after: Array) -> list[Array]:
        carry, others = self.program.split_carry(self.operands)
        first = [self.xp.broadcast_to(part, (*self.job.batch, part.shape[-1])) for part in carry]
        before = lagged(self.xp, states, pack(self.xp, self.program, first), self.program.direction)
        return self.backend.map(program, self.job.batch, self.job.steps, [before, *after, *others])

    def step(self, states: Array) -> Array:
        return self._map(next_state(self.program), states)[0]

    def jacobians(self, states: Array) -> Array:
        """(..., T, D, D)"""
        return self.xp.reshape(self._map(step_jacobian(self.program), states)[0], (*states.shape, states.shape[-1]))

    def check_memory(self) -> None:
        """Call this before `jacobians`, once a derivative is really wanted."""
        self.job.check_jacobians(self.job.steps, "This derivative", 'Use method="sequential".')

    def results(self, states: Array, status: Array) -> list[Array]:
        """What `run` returns."""
        final = unpack(self.xp, self.program, states[..., 0 if self.program.reverse else -1, :])
        return [*final, *self._map(step_outputs(self.program, True), states, states), status]
