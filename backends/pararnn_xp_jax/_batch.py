"""A batch that is sharded under `jit`. Each device solves its own sequences, where XLA would gather them all."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from pararnn_xp.plugin import Array, Job, Shape

SolveJob = Callable[[Job, Sequence[Array]], list[Array]]


def _batch_axes(job: Job, arrays: Sequence[Any]) -> list[list[int | None]]:
    """For each axis of each operand or guess, the axis of the batch that runs along it, if one does."""
    roles = [port.role for port in job.program.operands] + ["input"] * len(arrays)
    found: list[list[int | None]] = []
    for array, role in zip(arrays, roles, strict=False):
        lead = array.shape[: -2 if role == "input" else -1]
        axes = [None if size == 1 else axis for axis, size in enumerate(lead, len(job.batch) - len(lead))]
        found.append(axes + [None] * (array.ndim - len(lead)))
    return found


def _specs(axes: Sequence[Sequence[int | None]], names: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(jax.P(*[None if axis is None else names[axis] for axis in each]) for each in axes)


def _each_device(solve: SolveJob, job: Job, batch: Shape) -> Callable[..., list[Array]]:
    """Solves a part of the batch. Its status is repeated for each sequence, so that it is sharded like the rest."""

    def part(*arrays: Array) -> list[Array]:
        *results, status = solve(job._replace(batch=batch), arrays)
        return [*results, jnp.broadcast_to(status, (*batch, 4))]

    return part


def _merged(results: Sequence[Array]) -> list[Array]:
    """With one status: the most iterations, the largest residual, whether all converged and whether any fell back."""
    signs = jnp.array([1, 1, -1, 1], jnp.float32)
    return [*results[:-1], signs * jnp.max(signs * results[-1], axis=tuple(range(results[-1].ndim - 1)))]


# ---- Explicit axes, which are in the arrays' types


def is_explicit(array: Array) -> bool:
    """Whether the array's type says that it is sharded."""
    kind = jax.typeof(array) if isinstance(array, jax.Array) else None
    return kind is not None and not kind.sharding.mesh.empty and any(kind.sharding.spec)


def whole_sequences(inputs: Array) -> Array:
    """`inputs` (..., T, F), with each sequence on one device."""
    sharding = jax.typeof(inputs).sharding
    return jax.reshard(inputs, sharding.update(spec=jax.P(*sharding.spec[: inputs.ndim - 2])))


def across_explicit_axes(solve: SolveJob, job: Job, arrays: Sequence[Array]) -> list[Array]:
    """Each axis of the batch is sharded as in the first array that shards it. Nothing else is."""
    names: list[Any] = [None] * len(job.batch)
    given = _batch_axes(job, arrays)
    for array, axes in zip(arrays, given, strict=True):
        for name, axis in zip(jax.typeof(array).sharding.spec, axes, strict=False):
            if axis is not None and not names[axis] and not {*jax.tree.leaves(name)} & {*jax.tree.leaves(names)}:
                names[axis] = name
    mesh, specs = jax.typeof(next(filter(is_explicit, arrays))).sharding.mesh, _specs(given, names)
    batch = jax.NamedSharding(mesh, jax.P(*names)).shard_shape(job.batch)

    @jax.jit
    def sharded(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            on_one, manual = _each_device(solve, job, batch), set(mesh.explicit_axes)
            part = jax.shard_map(on_one, in_specs=specs, out_specs=jax.P(*names), axis_names=manual)
            return _merged(part(*map(jax.reshard, arrays, specs)))

    return sharded(*arrays)


# ---- Automatic axes, which the compiler settles


def _mesh_axes(mesh: Any, sharding: Any, batch: Shape) -> list[Any]:
    """For each axis of the batch, the mesh's axes that the compiler's `sharding` splits it along, evenly.

    The compiler may choose a split that the mesh has no name for, so this looks at where the parts begin.
    """
    places = sharding.devices_indices_map((mesh.size,) * (len(batch) + 1))
    found: list[Any] = []
    for axis, size in enumerate(batch):
        starts = np.reshape([places[device][axis].start or 0 for device in mesh.devices.flat], mesh.devices.shape)
        strides = {name: np.diff(starts, axis=at).min(initial=mesh.size) for at, name in enumerate(mesh.axis_names)}
        names = sorted((name for name in strides if 0 < strides[name] < mesh.size), key=lambda name: -strides[name])
        found.append(tuple(names) if names and size % prod(mesh.shape[name] for name in names) == 0 else None)
    return found


def split_by_compiler(solve: SolveJob, job: Job, arrays: Sequence[Array]) -> list[Array]:
    rank, given = len(job.batch), _batch_axes(job, arrays)
    lead = [None if size == 1 else axis for axis, size in enumerate(job.batch)]
    made = [[*lead, *[None] * (len(shape) - rank)] for shape, _ in job.result_types()[:-1]] + [[*lead, None]]

    def partition(mesh: Any, _: Any, results: Any) -> tuple[Any, ...]:
        names = _mesh_axes(mesh, results[-1].sharding, job.batch)
        part = _each_device(solve, job, jax.NamedSharding(mesh, jax.P(*names)).shard_shape(job.batch))
        outputs, inputs = ([jax.NamedSharding(mesh, spec) for spec in _specs(axes, names)] for axes in (made, given))
        return mesh, part, outputs, tuple(inputs)

    factors = [
        ArrayMapping(*[f"own{at}_{place}" if axis is None else f"batch{axis}" for place, axis in enumerate(axes)])
        for at, axes in enumerate(given + made)
    ]
    split = custom_partitioning(_each_device(solve, job, job.batch))
    rule = SdyShardingRule(tuple(factors[: len(given)]), tuple(factors[len(given) :]))
    split.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return _merged(split(*arrays))
