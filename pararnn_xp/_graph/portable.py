"""Operations that the standard lacks, or that a kernel's target may lack, in terms of simpler ones."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._arrays import Array, dtype_name
from .dtypes import HALVES, ITEMSIZE


def sigmoid(xp: Any, x: Array) -> Array:
    # Neither branch overflows, and a framework's autodiff is right at zero, as it would not be with `abs`.
    positive = x >= 0
    decay = xp.exp(xp.where(positive, -x, x))
    return xp.where(positive, xp.ones_like(x), decay) / (1 + decay)


def relu(xp: Any, x: Array) -> Array:
    return xp.where(x <= 0, xp.zeros_like(x), x)


def chain(xp: Any, x1: Array, x2: Array) -> Array:
    product = x1 * x2
    # Looking for NaN first saves work in NumPy. Other libraries would wait for a device, or have no values yet.
    if isinstance(product, np.ndarray) and not np.isnan(product).any():
        return product
    return xp.where((x1 == 0) | (x2 == 0), 0.0, product)


_TAIL_END = 26.5  # erfc is below the smallest normal float64 beyond this.
_TAIL_START = 2 / (2 + _TAIL_END)


@cache
def _tail_series(degree: int) -> list[float]:
    """log(erfc(z) exp(z²) / t) is smooth in t = 2 / (2 + z). Its Chebyshev series, highest order first."""

    def smooth(t: float) -> float:
        z = 2 / t - 2
        return math.log(math.erfc(z) * math.exp(z * z) / t)

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), degree, [_TAIL_START, 1])
    return series.coef[::-1].tolist()


def normal_cdf(xp: Any, x: Array) -> Array:
    """The standard normal distribution function, with a small relative error in its lower tail too."""
    negative = x < 0
    z = xp.where(negative, -x, x) * math.sqrt(0.5)
    t = 2 / (2 + z)
    u = (2 * t - (1 + _TAIL_START)) / (1 - _TAIL_START)
    *higher, constant = _tail_series(11 if dtype_name(x.dtype) in ("float32", *HALVES) else 26)
    newer, older = 0.0, 0.0
    for coefficient in higher:  # Clenshaw's recurrence.
        newer, older = 2 * u * newer - older + coefficient, newer
    tail = t * xp.exp(u * newer - older + constant - z * z) / 2
    return xp.where(negative, tail, 1 - tail)


def logaddexp(xp: Any, x1: Array, x2: Array) -> Array:
    gap = xp.where(x1 == x2, 0, abs(x1 - x2))  # Equal infinities have no difference.
    return xp.maximum(x1, x2) + xp.log1p(xp.exp(-gap))


def sign(xp: Any, x: Array) -> Array:
    one = xp.ones_like(x)
    return xp.where(x > 0, one, xp.where(x < 0, -one, x))


def maximum(xp: Any, x1: Array, x2: Array) -> Array:
    return xp.where(xp.isnan(x1), x1, xp.where(x1 > x2, x1, x2))


def minimum(xp: Any, x1: Array, x2: Array) -> Array:
    return xp.where(xp.isnan(x1), x1, xp.where(x1 < x2, x1, x2))


def _tied(name: str) -> Callable[..., Array]:
    """For a framework's own autodiff. At a tie the value is that of `x2`, and the derivative is shared as asked."""

    def extreme(xp: Any, x1: Array, x2: Array, share: Array) -> Array:
        tie = (x1 == x2) & xp.isfinite(x1)
        gap = xp.where(tie, x1 - x2, xp.zeros_like(share))
        return xp.where(tie, x2 + share * gap, getattr(xp, name)(x1, x2))

    return extreme


def _wraps(rest: Array, divisor: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def remainder(xp: Any, x1: Array, x2: Array) -> Array:
    rest = xp.tape.instruction("fmod", x1, x2)
    return xp.where(_wraps(rest, x2), rest + x2, rest)


def floor_divide(xp: Any, x1: Array, x2: Array) -> Array:
    rest = xp.tape.instruction("fmod", x1, x2)
    if x1.type.startswith("float"):
        quotient = xp.where(x2 == 0, x1 / x2, xp.round((x1 - rest) / x2))
    else:
        quotient = xp.tape.instruction("quotient", x1, x2)
    return xp.where(_wraps(rest, x2), quotient - 1, quotient)


def _shifted(name: str, x1: Array, x2: Array, beyond: Array) -> Array:
    """C leaves a shift past the width undefined."""
    within = (x2 >= 0) & (x2 < 8 * ITEMSIZE[x1.type])
    return x1.tape.xp.where(within, x1.tape.instruction(name, x1, x2), beyond)


def bitwise_left_shift(xp: Any, x1: Array, x2: Array) -> Array:
    return _shifted("shift_left", x1, x2, xp.zeros_like(x1))


def bitwise_right_shift(xp: Any, x1: Array, x2: Array) -> Array:
    return _shifted("shift_right", x1, x2, xp.where(x1 < 0, ~xp.zeros_like(x1), 0))


FOR_ARRAYS: dict[str, Callable[..., Array]] = {
    "chain": chain,
    "normal_cdf": normal_cdf,
    "relu": relu,
    "sigmoid": sigmoid,
    "tied_maximum": _tied("maximum"),
    "tied_minimum": _tied("minimum"),
}
# These leave four operations of C's to the target: `fmod`, `quotient`, `shift_left` and `shift_right`.
FOR_KERNELS: dict[str, Callable[..., Array]] = {
    "chain": chain,
    "bitwise_left_shift": bitwise_left_shift,
    "bitwise_right_shift": bitwise_right_shift,
    "floor_divide": floor_divide,
    "logaddexp": logaddexp,
    "maximum": maximum,
    "minimum": minimum,
    "normal_cdf": normal_cdf,
    "relu": relu,
    "remainder": remainder,
    "sign": sign,
    "tied_maximum": lambda xp, x1, x2, share: xp.maximum(x1, x2),
    "tied_minimum": lambda xp, x1, x2, share: xp.minimum(x1, x2),
}
