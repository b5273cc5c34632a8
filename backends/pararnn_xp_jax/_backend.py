from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pararnn_xp as px
from pararnn_xp.plugin import Array, Backend, Capabilities, Implicit, Job, Shape

from ._callback import is_left_to_xla, kernel_call, planner
from ._primitive import Binding
from ._semantics import JaxSemantics, permissive
from ._shard import typed_like

DTYPES, TRANSFORMS = ("float16", "bfloat16", "float32", "float64"), ("forward mode", "second order", "vmap", "compile")


@jax.custom_jvp
def _project(inputs: Array, weights: Array) -> Array:
    return inputs @ weights


_project.defjvps(
    lambda tangent, _, inputs, weights: tangent @ weights,
    lambda tangent, _, inputs, weights: jnp.where(jnp.isfinite(inputs), inputs, 0) @ tangent,
)


def _closed(function: Callable[..., Any], *args: Array) -> tuple[Callable[..., Any], list[Array]]:
    """The function with the arrays that it closes over as a first argument, and those arrays."""
    closed = jax.make_jaxpr(function)(*args)
    return lambda values, *args: jax.core.eval_jaxpr(closed.jaxpr, values, *args), closed.consts


def _solve_implicitly(problem: Implicit) -> list[Array]:
    solve, values = _closed(problem.solve)
    solved, status = solve(jax.lax.stop_gradient(values))
    step, step_values = _closed(problem.step, solved)
    jacobians, jacobian_values = _closed(problem.jacobians, solved)

    @jax.custom_jvp
    def root(solved: Array, step_values: list[Array], jacobian_values: list[Array]) -> Array:
        return solved

    @root.defjvp
    @permissive()
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        problem.check_memory()
        states = root(*primals)
        (driven,) = jax.jvp(lambda values: step(values, states), (primals[1],), (tangents[1],))[1]
        slopes = px.Dense(*jacobians(primals[2], states))
        return states, px.parallel_scan(slopes, driven, reverse=problem.program.reverse, backend="jax")

    return problem.results(root(solved, step_values, jacobian_values), status)


class JaxBackend(Binding):
    capabilities = Capabilities("jax", DTYPES, kernels=True, gradients=True, transforms=TRANSFORMS)
    semantics = JaxSemantics

    @staticmethod
    def project(inputs: Array, weights: Array) -> Array:
        return _project(inputs, weights) if inputs.ndim == weights.ndim == 2 else inputs @ weights

    @classmethod
    def devices(cls) -> list[str]:
        return [f"{device} ({device.device_kind})" for device in jax.devices()]

    @classmethod
    def adopt(cls, array: Array, source: type[Backend], device: Any = None) -> Array:
        if jax.dtypes.canonicalize_dtype(name := str(array.dtype).rpartition(".")[2]) != name and "int" not in name:
            raise px.BackendError(f"JAX would round this {name} array. Set `jax_enable_x64`, or pass float32.")
        shared = source.is_on_gpu(array)
        return jax.device_put(jnp.from_dlpack(array) if shared else source.to_numpy(array), device, may_alias=False)

    @classmethod
    def is_on_gpu(cls, array: Array) -> bool:
        return all(device.platform == "gpu" for device in array.devices())

    @classmethod
    def to_numpy(cls, array: Array) -> np.ndarray:
        return np.asarray(array)

    @classmethod
    def same_device(cls, first: Array, second: Array) -> bool:
        return True  # JAX moves what is not committed to a device, and names the rest.

    @classmethod
    def placement(cls, array: Array) -> Any:
        return None

    @classmethod
    def needs_gradient(cls, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    @classmethod
    def as_complex(cls, xp: Any, pairs: Array) -> Array:
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])

    def on_host(self, array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer) and all(device.platform == "cpu" for device in array.devices())

    def same(self, first: Array, second: Array) -> bool:
        if isinstance(first, jax.core.Tracer) or isinstance(second, jax.core.Tracer):
            return True  # JAX's own random numbers follow from their keys.
        return np.array_equal(first, second, equal_nan=jnp.issubdtype(first.dtype, jnp.inexact))

    def sampler(self, seed: int) -> Callable[[Shape, str], Array]:
        key, draws = jax.random.key(seed), count()
        return lambda shape, dtype: jax.random.uniform(jax.random.fold_in(key, next(draws)), shape, dtype)

    def constants(self) -> AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def recomputed(self, function: Any, keeps_only_arguments: bool) -> Any:
        return lambda *args, **sizes: jax.checkpoint(partial(function, **sizes), prevent_cse=bool(sizes))(*args)

    def vectorized(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return jax.vmap(function)

    def pull_back(self, function: Callable[[Array], Array], state: Array, seeds: Array) -> Array:
        result, back = jax.vjp(function, state)
        return jax.vmap(lambda seed: back(typed_like(seed, jax.typeof(result))))(seeds)[0]

    def run(self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Any = None) -> list[Array]:
        resolved = self.resolve(job)  # So that a method that cannot work raises here, not when it is compiled.
        if not job.program.graph.opaque:
            return super().run(job, operands, guess)
        if isinstance(resolved.method, px.Sequential):
            return self.run_solvers(resolved, operands)
        return _solve_implicitly(Implicit(self, resolved, operands, guess))

    def runner(self, job: Job) -> Backend:
        platform = {"gpu": "cuda"}.get(self.platform, self.platform)
        on_kernels = not job.program.graph.opaque and kernel_call(job, platform)
        return (on_kernels and planner(platform)) or self

    def describe(self, job: Job) -> tuple[str | None, str]:
        if is_left_to_xla(job._replace(method=px.Auto()), self.platform):
            return None, "there is so little to do that XLA's own loop runs it"
        return super().describe(job)
