"""A job as a JAX primitive. Its tangent and its transpose are jobs too, so transforms nest to any depth."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from pararnn_xp.plugin import Array, Job, Method, Shape, jvp, vjp, vmap

from ._batch import across_explicit_axes, is_explicit, split_by_compiler, whole_sequences
from ._callback import kernel_call, later_calls, planner
from ._control_flow import LaxBackend
from ._private import has_several_devices, lower_with_devices
from ._semantics import permissive
from ._shard import ArrayBorrower, Axis, Shard, Varying, as_arrays, typed_like, varying, varying_axes

solve_p = Primitive("pararnn_xp_solve")
solve_p.multiple_results = True


class Binding(LaxBackend):
    """Runs a job by binding the primitive.

    With an `axis` of `shard_map`, the job is one stretch of a longer one. The state is then read from the first
    stretch and given to the last, with zeros on the others, so that a transpose is the same thing in reverse.
    """

    axis: Axis = ()

    @classmethod
    def along(cls, axis: Axis) -> "Binding":
        binding = cls()
        binding.axis = axis
        return binding

    def execute(self, trace: Any, method: Method, batch: Shape, steps: int, leaves: Any, guess: Any) -> list[Array]:
        leaves = list(leaves)
        # In `solve`, a hoisted product merges time with the batch, which its sharding must allow.
        for source in getattr(trace, "sources", ()):
            if source.timed and is_explicit(leaves[source.leaf]):
                leaves[source.leaf] = whole_sequences(leaves[source.leaf])
        return super().execute(trace, method, batch, steps, leaves, guess)

    def run(self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Any = None) -> list[Array]:
        return self.bind(job, [*as_arrays(job.program, operands), *map(jax.lax.stop_gradient, guess)])

    def can_merge_batch(self, array: Array) -> bool:
        return not is_explicit(array)

    def bind(self, job: Job, arrays: Sequence[Array]) -> list[Array]:
        """`arrays` are the operands, and then any guess."""
        if not self.axis and any(map(is_explicit, arrays)):
            return across_explicit_axes(self._bind_here, job, arrays)
        return self._bind_here(job, arrays)

    def _bind_here(self, job: Job, arrays: Sequence[Array]) -> list[Array]:
        arrays = varying(list(arrays), varying_axes(arrays) | set(self.axis))
        for at, port in enumerate(job.program.operands):
            if self.axis and port.lag:  # Out here, so that JAX differentiates the exchange.
                arrays[port.edge] = Shard(self.axis).halo(arrays[at], arrays[port.edge], port.lag < 0)
        return solve_p.bind(*arrays, job=job, axis=self.axis)

    def loop(self, body: Any, carry: Any, inputs: Sequence[Array], steps: int, reverse: bool) -> tuple[Any, Any]:
        """For a step that cannot be traced. On a mesh, its first state must be sharded as its later ones are."""
        if not jax.sharding.get_abstract_mesh().empty:
            later = jax.make_jaxpr(lambda: body(carry, [x[0] for x in inputs])[0])().out_avals
            carry = [typed_like(part, kind) for part, kind in zip(carry, later, strict=True)]
        return super().loop(body, carry, inputs, steps, reverse)

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        axes = varying_axes(condition)
        return super().cond(condition, lambda: varying(then(), axes), lambda: varying(otherwise(), axes))


def _compute(job: Job, arrays: Sequence[Array], platform: str | None, call_for: Any = None) -> list[Array]:
    call = platform and (call_for(job) if call_for else kernel_call(job, platform))
    operands = len(job.program.operands)
    # While XLA is splitting a batch, which is when there is a `call_for`, the sweeps' callbacks cannot be added.
    if call and not call_for and (kernels := planner(platform)) and kernels.allocates_in_fill(job):
        return ArrayBorrower(platform).run(kernels.resolve(job), arrays[:operands], arrays[operands:])
    if call:
        return call(*arrays)
    return Varying(platform=platform or "other").run(job, arrays[:operands], arrays[operands:])


@permissive()
def _lower(context: Any, *values: Any, job: Job, axis: Axis, platform: str | None) -> Any:
    def compute(*arrays: Array) -> list[Array]:
        if axis:
            return Shard(axis, platform, partial(_compute, platform=platform)).solve(job, arrays)
        if (
            platform
            and has_several_devices(context.module_context)
            and prod(job.batch) > 1
            and kernel_call(job, platform)
        ):
            call_for = later_calls(context.module_context, job, platform, len(arrays))
            return split_by_compiler(partial(_compute, platform=platform, call_for=call_for), job, arrays)
        return _compute(job, arrays, platform)

    return mlir.lower_fun(compute)(context, *values)


def _result_types(*arrays: Any, job: Job, axis: Axis) -> list[Any]:
    """Results vary between devices as the operands do. The stretches of one sequence share their status."""
    mesh, kind = arrays[0].sharding.mesh, arrays[0].manual_axis_type
    kinds = [*[kind] * len(job.program.results), kind.update(varying=kind.varying - set(axis))]
    whole = jax.NamedSharding(mesh, jax.P())
    return [
        jax.core.ShapedArray(shape, jnp.dtype(dtype), sharding=whole, manual_axis_type=kind)
        for (shape, dtype), kind in zip(job.result_types(), kinds, strict=True)
    ]


@permissive()
def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, job: Job, axis: Axis) -> tuple[list[Array], list[Any]]:
    results, operands = solve_p.bind(*arrays, job=job, axis=axis), len(job.program.operands)
    seeds = [None if type(seed) is ad.Zero or seed.dtype == jax.dtypes.float0 else seed for seed in tangents[:operands]]
    found = [*jvp(Binding.along(axis), job, arrays[:operands], job.stored_states(results), seeds), None]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [zero if tangent is None else tangent for zero, tangent in zip(zeros, found, strict=True)]


@permissive()
def _transpose(cotangents: Sequence[Any], *arrays: Any, job: Job, axis: Axis) -> list[Array | None]:
    operands = arrays[: len(job.program.operands)]
    wanted = [at for at, array in enumerate(operands) if ad.is_undefined_primal(array)]
    known = [array.aval if at in wanted else array for at, array in enumerate(operands)]
    seeds = [None if type(seed) is ad.Zero else seed for seed in cotangents[:-1]]
    return vjp(Binding.along(axis), job, known, [], seeds, wanted) + [None] * (len(arrays) - len(operands))


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, job: Job, axis: Axis
) -> tuple[list[Array], list[int | None]]:
    size = next(array.shape[at] for array, at in zip(arrays, axes, strict=True) if at is not None)
    job, moved = vmap(jnp, job, arrays, axes, size)
    return Binding.along(axis).bind(job, moved), [*[0] * len(job.program.results), None]


def _prune(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Under `jit`, states that nothing reads are not stored. An unfinished iterate is emitted with all its parts."""
    equation = rest[-1]  # JAX 0.12 passes more before it.
    job = equation.params["job"]
    if not any(used):
        return [False] * len(equation.invars), None
    kept = tuple(at for at, port in enumerate(job.program.results) if used[at] or port.role == "state")
    if len(kept) < len(job.program.results) and getattr(job.method, "finish", True):
        params = equation.params | {"job": job._replace(program=job.program.keeping(kept))}
        equation = equation.replace(outvars=[equation.outvars[at] for at in (*kept, -1)], params=params)
    return [True] * len(equation.invars), equation


@partial(jax.jit, static_argnames=("job", "axis"))
def _compiled(*arrays: Array, job: Job, axis: Axis) -> list[Array]:
    return solve_p.bind(*arrays, job=job, axis=axis)


def _eager(*arrays: Array, job: Job, axis: Axis) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*arrays, job=job, axis=axis)


solve_p.def_impl(_eager)
solve_p.def_abstract_eval(_result_types)
lower_with_devices(solve_p)
ad.primitive_jvps[solve_p] = _jvp
ad.primitive_transposes[solve_p] = _transpose
partial_eval.dce_rules[solve_p] = _prune
batching.primitive_batchers[solve_p] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(solve_p, partial(_lower, platform=_platform), _platform)
