"""The type of a result, as the caller's library gives it. Libraries differ wherever integers meet floats."""

from functools import lru_cache
from importlib import import_module
from typing import Any, Literal

import numpy as np

from .._arrays import compile_time_constant, dtype_name, dtype_named

# An operand, as far as its type goes: a type's name and what kind of value has it. A Python number has the name of
# its class. A "weak" array, which only JAX has, gives way as a number does. In torch, so may one with no axes.
Operand = tuple[str, Literal["array", "no axes", "weak", "number"]]
Promotion = Literal["add", "divide", "exp", "sum", "mean", "astype"]  # An operation promotes as one of these does.

_NUMBERS = {"bool": bool, "int": int, "float": float}
_NAMESPACES = {"cupy": "numpy", "jax": "jax.numpy", "torch": "array_api_compat.torch"}  # CuPy promotes as NumPy does.


def _example(xp: Any, name: str, kind: str) -> Any:
    if kind == "number":
        return _NUMBERS[name](1) if name in _NUMBERS else np.dtype(name).type(1)
    if kind == "weak":
        return 1.0 if "float" in name else 1
    return xp.ones(() if kind == "no axes" else (1,), dtype=dtype_named(xp, name))


@lru_cache(maxsize=4096)
def _ask(library: str, settings: Any, rule: Promotion, operands: tuple[Operand, ...]) -> tuple[str, bool] | None:
    try:
        xp = import_module(_NAMESPACES.get(library, library))
        result, *others = (_example(xp, *operand) for operand in operands)
        result = xp.asarray(result) if all(kind in ("number", "weak") for _, kind in operands) else result
        for other in others:
            result = result / other if rule == "divide" else result + other
        result = getattr(xp, rule)(result) if rule in ("exp", "sum", "mean") else result
    except (AttributeError, ImportError, TypeError, RuntimeError, ValueError):
        return None
    return dtype_name(result.dtype), bool(getattr(result, "weak_type", False))


@compile_time_constant
def result_type(library: str, settings: Any, rule: Promotion, operands: tuple[Operand, ...]) -> tuple[str, bool] | None:
    """The type, and whether it is weak, from trying the rule on tiny arrays. None if the library refuses them."""
    return _ask(library, settings, rule, operands)
