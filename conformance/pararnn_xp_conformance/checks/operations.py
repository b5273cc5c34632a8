"""Each operation that the tracer knows, and its derivative. Many share a cell, each with a part of its state."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import pararnn_xp as px

from .._check import Skip, check
from .._oracle import ROUNDING, slope
from .._subject import FINITE_DIFFERENCES, Subject

Operation = Callable[[Any, Any, Any], Any]  # (xp, h, x)
DTYPES = ("float32", "float64")


def _unary(names: str) -> dict[str, Operation]:
    return {name: lambda xp, h, x, name=name: getattr(xp, name)(h) for name in names.split()}  # type: ignore[misc]


def _binary(names: str) -> dict[str, Operation]:
    """Each twice, with the state as either argument."""
    table: dict[str, Any] = {}
    for name in names.split():
        table[name] = lambda xp, h, x, name=name: xp.astype(getattr(xp, name)(h, x), h.dtype)
        table[f"{name}, reflected"] = lambda xp, h, x, name=name: xp.astype(getattr(xp, name)(x, h), h.dtype)
    return table


def _integers(xp: Any, value: Any) -> Any:
    return xp.astype(xp.floor(value * 8), xp.int32)


def _on_integers(names: str) -> dict[str, Operation]:
    def operation(name: str) -> Operation:
        return lambda xp, h, x: xp.astype(getattr(xp, name)(_integers(xp, h), abs(_integers(xp, x)) % 5 + 1), h.dtype)

    return {f"{name} of integers": operation(name) for name in names.split()}


def _reduction(name: str) -> Operation:
    return lambda xp, h, x: xp.broadcast_to(
        xp.astype(getattr(xp, name)(h * x, axis=-1, keepdims=True), h.dtype), h.shape
    )


def _flag(test: Callable[[Any, Any, Any], Any]) -> Operation:
    return lambda xp, h, x: xp.astype(test(xp, h, x), h.dtype)


# Each group has the range that its arguments are drawn from.
GROUPS: dict[str, tuple[float, float, dict[str, Operation]]] = {
    "smooth": (-3, 3, _unary("exp expm1 sin cos tan atan sinh cosh tanh asinh negative positive square")),
    "positive": (
        0.05,
        4,
        _unary("log log1p log2 log10 sqrt reciprocal")
        | _binary("pow")
        | {
            "acosh": lambda xp, h, x: xp.acosh(1 + h),
            "cube": lambda xp, h, x: h**3,
            "inverse square": lambda xp, h, x: h**-2,
        },
    ),
    "bounded": (-0.9, 0.9, _unary("asin acos atanh") | _binary("atan2 hypot logaddexp copysign nextafter")),
    "arithmetic": (-3, 3, _binary("add subtract multiply divide maximum minimum remainder")),
    "rounding": (
        -3,
        3,
        _unary("abs sign floor ceil trunc round")
        | _binary("floor_divide")
        | {
            "clip": lambda xp, h, x: xp.clip(h, -1.0, 2.0),
            "where": lambda xp, h, x: xp.where(x > 0, h, 2 * x),
            "astype": lambda xp, h, x: xp.astype(xp.astype(h, xp.float64), h.dtype),
        },
    ),
    "comparisons": (-3, 3, _binary("less less_equal greater greater_equal equal not_equal")),
    "logic": (
        -3,
        3,
        {
            **{name: _flag(operation) for name, operation in _unary("isnan isinf isfinite signbit").items()},
            "logical_and": _flag(lambda xp, h, x: xp.logical_and(h > 0, x > 0)),
            "logical_or": _flag(lambda xp, h, x: xp.logical_or(h > 0, x > 0)),
            "logical_xor": _flag(lambda xp, h, x: xp.logical_xor(h > 0, x > 0)),
            "logical_not": _flag(lambda xp, h, x: xp.logical_not(h > 0)),
        },
    ),
    "integers": (
        -3,
        3,
        {
            **_on_integers("add multiply floor_divide remainder maximum bitwise_and bitwise_or bitwise_xor"),
            **_on_integers("bitwise_left_shift bitwise_right_shift"),
            "bitwise_invert": _flag(lambda xp, h, x: ~_integers(xp, h)),
            "sign of integers": _flag(lambda xp, h, x: xp.sign(-_integers(xp, h))),
        },
    ),
    "activations": (
        -3,
        3,
        {
            **{f.__name__: lambda xp, h, x, f=f: f(h) for f in (px.sigmoid, px.softplus, px.silu, px.relu, px.gelu)},
            "approximate gelu": lambda xp, h, x: px.gelu(h, approximate=True),
        },
    ),
    "features": (
        0.5,
        2,
        {
            **{name: _reduction(name) for name in ("sum", "mean", "prod", "max", "min")},
            "any and all": lambda xp, h, x: xp.where(
                xp.any(h > 1.8, axis=-1, keepdims=True) ^ xp.all(x > 0.7, axis=-1, keepdims=True), h, x
            ),
            "flip": lambda xp, h, x: xp.flip(h, axis=-1),
            "roll": lambda xp, h, x: xp.roll(h, 1, axis=-1),
            "concat": lambda xp, h, x: xp.concat([h[..., 1::2], x[..., :1], h[..., 2:3]], axis=-1),
            "stack": lambda xp, h, x: xp.stack(xp.unstack(h, axis=-1)[::-1], axis=-1),
            "transpose": lambda xp, h, x: xp.reshape(xp.matrix_transpose(xp.reshape(h, (-1, 2, 2))), h.shape),
            "matmul": lambda xp, h, x: xp.reshape(xp.reshape(h, (-1, 2, 2)) @ xp.reshape(h + x, (-1, 2, 2)), h.shape),
            "vecdot": lambda xp, h, x: xp.vecdot(h, x)[..., None] * h,
        },
    ),
}
# The activations are the library's own, so they need an oracle that is not.
_erfc = np.vectorize(math.erfc)
TRUTH: dict[str, Operation] = {
    "sigmoid": lambda xp, h, x: 1 / (1 + np.exp(-h)),
    "softplus": lambda xp, h, x: np.log1p(np.exp(h)),
    "silu": lambda xp, h, x: h / (1 + np.exp(-h)),
    "relu": lambda xp, h, x: np.maximum(h, 0),
    "gelu": lambda xp, h, x: h * _erfc(-h.astype(float) / math.sqrt(2)) / 2,
    "approximate gelu": lambda xp, h, x: h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2,
}


def _packed(table: dict[str, Operation]) -> Callable[..., Any]:
    return lambda h, x, p: {name: operation(px.namespace(x), h[name], x) for name, operation in table.items()}


def _arguments(s: Subject, group: str, dtype: str) -> tuple[dict[str, Operation], np.ndarray, np.ndarray]:
    low, high, table = GROUPS[group]
    h, x = (s.uniform(24, 4, low=low, high=high, dtype=dtype) for _ in range(2))
    return table, np.where(abs(h) < 0.2, h + 0.5, h) if low < 0 else h, x  # As a divisor, it stays clear of zero.


def _once(s: Subject, table: dict[str, Operation], h: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
    args = s.arrays((dict.fromkeys(table, h), x[..., None, :]))
    s.confirm("cannot be traced" not in str(px.explain(_packed(table), *args)), "every operation is traced")
    return s.numpy(px.solve(_packed(table), *args, method="sequential").final)


@check(group=tuple(GROUPS), dtype=DTYPES)
def values(s: Subject, group: str, dtype: str) -> None:
    table, h, x = _arguments(s, group, dtype)
    x[0] = h[0] if group == "comparisons" else x[0]
    for name, got in _once(s, table, h, x).items():
        operation = TRUTH.get(name, table[name])
        same, wide = operation(np, h, x), operation(np, h.astype(np.longdouble), x.astype(np.longdouble))
        if "nextafter" in name:
            s.expect(name, got, same)
        else:  # The contract, with the rows for time.
            s.expect(name, got, wide, 10 * np.maximum(abs(same - wide), ROUNDING[dtype] * abs(wide)).max(0))


@check(group=("smooth", "positive", "arithmetic", "rounding", "comparisons", "logic"), dtype=DTYPES)
def special_values(s: Subject, group: str, dtype: str) -> None:
    table = GROUPS[group][2]
    special = np.array([0, 1, -1, 0.5, -2, 2.5, np.inf, -np.inf, np.nan], dtype)
    h, x = np.meshgrid(special, special)
    for name, got in _once(s, table, h, x).items():
        with np.errstate(all="ignore"):
            want = table[name](np, h, x)
        if "floor_divide" in name or "remainder" in name:  # The standard leaves infinite operands open.
            got, want = (np.where(np.isinf(h) | np.isinf(x), 0, each) for each in (got, want))
        s.expect(name, got, want, 10 * ROUNDING[dtype] * np.nan_to_num(abs(want), posinf=0))


@check(group=tuple(GROUPS))
def derivatives(s: Subject, group: str) -> None:
    table, h, x = _arguments(s, group, "float64")
    state, direction = dict.fromkeys(table, h), s.normal(*h.shape, dtype="float64")

    def after(value: np.ndarray) -> dict[str, np.ndarray]:
        return dict.fromkeys(table, value[:, None])

    linear = px.linearize(_packed(table), *s.arrays((state, x[:, None], None, after(h))))
    jacobians, seed = s.numpy(linear.jacobians), s.call(linear.pack, after(direction))
    blocks = jacobians.a.reshape(24, 1, -1, *jacobians.a.shape[-2:])
    pushed = s.call(linear.unpack, (blocks @ seed.reshape(24, 1, -1, blocks.shape[-1], 1)).reshape(seed.shape))
    for name, operation in table.items():
        operation = TRUTH.get(name, operation)
        want = slope(lambda size, f=operation: f(np, h + size * direction, x))  # type: ignore[misc]
        s.expect(name, pushed[name][:, 0], want, 10 * FINITE_DIFFERENCES * (1 + abs(want)))


@check("gradients", group=("smooth", "positive", "bounded", "arithmetic", "rounding", "activations", "features"))
def gradients(s: Subject, group: str) -> None:
    table, h, x = _arguments(s, group, "float64")
    table = {name: operation for name, operation in table.items() if name != "tan"} if group == "smooth" else table
    s.solves_with_gradients(_packed(table), dict.fromkeys(table, h[:3]), x[:3, None], method="sequential")


@check()
def kinks(s: Subject) -> None:
    """With no autodiff to follow, `abs` and `relu` have slope 0, and a tie is shared equally."""
    if s.capabilities.gradients:
        raise Skip("the backend follows its library's own derivatives")
    table: dict[str, Operation] = {
        "abs": lambda xp, h, x: abs(h),
        "relu": lambda xp, h, x: px.relu(h),
        "maximum": lambda xp, h, x: xp.maximum(h, x),
        "clip": lambda xp, h, x: xp.clip(h, 0.0, 1.0),
        "softplus": lambda xp, h, x: px.softplus(h),
    }
    zeros = np.zeros((1, 1))
    linear = px.linearize(
        _packed(table), *s.arrays((dict.fromkeys(table, zeros[0]), zeros, None, dict.fromkeys(table, zeros)))
    )
    s.expect("slopes", np.diag(s.numpy(linear.jacobians.a)[0]), [0, 0, 0.5, 0.5, 0.5])


@check(dtype=DTYPES)
def the_lower_tail_of_sigmoid(s: Subject, dtype: str) -> None:
    """Each channel stays far down it, and is judged by its own size."""
    xs = (s.uniform(50, 4) + np.array([-8, -20, -30, -60])).astype(dtype)
    s.solves(lambda h, x, p: 0.5 * h + px.sigmoid(x), 0 * xs[0], xs, method="sequential")
    if s.library_name != "jax":  # XLA flushes subnormal numbers to zero, in the user's loop too.
        xs = s.uniform(50, 4, low=-89, high=-87, dtype=dtype)
        s.solves(lambda h, x, p: px.namespace(x).log(px.sigmoid(x)), 0 * xs[0], xs, method="sequential")


@check(kind=("int16", "int32", "int64"))
def integers_wrap(s: Subject, kind: str) -> None:
    """A C compiler may assume that they never overflow, and simplify each of these."""
    top = np.iinfo(kind).max
    table: dict[str, Operation] = {
        "the size of a square": lambda xp, h, x: abs(x * x),
        "a sum that is less than its term": lambda xp, h, x: xp.astype(x + int(top // 2 + 1) < x, x.dtype),
        "a difference": lambda xp, h, x: xp.astype(x - 2 > x, x.dtype),
        "a negated number": lambda xp, h, x: xp.astype((x < 0) & (-x < 0), x.dtype),
        "a shift": lambda xp, h, x: (x << 3) >> 3,
    }
    x = np.array([[top, -top - 1, top // 2 + 5, 3 * int(top**0.5) // 2 - 9, -7]], kind)
    for name, got in _once(s, table, 0 * x, x).items():
        s.expect(name, got, table[name](np, x, x))
