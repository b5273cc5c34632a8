"""The ways that users call the library. Each turns a function of NumPy arguments into a call to time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from harness import Call

import pararnn_xp as px

jax.config.update("jax_enable_x64", True)


def _is_real_or_complex(array: Any) -> bool:
    return jax.numpy.issubdtype(array.dtype, np.inexact)


def _of_floats(function: Callable[..., Any], args: Any, moving: list[bool]) -> tuple[Callable[..., Any], list[Any]]:
    """The function of those leaves of `args` that have a gradient, and those leaves."""
    leaves, structure = jax.tree.flatten(args)

    def restricted(*floats: Any) -> Any:
        given = iter(floats)
        return function(*structure.unflatten([next(given) if m else x for x, m in zip(leaves, moving, strict=True)]))

    return restricted, [leaf for leaf, moves in zip(leaves, moving, strict=True) if moves]


class Numpy:
    name, device, gradients = "NumPy", "cpu", False

    def array(self, array: np.ndarray) -> Any:
        return array

    def finished(self, result: Any) -> Any:
        return result

    def forward(self, function: Callable[..., Any], args: Any) -> Call:
        args = jax.tree.map(self.array, args)
        return lambda: self.finished(function(*args))


class Cupy(Numpy):
    name, device = "CuPy", "cuda"

    def __init__(self) -> None:
        import cupy

        self.array, self.wait = cupy.asarray, cupy.cuda.runtime.deviceSynchronize

    def finished(self, result: Any) -> Any:
        self.wait()
        return result


class Torch(Numpy):
    gradients = True

    def __init__(self, device: str, compiled: bool = False) -> None:
        self.name, self.device, self.compiled = "compiled" if compiled else "torch", device, compiled

    def array(self, array: np.ndarray) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(array).to(self.device)

    def finished(self, result: Any) -> Any:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return result

    def prepared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.compiled:
            return function
        torch.compiler.reset()  # The cases share their code, and would meet the limit on recompiling.
        return torch.compile(lambda *args: function(*args))

    def forward(self, function: Callable[..., Any], args: Any) -> Call:
        return torch.no_grad()(super().forward(self.prepared(function), args))

    def backward(self, function: Callable[..., Any], args: Any, weights: Any) -> Call:
        """The forward pass too. A complex gradient is conjugated, as JAX's is."""
        moving = [_is_real_or_complex(leaf) for leaf in jax.tree.leaves(args)]
        function, leaves = _of_floats(self.prepared(function), jax.tree.map(self.array, args), moving)
        leaves, weights = [leaf.requires_grad_() for leaf in leaves], jax.tree.map(self.array, weights)
        gradients = partial(torch.autograd.grad, inputs=leaves, grad_outputs=weights, materialize_grads=True)
        return lambda: self.finished([each.conj() for each in gradients(function(*leaves))])


class Jax:
    name, gradients = "JAX", True

    def __init__(self, device: str) -> None:
        self.device, self.finished = device, jax.block_until_ready

    def array(self, arrays: Any) -> Any:
        return jax.device_put(arrays, jax.devices(self.device)[0])

    def forward(self, function: Callable[..., Any], args: Any) -> Call:
        call = partial(jax.jit(function), *self.array(args))
        return lambda: jax.block_until_ready(call())

    def backward(self, function: Callable[..., Any], args: Any, weights: Any) -> Call:
        moving = [_is_real_or_complex(leaf) for leaf in jax.tree.leaves(args)]

        def gradients(args: Any, weights: Any) -> Any:
            restricted, leaves = _of_floats(function, args, moving)
            result, pull_back = jax.vjp(restricted, *leaves)
            return list(pull_back(jax.tree.map(lambda w, like: w.astype(like.dtype), weights, result)))

        return self.forward(gradients, (args, weights))


def on(device: str) -> list[Any]:
    """Every interface to a device, "cpu" or "cuda"."""
    return [Cupy() if device == "cuda" else Numpy(), Torch(device), Torch(device, compiled=True), Jax(device)]


def has_gpu() -> bool:
    return torch.cuda.is_available() and px.backends()["cupy"].available
