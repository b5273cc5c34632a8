"""Each array library as the checks need it: conversions, and its transforms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

Function = Callable[..., Any]


class Library:
    """Any library that follows the Array API standard."""

    def __init__(self, name: str, device: str | None) -> None:
        self.module, self.device = import_module(name), device

    def context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def array(self, array: np.ndarray) -> Any:
        return self.module.asarray(array)

    def numpy(self, array: Any) -> np.ndarray:
        if isinstance(array, (np.ndarray, np.generic)):
            return np.asarray(array)
        return array.get() if hasattr(array, "get") else np.from_dlpack(array)

    def vjp(self, function: Function, args: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        """`function` takes and gives a flat sequence of arrays."""
        raise NotImplementedError

    def jvp(self, function: Function, args: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        raise NotImplementedError

    def compile(self, function: Function) -> Function:
        raise NotImplementedError


class Torch(Library):
    def array(self, array: np.ndarray) -> Any:
        if array.dtype.name == "bfloat16":
            return self.array(array.astype("float32")).bfloat16()
        return self.module.tensor(array.copy(), device=self.device)

    def numpy(self, array: Any) -> np.ndarray:
        if array.dtype == self.module.bfloat16:
            return self.numpy(array.float()).astype("bfloat16")
        return array.numpy(force=True)

    def vjp(self, function: Function, args: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        return self.module.func.vjp(lambda *args: tuple(function(*args)), *args)[1](tuple(cotangents))

    def jvp(self, function: Function, args: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        return self.module.func.jvp(lambda *args: tuple(function(*args)), tuple(args), tuple(tangents))[1]

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        return self.module.vmap(function, axes)

    def compile(self, function: Function) -> Function:
        self.module.compiler.reset()  # A compiled function keeps the backend that it was compiled under.
        return self.module.compile(function, fullgraph=True, backend="aot_eager")


class Jax(Library):
    @contextmanager
    def context(self) -> Iterator[None]:
        """On a GPU, a step's own products would otherwise be in TF32, as they are in the user's loop."""
        with self.module.enable_x64(True), self.module.default_matmul_precision("highest"):
            yield

    def array(self, array: np.ndarray) -> Any:
        return self.module.device_put(array.copy(), self.module.devices(self.device or "cpu")[0])

    def numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def vjp(self, function: Function, args: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        def pulled(args: Any, cotangents: Any) -> Any:
            return self.module.vjp(lambda *args: tuple(function(*args)), *args)[1](cotangents)

        return self.module.jit(pulled)(tuple(args), tuple(cotangents))

    def jvp(self, function: Function, args: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        return self.module.jit(lambda *both: self.module.jvp(function, *both)[1])(tuple(args), tuple(tangents))

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        return self.module.vmap(function, axes)

    def compile(self, function: Function) -> Function:
        return self.module.jit(function)


def library(name: str, device: str | None) -> Library:
    return {"torch": Torch, "jax": Jax}.get(name, Library)(name, device)
