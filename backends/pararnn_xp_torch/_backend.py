from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from pararnn_xp import Sequential
from pararnn_xp.plugin import (
    Array,
    Backend,
    Capabilities,
    Implicit,
    Job,
    Method,
    Shape,
    as_method,
    compile_time_constant,
)

from ._autograd import BoundJob, Project, Solve, solve_implicitly
from ._dynamo import at_present_sizes
from ._operator import TensorBackend, call, direct_call, kernels_on, xp
from ._private import assert_when_run, is_recording, is_transforming
from ._semantics import TorchSemantics

DTYPES, TRANSFORMS = ("float16", "bfloat16", "float32", "float64"), ("forward mode", "second order", "vmap", "compile")
MAX_DIRECT_ELEMENTS = 2**18  # Of a job's results. A larger job does not notice the time that the operator takes.
_classes: list[type[Backend]] = []  # Those that Dynamo has met. It can pass on a number, but not a class.


def _transformed(tensor: torch.Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _execute(
    number: int, trace: Any, name: str, options: Any, batch: Shape, steps: int, leaves: Any, guess: Any
) -> Any:
    """Dynamo reads the tracer, which leaves plain values. It must not read on from there."""
    method = replace(as_method(name), **dict(options))
    return _classes[number](xp, leaves[0].device).execute(trace, method, batch, steps, leaves, guess)


@compile_time_constant
def _option_names(method: str) -> tuple[str, ...]:
    return tuple(vars(as_method(method)))


@compile_time_constant
def _register(kind: type[Backend]) -> int:
    """It runs while a caller is compiled, so that eager programs never import Dynamo."""
    torch.compiler.allow_in_graph(_execute)
    _classes.extend({kind}.difference(_classes))
    return _classes.index(kind)


class TorchBackend(TensorBackend):
    capabilities = Capabilities("torch", DTYPES, kernels=True, gradients=True, transforms=TRANSFORMS)
    semantics, array_types = TorchSemantics, (torch.Tensor, torch.nn.Parameter)

    @staticmethod
    def signature(array: Array) -> Any:
        return array.dtype, array.shape, array.stride(), array.device, array.requires_grad, array.is_neg()

    @classmethod
    def devices(cls) -> list[str]:
        gpus = [f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in range(torch.cuda.device_count())]
        return ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]

    @classmethod
    def adopt(cls, array: Array, source: type[Backend], device: Any = None) -> Array:
        if source.is_on_gpu(array):
            is_flipped = min(getattr(array, "strides", (0,)), default=0) < 0
            return torch.from_dlpack(array.copy() if is_flipped else array).to(device)
        host = source.to_numpy(array)
        if not host.flags.writeable or min(host.strides, default=0) < 0 or not host.flags.aligned:
            host = host.copy()  # torch has no such tensors.
        if host.dtype.name == "bfloat16":
            return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(host).to(device)

    @classmethod
    def is_on_gpu(cls, array: Array) -> bool:
        return array.is_cuda

    @classmethod
    def to_numpy(cls, array: Array) -> np.ndarray:
        if array.dtype != torch.bfloat16:
            return array.numpy(force=True)
        import ml_dtypes  # NumPy has no bfloat16 of its own.

        return array.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)

    @classmethod
    def needs_gradient(cls, array: Array) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return (array.requires_grad and torch.is_grad_enabled()) or is_transforming()
        dual = torch.autograd.forward_ad.unpack_dual(array).tangent is not None
        return dual or _transformed(array) or (array.requires_grad and torch.is_grad_enabled())

    @classmethod
    def as_pairs(cls, xp: Any, array: Array) -> Array:
        return torch.view_as_real(array.resolve_conj())

    @classmethod
    def as_complex(cls, xp: Any, pairs: Array) -> Array:
        return torch.view_as_complex(pairs.contiguous())

    def sampler(self, seed: int) -> Callable[[Shape, str], Array]:
        draw = partial(torch.rand, generator=torch.Generator(self.device).manual_seed(seed), device=self.device)
        return lambda shape, dtype: draw(shape, dtype=getattr(torch, dtype))

    def compiling(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    present = staticmethod(at_present_sizes)

    def uncompiled(self, function: Any) -> Any:
        return torch.compiler.disable(function)

    def on_host(self, array: Array) -> bool:
        return not torch.compiler.is_compiling() and array.is_cpu and not _transformed(array)

    def same(self, first: Array, second: Array) -> bool:
        equal = ((first == second) | ((first != first) & (second != second))).all()
        if torch.compiler.is_compiling():
            assert_when_run(equal, "The step draws random numbers. Pass the draws in through xs.")
            return True
        equal = torch.func.debug_unwrap(equal)
        return equal.is_meta or (equal.is_cuda and torch.cuda.is_current_stream_capturing()) or bool(equal.all())

    @staticmethod
    def project(inputs: Array, weights: Array) -> Array:
        guarded = inputs.ndim == weights.ndim == 2 and (weights.requires_grad or is_transforming())
        return Project.apply(inputs, weights) if guarded else inputs @ weights

    def recomputed(self, function: Any, keeps_only_arguments: bool) -> Any:
        if keeps_only_arguments or is_recording():  # torch's transforms refuse a checkpoint.
            return function
        return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)

    def vectorized(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return torch.vmap(function)

    def pull_back(self, function: Callable[[Array], Array], state: Array, seeds: Array) -> Array:
        return torch.vmap(torch.func.vjp(function, state)[1])(seeds)[0]

    def plan(self, trace: Any, leaves: Sequence[Any]) -> Any:
        plan = super().plan(at_present_sizes(trace), leaves)
        for size in plan.fixed_sizes(leaves):
            int(size)  # This adds a guard.
        return plan

    def execute(self, trace: Any, method: Method, batch: Shape, steps: int, leaves: Any, guess: Any) -> list[Array]:
        if self.compiling() and isinstance(trace, tuple):
            options = tuple([(name, getattr(method, name)) for name in _option_names(method.name)])
            number = _register(type(self))
            return _execute(number, trace, method.name, options, batch, steps, leaves, guess)
        return super().execute(trace, method, batch, steps, leaves, guess)

    def run(self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Any = None) -> list[Array]:
        if job.program.graph.opaque:
            job = self.resolve(job)
            if isinstance(job.method, Sequential):
                return self.run_solvers(job, operands)
            return solve_implicitly(Implicit(self, job, operands, guess))
        values = [*operands, *(part.detach() for part in guess)]
        if is_transforming() or (
            torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)
        ):
            return list(Solve.apply(BoundJob(self, job), *values))
        return call(job, values)

    def executable(self, job: Job, operands: Sequence[Array]) -> Callable[[Sequence[Array]], list[Array]]:
        """A small job on the CPU that needs no gradient goes straight to its kernel, while nothing is watching."""
        run, small = partial(self.run, job), sum(prod(shape) for shape, _ in job.result_types()) < MAX_DIRECT_ELEMENTS
        tensors = list(filter(torch.is_tensor, operands))
        plain = all(x.is_cpu and not (x.is_neg() or self.needs_gradient(x)) for x in tensors) and not is_recording()
        direct = small and plain and type(self).run is TorchBackend.run and direct_call(job, operands)
        return (lambda operands: (run if is_recording() else direct)(operands)) if direct else run

    def runner(self, job: Job) -> Backend:
        if not job.program.graph.opaque and (borrowed := kernels_on(self.device)):
            with borrowed as kernels:
                if kernels.has_kernels(job):
                    return kernels
        return self
