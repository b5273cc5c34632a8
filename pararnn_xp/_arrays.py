"""What the core needs to know about an array, whichever library made it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

Array = Any
Shape = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


def compile_time_constant(function: Function) -> Function:
    """Has Dynamo call the function and keep its result, as `assume_constant_result` does, without importing torch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001
    return function


def _is_from(value: Any, module: str, name: str) -> bool:
    """For the libraries that need `array_api_compat`, whose own test makes `torch.compile` warn."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, getattr(library, name))


def is_compiling() -> bool:
    """Whether `torch.compile` is reading the caller's Python."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return True
    if value is None or isinstance(value, (int, float, complex, str, np.generic)):
        return False
    return (
        _is_from(value, "torch", "Tensor")
        or hasattr(value, "__array_namespace__")
        or _is_from(value, "cupy", "ndarray")
    )


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating, np.bool_))


def namespace(*arrays: Array) -> Any:
    """The Array API namespace of these arrays. Inside a step it is the tracer's."""
    if len(arrays) == 1 and type(arrays[0]) is np.ndarray:
        return np
    for array in arrays:
        if hasattr(array, "tape"):
            return array.__array_namespace__()
    if arrays and all(isinstance(array, (np.ndarray, np.generic, int, float)) for array in arrays):
        return np
    if arrays and all(_is_from(array, "torch", "Tensor") for array in arrays):
        import array_api_compat.torch

        return array_api_compat.torch
    from array_api_compat import array_namespace

    return array_namespace(*arrays)


def library_name(xp: Any) -> str:
    """`"torch"`, `"jax"`, `"numpy"` and so on."""
    return xp.__name__.removeprefix("array_api_compat.").partition(".")[0]


def device_of(array: Array) -> Any:
    device = getattr(array, "device", None)  # JAX's tracers have none.
    return array.device.id if _is_from(array, "cupy", "ndarray") else device  # CuPy's devices cannot be hashed.


_NUMPY_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bhilBHILefdFD"}


def dtype_name(dtype: Any) -> str:
    """`"float32"` for any library's float32."""
    if isinstance(dtype, np.dtype):
        return _NUMPY_NAMES.get(dtype) or dtype.name  # `name` is slow.
    if isinstance(dtype, type):
        return dtype_name(np.dtype(dtype))
    return str(dtype).rpartition(".")[2]


def dtype_named(xp: Any, name: str) -> Any:
    return getattr(xp, name, name)  # NumPy and CuPy know bfloat16 by its name alone.


def cast(xp: Any, array: Array, name: str) -> Array:
    return array if dtype_name(array.dtype) == name else xp.astype(array, dtype_named(xp, name))


def moveaxis(xp: Any, array: Array, source: int, destination: int) -> Array:
    """By a permutation, since `torch.vmap` cannot map over `moveaxis`."""
    order = [axis for axis in range(array.ndim) if axis != source % array.ndim]
    order.insert(destination % array.ndim, source % array.ndim)
    return xp.permute_dims(array, tuple(order))


def broadcast_shapes(first: Sequence[int], second: Sequence[int]) -> Shape | None:
    """The shape that both broadcast to, or None."""
    if len(first) < len(second):
        first, second = second, first
    extra = len(first) - len(second)
    shape = list(first)
    for axis, size in enumerate(second):
        if shape[extra + axis] == 1:
            shape[extra + axis] = size
        elif size != 1 and size != shape[extra + axis]:
            return None
    return tuple(shape)
