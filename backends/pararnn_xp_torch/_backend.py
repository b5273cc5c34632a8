from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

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

from ._autograd import Call, Project, Solve, solve_implicitly
from ._dynamo import prepare, symbolic_plan
from ._operator import Core, call, kernels_on, xp
from ._semantics import TorchSemantics


def _transformed(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_transforming() -> bool:
    """Whether anything but plain backward mode could be watching."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _execute(
    trace: Any, name: str, options: Any, batch: Shape, steps: int, leaves: Sequence[Any], guess: Sequence[Array]
) -> list[Array]:
    """Dynamo reads the tracer, which leaves plain values. It must not read on from there."""
    method = replace(as_method(name), **dict(options))
    return Backend.execute(
        TorchBackend(xp, leaves[0].device), symbolic_plan(trace, leaves), method, batch, steps, leaves, guess
    )


@compile_time_constant
def _option_names(method: str) -> tuple[str, ...]:
    return tuple(vars(as_method(method)))


@compile_time_constant
def _prepare_dynamo() -> bool:
    return prepare(_execute)


class TorchBackend(Core):
    capabilities = Capabilities(
        "torch",
        ("float16", "bfloat16", "float32", "float64"),
        kernels=True,
        gradients=True,
        transforms=("forward mode", "second order", "vmap", "compile"),
    )
    semantics = TorchSemantics

    @classmethod
    def devices(cls) -> list[str]:
        gpus = [f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in range(torch.cuda.device_count())]
        return ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]

    @classmethod
    def adopt(cls, array: Array, source: type[Backend], device: Any = None) -> Array:
        if source.is_on_gpu(array):
            return torch.from_dlpack(
                array if min(getattr(array, "strides", (0,)), default=0) >= 0 else array.copy()
            ).to(device)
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
        generator = torch.Generator(self.device).manual_seed(seed)
        return lambda shape, dtype: torch.rand(
            shape, generator=generator, dtype=getattr(torch, dtype), device=self.device
        )

    def compiling(self) -> bool:
        return torch.compiler.is_dynamo_compiling() and _prepare_dynamo()

    def uncompiled(self, function: Any) -> Any:
        return torch.compiler.disable(function)

    def on_host(self, array: Array) -> bool:
        return not torch.compiler.is_compiling() and array.is_cpu and not _transformed(array)

    def same(self, first: Array, second: Array) -> bool:
        equal = ((first == second) | ((first != first) & (second != second))).all()
        if torch.compiler.is_compiling():
            torch._assert_async(equal, "The step draws random numbers. Pass the draws in through xs.")
            return True
        while _transformed(equal):
            equal = torch._C._functorch.get_unwrapped(equal)
        return equal.is_meta or (equal.is_cuda and torch.cuda.is_current_stream_capturing()) or bool(equal.all())

    @staticmethod
    def project(inputs: Array, weights: Array) -> Array:
        guarded = inputs.ndim == weights.ndim == 2 and (weights.requires_grad or is_transforming())
        return Project.apply(inputs, weights) if guarded else inputs @ weights

    def vectorized(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return torch.vmap(function)

    def pull_back(self, function: Callable[[Array], Array], state: Array, seeds: Array) -> Array:
        return torch.vmap(torch.func.vjp(function, state)[1])(seeds)[0]

    def execute(
        self, trace: Any, method: Method, batch: Shape, steps: int, leaves: Sequence[Any], guess: Sequence[Array]
    ) -> list[Array]:
        if self.compiling() and isinstance(trace, tuple):
            options = tuple([(name, getattr(method, name)) for name in _option_names(method.name)])
            return _execute(trace, method.name, options, batch, steps, leaves, guess)
        return super().execute(trace, method, batch, steps, leaves, guess)

    def run(
        self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Sequence[Array] | None = None
    ) -> list[Array]:
        if job.program.graph.opaque:
            job = self.resolve(job)
            if isinstance(job.method, Sequential):
                return super().run(job, operands)
            return solve_implicitly(Implicit(self, job, operands, guess))
        values = [*operands, *(part.detach() for part in guess)]
        if is_transforming() or (
            torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)
        ):
            return list(Solve.apply(Call(self, job), *values))
        return call(job, values)

    def runner(self, job: Job) -> Backend:
        if not job.program.graph.opaque and (borrowed := kernels_on(self.device)):
            with borrowed as kernels:
                if kernels.has_kernels(job):
                    return kernels
        return self
