"""Steps that several checks share, with their arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np

import pararnn_xp as px

from .._subject import Subject

Problem = tuple[Callable[..., Any], Any, Any, Any]


def affine(h: Any, x: Any, p: Any) -> Any:
    return x[0] * h + x[1]


def example(dtype: str = "float32") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`a`, `b` and `h0`, whose states are 3, 10 and 41."""
    return np.array([[2], [3], [4]], dtype), np.ones((3, 1), dtype), np.ones(1, dtype)


def column(steps: int, usual: float, others: dict[int, float] | None = None) -> np.ndarray:
    """An input of one feature, which has its `usual` value at all times but these `others`."""
    values = np.full((steps, 1), usual, "float32")
    for time, value in (others or {}).items():
        values[time] = value
    return values


def _pendulum(h: Any, x: Any, p: Any) -> Any:
    xp = px.namespace(h)
    angle, speed = h[..., 0], h[..., 1]
    speed = speed + p["dt"] * (x[..., 0] - p["gravity"] * xp.sin(angle) - speed)
    return xp.stack([angle + p["dt"] * speed, speed], axis=-1)


def _pairs(h: Any, x: Any, p: Any) -> Any:
    """Its channels are neighbouring pairs of features, and its input is shared by all."""
    xp = px.namespace(h)
    even, odd = h[..., 0::2], h[..., 1::2]
    return xp.reshape(xp.stack([xp.tanh(p * odd + x), 0.5 * even - p * odd], axis=-1), h.shape)


def _halves(h: Any, x: Any, p: Any) -> Any:
    xp, half = px.namespace(h), h.shape[-1] // 2
    fast = px.sigmoid(x[..., 1 : half + 1] + p[0, :] * h[..., half:])
    return xp.concat([fast, 0.8 * h[..., half:] + p[1, :] * h[..., :half] * xp.flip(x, axis=-1)[..., :half]], axis=-1)


def _normed(h: Any, x: Any, p: Any) -> Any:
    """Heads, two products in a row, and a layer norm."""
    xp = px.namespace(h)
    heads = xp.reshape(h, (*h.shape[:-1], 2, 1, h.shape[-1] // 2))
    mixed = xp.reshape(heads @ p["heads"], h.shape) + x
    mixed = (mixed - xp.mean(mixed, axis=-1, keepdims=True)) / xp.sqrt(xp.var(mixed, axis=-1, keepdims=True) + 0.1)
    return 0.5 * h + 0.5 * xp.tanh(px.silu(mixed) @ p["out"])


CHANNELWISE = ("para_gru", "para_lstm", "pendulum", "pairs", "halves")
DENSE = ("gru", "lstm", "elman", "normed")


def problem(s: Subject, cell: str, steps: int, dtype: str = "float32", batch: tuple[int, ...] = (3,)) -> Problem:
    def weights(*shape: int) -> np.ndarray:
        return s.uniform(*shape, dtype=dtype)

    def state(width: int) -> np.ndarray:
        return weights(*batch, width)

    def inputs(width: int) -> np.ndarray:
        return s.normal(*batch, steps, width, dtype=dtype)

    def diagonal(*names: str) -> dict[str, np.ndarray]:
        return {name: weights(7) for name in names}

    def dense(gates: int) -> dict[str, np.ndarray]:
        return {"w": weights(3, gates * 18), "u": weights(18, gates * 18) / 2, "c": weights(gates * 18)}

    problems: dict[str, Callable[[], Problem]] = {
        "para_gru": lambda: (px.cells.para_gru, state(7), inputs(21), diagonal("a_z", "a_r", "a_n")),
        "para_lstm": lambda: (
            px.cells.para_lstm,
            (state(7), state(7)),
            inputs(21),
            diagonal("a_f", "a_g", "a_o", "p_f", "p_o"),
        ),
        "pendulum": lambda: (_pendulum, state(2), inputs(1), {"dt": 0.1, "gravity": 2 + weights(*batch)}),
        "pairs": lambda: (_pairs, state(6), inputs(1), weights(*batch, 3)),
        "halves": lambda: (_halves, state(10), inputs(7), weights(2, 5)),
        "gru": lambda: (px.cells.gru, state(18), inputs(3), dense(3)),
        "lstm": lambda: (px.cells.lstm, (state(18), state(18)), inputs(3), dense(4)),
        "elman": lambda: (px.cells.elman, state(18), inputs(3), dense(1)),
        "normed": lambda: (_normed, state(20), inputs(20), {"heads": weights(2, 10, 10), "out": weights(20, 20) / 2}),
    }
    return problems[cell]()
