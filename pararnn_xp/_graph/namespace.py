"""The Array API standard, on tracers."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, prod
from typing import TYPE_CHECKING, Any

from .._arrays import dtype_name, is_array
from .._errors import Untraceable
from .dtypes import FLOATS
from .operations import BINARY, FUNCTIONS, TIED
from .shaping import Axes, Shaping, axes_in

if TYPE_CHECKING:
    from .tracer import Tracer

MAX_UNROLLED_POWER = 8


class Namespace(Shaping):
    """What it does not define, such as data types and `arange`, comes from the caller's library."""

    def __getattr__(self, name: str) -> Any:
        if name in TIED:
            return lambda *args: self.tape.add(name, args, None, self.tape.common_shape(name, args), args[0].type)
        if name in BINARY:
            return lambda x1, x2, /: self.tape.elementwise(name, x1, x2)
        if name in FUNCTIONS:
            return lambda x, /: self.tape.elementwise(name, x)
        return getattr(self.tape.library, name)

    def astype(self, x: Any, dtype: Any, *, copy: bool = True) -> Tracer:
        return self.tape.cast(self.tape.lift(x), dtype_name(dtype))

    def _like(self, x: Any, dtype: Any) -> str:
        return dtype_name(x.dtype if dtype is None else dtype)

    def full_like(self, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tracer:
        number = self.tape.number(fill_value, self._like(x, dtype))
        return self.broadcast_to(number, x.shape)

    def zeros_like(self, x: Any, *, dtype: Any = None, device: Any = None) -> Tracer:
        return self.tape.constant(0, self._like(x, dtype), tuple(x.shape))

    def ones_like(self, x: Any, *, dtype: Any = None, device: Any = None) -> Tracer:
        return self.tape.constant(1, self._like(x, dtype), tuple(x.shape))

    def finfo(self, x: Any) -> Any:
        return self.tape.library.finfo(x.dtype if is_array(x) else x)

    def where(self, condition: Any, x1: Any, x2: Any) -> Tracer:
        args = [self._truth(condition), *self.tape.unify([x1, x2])]
        return self.tape.add("where", args, None, self.tape.common_shape("where", args), args[1].type)

    def chain(self, x1: Any, x2: Any, guarded: bool = True) -> Tracer:
        """The chain rule's product. Unguarded, zero times infinity may be NaN, which is faster."""
        args = self.tape.unify([x1, x2])
        return self.tape.add("chain", args, guarded, self.tape.common_shape("chain", args), args[0].type)

    def pow(self, x1: Any, x2: Any) -> Tracer:
        if type(x2) is not int or not 0 < abs(x2) <= MAX_UNROLLED_POWER:
            return self.tape.elementwise("pow", x1, x2)
        if x2 < 0 and self.tape.lift(x1).type not in FLOATS:
            raise Untraceable("it raises integers to a negative power")
        if x2 < 0:
            return self.reciprocal(self.pow(x1, -x2))
        x1 = self.tape.lift(x1)
        return x1 if x2 == 1 else self.pow(x1, x2 // 2) * self.pow(x1, x2 - x2 // 2)

    def square(self, x: Any) -> Tracer:
        return self.pow(x, 2)

    def reciprocal(self, x: Any) -> Tracer:
        return self.ones_like(self.tape.lift(x)) / x

    def positive(self, x: Any) -> Tracer:
        return self.tape.lift(x)

    real = conj = positive

    def isnan(self, x: Any) -> Tracer:
        return self.not_equal(x, x)

    def isinf(self, x: Any) -> Tracer:
        (x,) = self.tape.unify([x], "signbit")
        return abs(x) == self.tape.constant(inf, x.type)

    def isfinite(self, x: Any) -> Tracer:
        (x,) = self.tape.unify([x], "signbit")
        return abs(x) < self.tape.constant(inf, x.type)

    def _truth(self, x: Any) -> Tracer:
        return self.tape.cast(self.tape.lift(x), "bool")

    def logical_and(self, x1: Any, x2: Any) -> Tracer:
        return self._truth(x1) & self._truth(x2)

    def logical_or(self, x1: Any, x2: Any) -> Tracer:
        return self._truth(x1) | self._truth(x2)

    def logical_xor(self, x1: Any, x2: Any) -> Tracer:
        return self._truth(x1) ^ self._truth(x2)

    def logical_not(self, x: Any) -> Tracer:
        return ~self._truth(x)

    def _reduce_together(
        self, combine: Callable[..., list[Tracer]], arrays: list[Tracer], axis: Axes, keepdims: bool
    ) -> Tracer:
        """A reduction as a tree of elementwise operations, whose derivatives it then shares.

        `combine` takes two halves of each of the arrays. The result is that of the first.
        """
        axes = axes_in(arrays[0].ndim, axis)
        for each in axes:
            if arrays[0].shape[each] == 0:
                raise Untraceable("it reduces an empty axis")
            while (half := arrays[0].shape[each] // 2) > 0:
                pieces = [self.pieces(x, [half, 2 * half], each) for x in arrays]
                combined = combine(*[part for low, high, _ in pieces for part in (low, high)])
                arrays = [self.concat([x, odd], axis=each) for x, (_, _, odd) in zip(combined, pieces, strict=True)]
        return arrays[0] if keepdims else self.squeeze(arrays[0], axes)

    def _reduce(self, combine: Callable[[Any, Any], Tracer], x: Any, axis: Axes, keepdims: bool) -> Tracer:
        return self._reduce_together(lambda low, high: [combine(low, high)], [self.tape.lift(x)], axis, keepdims)

    def max(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._reduce(self.maximum, x, axis, keepdims)

    def min(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._reduce(self.minimum, x, axis, keepdims)

    def prod(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._reduce(self.multiply, self.sum(x, axis=()), axis, keepdims)  # Widened, as a sum is.

    def any(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._reduce(self.bitwise_or, self._truth(x), axis, keepdims)

    def all(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._reduce(self.bitwise_and, self._truth(x), axis, keepdims)

    def _average(self, x: Any, axis: Axes, keepdims: bool, correction: float = 0) -> Tracer:
        count = prod([x.shape[each] for each in axes_in(x.ndim, axis)])
        return self.sum(x, axis=axis, keepdims=keepdims) / (count - correction)

    def mean(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._average(x, axis, keepdims)

    def var(self, x: Any, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Tracer:
        return self._average(self.square(x - self.mean(x, axis=axis, keepdims=True)), axis, keepdims, correction)

    def std(self, x: Any, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Tracer:
        return self.sqrt(self.var(x, axis=axis, correction=correction, keepdims=keepdims))
