"""Where arrays live, and how to bring others there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from .._arrays import Array, Shape, cast, device_of, dtype_name, dtype_named, library_name, namespace
from .._runtime.backend import Backend
from .._runtime.registry import select

Uniform = Callable[[Shape], Array]


def _backend(xp: Any) -> type[Backend]:
    return select(library_name(xp), None)[2]


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else _backend(namespace(array)).to_numpy(array)


class Place(NamedTuple):
    """A library, a device and a floating type."""

    xp: Any
    device: Any
    dtype: str

    @classmethod
    def of(cls, array: Array) -> "Place":
        """Where to compute on this array. Half precision is too coarse for small updates, so it is widened."""
        xp, device = (np, "cpu") if issparse(array) else (namespace(array), device_of(array))
        dtype = dtype_name(array.dtype)
        dtype = dtype if "float" in dtype else dtype_name(xp.asarray(0.0).dtype)
        return cls(xp, device, "float64" if dtype == "float64" else "float32")

    def put(self, array: Array) -> Array:
        """Any library's array as one of this place, with no copy if it is here already."""
        if library_name(namespace(array)) != library_name(self.xp) or device_of(array) != self.device:
            return self.xp.asarray(to_numpy(array).astype(self.dtype), device=self.device)
        return cast(self.xp, array, self.dtype)

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=dtype_named(self.xp, self.dtype), device=self.device)

    def indices(self, indices: np.ndarray) -> Array:
        return self.xp.asarray(indices, device=self.device)

    def uniform(self, rng: np.random.Generator) -> Uniform:
        """A source of uniform numbers on the device. A model keeps only `rng`, which any backend can go on from."""
        draw = _backend(self.xp)(self.xp, self.device).sampler(int(rng.integers(2**31)))
        return lambda shape: draw(tuple(shape), self.dtype)
