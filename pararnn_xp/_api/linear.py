"""Linear recurrences, `h_t = a_t h_{t-1} + b_t`. Each is a cell like any other."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, broadcast_shapes, cast, device_of, dtype_name, is_array, is_number, library_name, namespace
from .._errors import InputError
from .._graph.dtypes import widened
from .._runtime.backend import Backend
from .._runtime.registry import select, working_with
from .cell import Cell
from .solve import solve


class BlockDiagonal(NamedTuple):
    """Coefficients `a` (..., T, D/k, k, k). Block i acts on the features from `i k` to `(i + 1) k`."""

    a: Array


class Dense(NamedTuple):
    """Coefficients `a` (..., T, D, D)."""

    a: Array


def _times(a: Array, h: Array, k: int) -> Array:
    """`a h`, where `a` holds its blocks on one axis."""
    if k == 1:
        return a * h
    xp = namespace(h)
    blocks = xp.reshape(a, (*a.shape[:-1], a.shape[-1] // k**2, k, k))
    columns = xp.reshape(h, (*h.shape[:-1], h.shape[-1] // k, k, 1))
    return xp.reshape(blocks @ columns, h.shape)


class _Pairs(NamedTuple):
    """A complex array as it lies in memory: real numbers, (..., 2W). Kernels read and write it there."""

    array: Array


def _parts(value: Any) -> list[Any]:
    """The real part and, if there is one, the imaginary part."""
    if isinstance(value, _Pairs):
        return [value.array[..., 0::2], value.array[..., 1::2]]
    return value if isinstance(value, list) else [value]


@Cell
def _step(h: Any, x: dict[str, Any], p: dict[str, Any]) -> Any:
    (a, *a_imag), b, parts, k = _parts(x["a"] if "a" in x else p["a"]), _parts(x["b"]), _parts(h), int(p["block"])
    product = [_times(a, part, k) for part in parts]
    if a_imag:
        product = [product[0] - _times(a_imag[0], parts[1], k), product[1] + _times(a_imag[0], parts[0], k)]
    following = [part + b[at] if at < len(b) else part for at, part in enumerate(product)]
    if not isinstance(h, _Pairs):
        return following[0]
    xp = namespace(h.array)
    return _Pairs(_merged(xp, xp.stack(xp.broadcast_arrays(*following), axis=-1)))


def _merged(xp: Any, pairs: Array) -> Array:
    return xp.reshape(pairs, (*pairs.shape[:-2], 2 * pairs.shape[-2])) if pairs.ndim > 1 else pairs


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (is_array(value) and "complex" in dtype_name(value.dtype))


def _real(home: type[Backend], xp: Any, value: Any) -> Any:
    """A value as the step takes it."""
    if not _is_complex(value):
        return value
    return _Pairs(_merged(xp, home.as_pairs(xp, value))) if is_array(value) else [value.real, value.imag]


def _first_state(xp: Any, a: Any, b: Array, h0: Any, width: int) -> Array:
    """In the type of the result, and at least as wide as `a` and `b`."""
    names = {widened(dtype_name(value.dtype)) for value in filter(is_array, [a, b, h0])}
    inexact = names & {"float32", "float64", "complex64", "complex128"} or {dtype_name(xp.asarray(0.0).dtype)}
    double = not inexact.isdisjoint({"float64", "complex128"})
    single, wide = ("complex64", "complex128") if any(map(_is_complex, (a, b, h0))) else ("float32", "float64")
    name = wide if double else single
    if h0 is None:
        return xp.zeros((width,), dtype=getattr(xp, name), device=device_of(b))
    h0 = cast(xp, h0, name)
    return xp.broadcast_to(h0, (*h0.shape[:-1], width)) if h0.shape[-1:] in ((), (1,)) else h0


def _flattened(xp: Any, a: Any, b: Array) -> tuple[Any, int]:
    """The coefficients with their blocks on the last axis, and the size of a block."""
    if not isinstance(a, (BlockDiagonal, Dense)):
        if not (is_array(a) or is_number(a) or isinstance(a, complex)):
            raise InputError(f"a must be an array, a number, px.BlockDiagonal or px.Dense, not {type(a).__name__}.")
        return a, 1
    own, shape = 3 if isinstance(a, BlockDiagonal) else 2, tuple(getattr(a.a, "shape", ()))
    blocks = shape[-3] if own == 3 and len(shape) >= 3 else 1
    if (
        len(shape) < own
        or shape[-1] != shape[-2]
        or not shape[-1]
        or (b.shape[-1] not in (1, blocks * shape[-1]) and (own == 2 or blocks > 1 or b.shape[-1] % shape[-1]))
    ):
        raise InputError(
            f"a is {type(a).__name__} with shape {shape}, which does not fit b, with shape {tuple(b.shape)}."
        )
    return xp.reshape(a.a, (*shape[:-own], blocks * shape[-1] ** 2)), shape[-1]


def _as_array(value: Any) -> Any:
    """Objects of pandas and xarray convert as they do in `solve`."""
    return np.asarray(value) if not (is_array(value) or is_number(value)) and hasattr(value, "__array__") else value


def _recur(a: Any, b: Array, h0: Array | None, reverse: bool, backend: str | None, parallel: bool) -> Array:
    a, b, h0 = _as_array(a), _as_array(b), _as_array(h0)
    if not is_array(b) or b.ndim < 2:
        raise InputError(
            f"b must be an array with the axes (..., time, features), not {getattr(b, 'shape', type(b).__name__)}."
        )
    if h0 is not None and not is_array(h0):
        raise InputError(f"h0 must be an array, not {type(h0).__name__}.")
    xp = namespace(b)
    for name, value in (("a", a.a if isinstance(a, (BlockDiagonal, Dense)) else a), ("h0", h0)):
        if is_array(value) and type(value) is not type(b) and library_name(namespace(value)) != library_name(xp):
            raise InputError(
                f"{name} is an array of {library_name(namespace(value))}, but b is one of {library_name(xp)}."
            )
    a, k = _flattened(xp, a, b)
    a_shape = (*a.shape[:-1], a.shape[-1] // k) if is_array(a) and a.ndim else ()
    shape = broadcast_shapes(a_shape[:-1] if k > 1 else a_shape, tuple(b.shape[:-1] if k > 1 else b.shape))
    if shape is None:
        raise InputError(
            f"a, of shape {a_shape} but for its blocks, does not broadcast with b, of shape {tuple(b.shape)}."
        )
    shape = (*shape, max(a_shape[-1], b.shape[-1])) if k > 1 else shape
    if b.shape[-2] != shape[-2]:
        b = xp.broadcast_to(b, (*b.shape[:-2], shape[-2], b.shape[-1]))

    h0 = _first_state(xp, a, b, h0, shape[-1])
    if h0.shape[-1] != shape[-1] and (k > 1 or shape[-1] != 1):
        raise InputError(f"h0 has width {h0.shape[-1]}, but a and b have width {shape[-1]}.")

    _, kind, home = select(library_name(xp), backend)
    inputs, params = {"b": _real(home, xp, b)}, {"block": str(k)}  # As text, the size is part of the signature.
    if len(a_shape) > 1 and a_shape[-2] == shape[-2]:
        inputs["a"] = _real(home, xp, a)
    else:
        params["a"] = _real(home, xp, a if len(a_shape) < 2 else a[..., 0, :])
    method = kind.scan_method() if parallel else "sequential"
    states = solve(_step, _real(home, xp, h0), inputs, params, method=method, backend=backend, reverse=reverse).states
    if not isinstance(states, _Pairs):
        return states
    pairs = cast(xp, states.array, widened(dtype_name(states.array.dtype)))
    return home.as_complex(xp, xp.reshape(pairs, (*pairs.shape[:-1], pairs.shape[-1] // 2, 2)))


def forward_substitution(
    a: Any, b: Array, h0: Array | None = None, *, reverse: bool = False, backend: str | None = None
) -> Array:
    """All `h_t = a_t h_{t-1} + b_t`, one step after another.

    a: an array or a number (diagonal, broadcasting against `b`), a `BlockDiagonal` or a `Dense`.
    b: (..., T, D), real or complex.
    h0: (..., D). Zero by default.
    reverse: run from the last step to the first.
    """
    with working_with(b):
        return _recur(a, b, h0, reverse, backend, parallel=False)


def parallel_scan(
    a: Any, b: Array, h0: Array | None = None, *, reverse: bool = False, backend: str | None = None
) -> Array:
    """What `forward_substitution` gives, to rounding, in parallel over time wherever that is faster.

    The result is checked. Where products of `a` overflow or amplify rounding, forward substitution finishes it.
    """
    with working_with(b):
        return _recur(a, b, h0, reverse, backend, parallel=True)
