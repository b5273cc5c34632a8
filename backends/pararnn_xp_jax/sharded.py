"""One sequence across the devices of a mesh, inside `jax.shard_map`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pararnn_xp as px
from pararnn_xp.distributed import Stretch
from pararnn_xp.plugin import Method

from ._primitive import Binding
from ._semantics import permissive
from ._shard import Shard

__all__ = ["solve"]


@permissive()
def solve(
    step: Callable[..., Any],
    h0: Any,
    xs: Any,
    params: Any = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    method: str | Method = "auto",
    reverse: bool = False,
    lengths: jax.Array | None = None,
    resets: jax.Array | None = None,
    guess: Any = None,
    steps: int | None = None,
) -> px.Solution:
    """`pararnn_xp.solve` on the sequence whose time is sharded along the mesh's axis `axis_name`.

    `xs`, `resets`, `guess`, `steps` and the returned `states` are this device's stretch. `h0`, `params`, `lengths`,
    `final` and the diagnostics belong to the whole sequence, and are replicated along the axis.
    """
    axis = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not axis or not set(axis) <= set(manual):
        where = f"The enclosing one has {manual}" if manual else "This call is outside one"
        raise px.InputError(f"axis_name must name an axis of a jax.shard_map, not {axis_name!r}. {where}.")
    stretch, shard = Stretch(step, (h0, xs, params, lengths, resets, guess), method, "jax", reverse, steps), Shard(axis)
    job, parts = stretch.job, len(stretch.job.program.state)
    shard.resolve(job)  # So that a method that cannot work raises here, not when it is compiled.
    operands = stretch.job_operands(shard.index * job.steps, shard.size * job.steps)
    results = Binding.along(axis if job.steps else ()).run(job, operands, stretch.guess)
    if job.steps:  # The last device has the final state, and the others zeros.
        results[:parts] = [lax.psum(part, axis).astype(part.dtype) for part in results[:parts]]
    else:
        results[:parts] = map(jnp.broadcast_to, operands[:parts], [part.shape for part in results[:parts]])
        results[-1] = shard.loop_status()
    return stretch.solution(results)
