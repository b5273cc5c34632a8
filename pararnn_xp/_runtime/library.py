"""What a backend knows of its array library, beyond the Array API standard."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np

from .._arrays import Array, Function, Shape, device_of
from .._errors import BackendError
from .semantics import Semantics


class ArrayLibrary:
    semantics: ClassVar[type[Semantics]] = Semantics
    # For a call on arrays of just these classes, a `Cell` keeps an executable. That may assume all that
    # `signature(array)` gives, such as the type, the shape and the strides.
    array_types: ClassVar[tuple[type, ...]] = ()
    signature: Any = None
    xp: Any
    device: Any

    @classmethod
    def devices(cls) -> list[str]:
        """Describes the devices. Raises, with the reason, if the backend cannot run here."""
        return ["any"]

    @classmethod
    def adopt(cls, array: Array, source: Any, device: Any = None) -> Array:
        """An array of the backend class `source` as one of this backend's, without a copy where possible."""
        return source.to_numpy(array)

    @classmethod
    def is_on_gpu(cls, array: Array) -> bool:
        """Whether another backend can take the array through DLPack as CUDA memory."""
        return False

    @classmethod
    def same_device(cls, first: Array, second: Array) -> bool:
        return first.device == second.device

    @classmethod
    def placement(cls, array: Array) -> Any:
        """The `device` to give a new array that will meet this one."""
        return device_of(array)

    @classmethod
    def needs_gradient(cls, array: Array) -> bool:
        """Whether converting one of this backend's arrays would cut it off from a transform."""
        return False

    @classmethod
    def to_numpy(cls, array: Array) -> np.ndarray:
        return np.from_dlpack(array)

    @classmethod
    def as_pairs(cls, xp: Any, array: Array) -> Array:
        """Complex numbers as real ones, on a new last axis of two. A view is best."""
        return xp.stack([xp.real(array), xp.imag(array)], axis=-1)

    @classmethod
    def as_complex(cls, xp: Any, pairs: Array) -> Array:
        """The inverse of `as_pairs`."""
        dtype = xp.complex128 if pairs.dtype == xp.float64 else xp.complex64
        return xp.astype(pairs[..., 0], dtype) + xp.astype(pairs[..., 1], dtype) * 1j

    def same(self, first: Array, second: Array) -> bool:
        """Whether two arrays that a step made in two traces are equal, as a pure step's are."""
        return bool(self.xp.all((first == second) | ((first != first) & (second != second))))

    @staticmethod
    def project(inputs: Array, weights: Array) -> Array:
        """A hoisted product, at the library's set precision. An input that is NaN must add nothing to a gradient."""
        return inputs @ weights

    def can_merge_batch(self, array: Array) -> bool:
        """Whether a product may sum over the array's batch along with its time."""
        return True

    def sampler(self, seed: int) -> Callable[[Shape, str], Array]:
        """A function `(shape, dtype)` that draws uniform numbers in [0, 1) on the device, new ones each time."""
        generator = np.random.default_rng(seed)
        return lambda shape, dtype: self.xp.asarray(generator.random(shape, np.dtype(dtype)), device=self.device)

    def constants(self) -> AbstractContextManager[Any]:
        """A context in which the arrays that a step makes can be kept for later calls."""
        return nullcontext()

    def compiling(self) -> bool:
        """Whether a compiler is reading the caller's Python, so that nothing may be cached or planned yet."""
        return False

    @staticmethod
    def present(size: Any, /) -> Any:
        """The present value of a size that such a compiler keeps symbolic, for a choice that only affects speed."""
        return size

    def uncompiled(self, function: Function) -> Function:
        """The function, out of that compiler's sight."""
        return function

    def on_host(self, array: Array) -> bool:
        """Whether reading the array's values costs no wait for a device."""
        return True

    def recomputed(self, function: Function, keeps_only_arguments: bool) -> Function:
        """A block of a scan, for which a backward pass should keep the arguments alone. One call of `run` may do so."""
        return function

    def vectorized(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """A step that could not be traced, over a new first axis of all its arguments."""
        return function

    def pull_back(self, function: Callable[[Array], Array], state: Array, seeds: Array) -> Array:
        """The cotangents of such a step's `state`, for each of `seeds` (the first axis)."""
        raise BackendError("This backend cannot differentiate a step that it cannot trace.")
