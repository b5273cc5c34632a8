"""`linearize`: the Jacobians and the residuals along a trajectory, for the caller's own Newton steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array, device_of, namespace
from .._capture import trees
from .._capture.arguments import LABELS, STATE, Arguments
from .._errors import InputError, LimitError
from .._program.jacobian_assembly import jacobian_and_residual
from .._program.layout import pack, unpack
from .._program.program import Program
from .._runtime.registry import working_with
from .._solvers.job import Job
from .._solvers.options import Newton, Sequential
from .linear import BlockDiagonal, Dense
from .problem import Problem

MAX_DENSE_ELEMENTS = 2**28


class Linearization:
    """The residuals `r_t = s_t - f(s_{t-1}, x_t)` of a trajectory, and the Jacobians `A_t = ∂f/∂s` along it.

    A Newton step is `states + unpack(parallel_scan(jacobians, -residuals))`. Both attributes are in packed
    order, in which the numbers of one channel are neighbours. For a diagonal or dense cell, that is the
    order of the state's parts, concatenated.
    """

    def __init__(self, blocks: Array, residuals: Array, program: Program, structure: trees.Structure) -> None:
        self._blocks, self._program, self._structure = blocks, program, structure
        self.residuals: Array = residuals
        coupled = Dense(blocks[..., 0, :, :]) if program.channels == 1 else BlockDiagonal(blocks)
        self.jacobians: Array | BlockDiagonal | Dense = blocks[..., 0, 0] if program.slots == 1 else coupled

    def pack(self, states: Any) -> Array:
        """States, nested as `h0` is, as one array in packed order."""
        parts = trees.match(self._structure, states)
        if parts is None:
            raise InputError("states must be nested as h0 is.")
        with working_with(parts[0]):
            return pack(namespace(*parts), self._program, parts, "interleaved")

    def unpack(self, packed: Array) -> Any:
        """The inverse of `pack`."""
        with working_with(packed):
            return trees.unflatten(self._structure, unpack(namespace(packed), self._program, packed, "interleaved"))

    def to_dense(self) -> Array:
        """The Jacobian of all residuals in all states, (..., TD, TD): identities, with `-A_t` under them."""
        blocks, xp = self._blocks, namespace(self._blocks)
        *batch, steps, channels, slots, _ = blocks.shape
        size = steps * channels * slots
        if np.prod([*batch, size, size], dtype=float) > MAX_DENSE_ELEMENTS:
            raise LimitError(
                f"A dense Jacobian of shape {(*batch, size, size)} has over {MAX_DENSE_ELEMENTS:,} elements."
            )

        def eye(count: int, k: int = 0) -> Array:
            return xp.eye(count, k=k, dtype=blocks.dtype, device=device_of(blocks))

        with working_with(blocks):
            # The axes are time, channel and slot, for the row and then for the column.
            earlier, same = eye(steps, -1) != 0, eye(channels) != 0
            under = earlier[:, None, None, :, None, None] & same[None, :, None, None, :, None]
            spread = blocks[..., None, None, :]
            return eye(size) - xp.reshape(xp.where(under, spread, xp.zeros_like(spread)), (*batch, size, size))


def linearize(
    step: Callable[..., Any], h0: Any, xs: Any, params: Any, states: Any, *, backend: str | None = None
) -> Linearization:
    """Linearises the recurrence around `states` (..., T, D), which need not solve it."""
    if states is None:
        raise InputError("states must be the trajectory to linearise around, not None.")
    home = Arguments((h0, xs, *[None] * 4), backend, LABELS).backend
    if home.compiling():  # The result's structure comes from a plan, and nothing is planned under a compiler.
        return home.uncompiled(linearize)(step, h0, xs, params, states, backend=backend)
    counts = [leaf.shape[-2] for leaf in trees.flatten(states)[0] if getattr(leaf, "ndim", 0) > 1]
    steps = None if xs is not None else next(iter(counts), 0)
    problem = Problem(step, (h0, xs, params, None, None, states), backend, False, steps, (*LABELS[:-1], "states"))
    plan = problem.plan("linearize")
    solver, program, batch, steps = problem.backend, plan.program, problem.batch, problem.steps
    job = Job(program, Newton(), batch, steps)
    if obstacle := solver.obstacle(job):
        raise obstacle
    job.check_jacobians(steps, "linearize", "Linearise a shorter stretch at a time.")
    with problem.working():
        operands = [*solver.operands(plan, problem.leaves), *problem.trajectory() * 2]
        blocks, residuals, _ = solver.run(Job(jacobian_and_residual(program), Sequential(), batch, steps), operands)
    blocks = solver.xp.reshape(blocks, (*batch, steps, program.channels, program.slots, program.slots))
    restore = problem.arguments.restore
    return Linearization(restore(blocks), restore(residuals), program, problem.arguments.structures[STATE])
