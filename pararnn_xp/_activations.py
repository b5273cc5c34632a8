"""The activations that the Array API standard lacks. Each takes a traced value or any library's array."""

import math

from ._arrays import Array, namespace
from ._graph import portable


def _apply(name: str, x: Array) -> Array:
    xp = namespace(x)
    own = getattr(xp, name, None)  # The tracer has them all, and torch has some.
    return portable.FOR_ARRAYS[name](xp, x) if own is None else own(x)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, without overflow."""
    return _apply("sigmoid", x)


def relu(x: Array) -> Array:
    """`max(x, 0)`. Its derivative at zero is zero."""
    return _apply("relu", x)


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    xp = namespace(x)
    return xp.logaddexp(x, xp.zeros_like(x))


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def gelu(x: Array, *, approximate: bool = False) -> Array:
    """`x` times the standard normal distribution function of `x`, or the usual tanh approximation."""
    if approximate:
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return x * _apply("normal_cdf", x)
