"""What a step's Python means: updates in place, integer types, effects, randomness and kinks.

These differ between libraries, so the oracle here is the step in a plain loop on the library's own arrays.
"""

import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

import pararnn_xp as px

from .._check import Skip, check
from .._subject import Subject
from . import METHODS, finely

Step = Callable[..., Any]


def own_loop(step: Step, h: Any, xs: Any, *params: Any) -> Any:
    """The states. The step gets copies of the arguments, and each state is copied as it is stored."""
    xp = px.namespace(h)
    h, rows = xp.concat([h]), []
    for t in range(xs.shape[-2]):
        h = step(h, xp.concat([xs[..., t, :]]), *params)
        rows.append(xp.concat([h]))
    return xp.stack(rows, axis=-2)


def _as_the_loop(s: Subject, label: str, step: Step, h0: np.ndarray, xs: np.ndarray, method: str = "auto") -> Any:
    want = s.call(lambda *args: own_loop(step, *args), h0, xs)
    got = s.call(lambda *args: px.solve(step, *args, method=finely(method)).states, h0, xs)
    s.expect_own(label, got, want, 1e-6 * abs(want).max() * (got.dtype.kind == "f"))
    return got


def _through_views(h: Any, x: Any) -> Any:
    position, speed = h[..., :1], h[..., 1:]
    speed += x
    position += speed
    return h


def _in_a_helper(h: Any, x: Any) -> Any:
    def leak(value: Any) -> None:
        value *= 0.5

    new = h + x
    leak(new)
    return new


def _of_disjoint_halves(h: Any, x: Any) -> Any:
    position, speed = h[..., :1], h[..., 1:]
    speed += x - 0.5 * speed
    position *= 0.5
    position += speed
    return px.namespace(h).concat([position, speed], axis=-1)


@check(method=METHODS)
def updates_in_place(s: Subject, method: str) -> None:
    h0, xs = np.zeros(2, "float32"), np.ones((40, 1), "float32")
    for step in (_in_a_helper, _of_disjoint_halves):
        _as_the_loop(s, step.__name__, step, h0, xs, method)
        s.confirm("cannot be traced" not in str(px.explain(step, *s.arrays((h0, xs)))), f"{step.__name__} is traced")
    states = _as_the_loop(s, "through views", _through_views, h0, xs[:3], method)
    s.confirm(states[-1].tolist() == ([0, 0] if s.library_name == "jax" else [6, 3]), "the views write to the state")


@check()
def a_scratch_array(s: Subject) -> None:
    if s.library_name in ("array_api_strict", "jax"):
        raise Skip("the library's arrays cannot be written to, or cannot meet a stand-in")
    pick = s.arrays(np.zeros(2, "float32"))

    def step(h: Any, x: Any) -> Any:
        for at in range(2):
            pick[at] = at + 1
            h = 0.5 * h + pick * x
            pick[at] = 0
        return h

    _as_the_loop(s, "states", step, np.zeros(2, "float32"), s.normal(9, 1))


@check()
def integer_types(s: Subject) -> None:
    if s.library_name == "array_api_strict":
        raise Skip("the standard leaves these open")
    large, time = np.full((2, 4), 10**9, "int32"), np.arange(30)[:, None]

    def total(h: Any, x: Any) -> Any:
        return h + px.namespace(h).sum(x, axis=-1, keepdims=True)

    def phase(h: Any, x: Any) -> Any:
        xp = px.namespace(h)
        return xp.astype(xp.sin(x * 0.1), h.dtype)

    cases: dict[str, tuple[Step, str, np.ndarray]] = {
        "a sum of int32": (total, "float64", large),
        "a sum of int32, in an int32 state": (total, "int32", large),
        "int16 times np.int64": (lambda h, x: h + x * np.int64(1000), "float64", np.full((2, 1), 9000, "int16")),
        "a timestamp against a float": (lambda h, x: h + (x > 1.7e9 + 10), "int64", time + 1_700_000_000),
        "a phase": (phase, "float32", time + 20_000_000),
        "a quotient of int8": (lambda h, x: h + x / (x + 4), "float64", time.astype("int8")),
        "a flag times a number": (lambda h, x: h + (x > 3) * 0.1, "float64", time),
        "a count beside float32": (lambda h, x: 0.5 * h + x, "float32", time),
    }
    for label, (step, dtype, xs) in cases.items():
        states = _as_the_loop(s, label, step, np.zeros(1, dtype), xs)
        s.confirm(states.dtype == dtype or dtype == "int32", f"with {label}, the states have the type of h0")


def _effects(s: Subject) -> dict[str, Callable[[], tuple[Any, ...]]]:
    """By the name of what it changes, a maker of a new step and its params."""

    def counter() -> tuple[Any, ...]:
        count = 0

        def step(h: Any, x: Any) -> Any:
            nonlocal count
            count += 1
            return 0.5 * h + (x if count > 30 else 0 * x)

        return (step,)

    def delay() -> tuple[Any, ...]:
        line = deque(s.arrays([np.zeros(1, "float32")] * 3), maxlen=3)

        def step(h: Any, x: Any) -> Any:
            line.append(x)
            return 0.5 * h + line[0]

        return (step,)

    def rate() -> tuple[Any, ...]:
        def step(h: Any, x: Any, p: Any) -> Any:
            p["rate"] *= 0.9
            return h + p["rate"] * (x - h)

        return step, {"rate": 0.1}

    def gain() -> tuple[Any, ...]:
        gain = s.arrays(np.ones(1, "float32"))

        def step(h: Any, x: Any) -> Any:
            nonlocal gain
            gain *= 0.9
            return h + gain * x

        return (step,)

    def iterator() -> tuple[Any, ...]:
        flags = iter([True] * 35 + [False] * 35)
        return (lambda h, x: h + x if next(flags) else h,)

    return {"count": counter, "line": delay, "rate": rate, "gain": gain, "flags": iterator}


@check(method=METHODS)
def effects(s: Subject, method: str) -> None:
    """A backend whose loop is compiled may refuse them, by name."""
    h0, xs = s.arrays((np.zeros(1, "float32"), np.linspace(1, 2, 40, dtype="float32")[:, None]))
    for name, make in _effects(s).items():
        (step, *params), (same_step, *same_params) = make(), make()
        try:
            got = px.solve(step, h0, xs, *params, method=method).states
        except px.TraceError as error:
            s.confirm(f"`{name}`" in str(error), f"the message {str(error)!r} names {name}")
        else:
            s.expect_own(name, *s.numpy((got, own_loop(same_step, h0, xs, *same_params))))
            s.confirm(params == same_params, "params end as they do in the loop")


@check(source=("random", "numpy"))
def a_biased_coin(s: Subject, source: str) -> None:
    draw, bias = random.Random(0).random if source == "random" else np.random.default_rng(0).random, 1.0
    h0, xs = s.arrays((np.zeros(1, "float32"), np.ones((300, 1), "float32")))

    def step(h: Any, x: Any) -> Any:
        return h + x if draw() < bias else h

    for cell in (step, px.Cell(step)):
        bias = 1.0
        s.expect("a certain coin", s.numpy(px.solve(cell, h0, xs).final), [300])
        bias = 0.95
        for _ in range(5):
            with s.raises(px.TraceError, "random", "xs"):
                px.solve(cell, h0, xs)


@check()
def a_cell_is_never_stale(s: Subject) -> None:
    settings = {"rate": 0.5, "bias": s.arrays(np.zeros(1, "float32"))}
    cell = px.Cell(lambda h, x: settings["rate"] * h + 2 * settings["bias"] + x)
    args = s.arrays((np.ones(1, "float32"), np.zeros((2, 1), "float32")))
    s.expect("at first", s.numpy(px.solve(cell, *args).final), [0.25])
    settings["rate"] = 3.0
    s.expect("with a new number", s.numpy(px.solve(cell, *args).final), [9])
    settings["bias"] = settings["bias"] + 1
    s.expect("with a new array", s.numpy(px.solve(cell, *args).final), [17])


@check()
def a_matrix_beside_a_vector(s: Subject) -> None:
    with s.raises(px.InputError, "h0[0]", "(2,)", "h0[1]", "(2, 2)"):
        px.solve(
            lambda h, x: (h[0], h[1] + px.namespace(x).sum(h[0])),
            *s.arrays(((np.ones(2), np.zeros((2, 2))), np.zeros((1, 1)))),
        )


KINKS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "abs": lambda xp, h, x: abs(h - x),
    "relu": lambda xp, h, x: px.relu(h - x),
    "maximum": lambda xp, h, x: xp.maximum(h, x),
    "minimum": lambda xp, h, x: xp.minimum(h, x),
    "clip to numbers": lambda xp, h, x: xp.clip(h + x, -1.0, 1.0),
    "clip to arrays": lambda xp, h, x: xp.clip(h, x, x + 1),
    "clip before a product": lambda xp, h, x: h + xp.clip(x, 0.0, 1.0) @ xp.broadcast_to(xp.ones_like(x[0, :]), (5, 5)),
    "max": lambda xp, h, x: h - xp.max(h + x, axis=-1, keepdims=True),
    "min before a sum": lambda xp, h, x: h + xp.sum(x * xp.min(x, axis=-1, keepdims=True), axis=-1, keepdims=True),
    "copysign": lambda xp, h, x: xp.copysign(h, x - 0.5),
    "hypot": lambda xp, h, x: xp.hypot(h, x),
    "atan2": lambda xp, h, x: xp.round(h) + xp.atan2(x, xp.round(h)) / 8,
}


@check("gradients", kink=tuple(KINKS))
def gradients_at_kinks(s: Subject, kink: str) -> None:
    """Small integers tie often. Where the library's own gradient is not finite, any will do."""

    def step(h: Any, x: Any) -> Any:
        return KINKS[kink](px.namespace(h), h, x)

    h0, xs = (s.rng.integers(-1, 2, shape).astype("float64") for shape in [(12, 5), (12, 2, 5)])
    cotangent = s.normal(12, 2, 5, dtype="float64")
    want = s.gradients(lambda *args: [own_loop(step, *args)], (h0, xs), [cotangent])
    for method in ("sequential", "newton"):
        got = s.gradients(lambda *args, m=method: [px.solve(step, *args, method=m).states], (h0, xs), [cotangent])
        for label, found, wanted in zip(("h0", "xs"), got, want, strict=True):
            s.expect_own(f"the gradient of {label}", found, np.where(np.isfinite(wanted), wanted, found), 1e-12)
