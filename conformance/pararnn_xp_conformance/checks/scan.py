"""`scan` and `scan_vjp`, on steps whose carries have every kind of shape, against a plain loop in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

import pararnn_xp as px

from .._check import check
from .._oracle import leaves, on_arrays, tree_map
from .._subject import Subject

Scanned = tuple[Callable[..., Any], Any, Any, Any]  # The step, init, xs and params.
Draw = Callable[..., np.ndarray]


def scalars(draw: Draw, steps: int) -> Scanned:
    """A volatility model, with its likelihood summed in the carry."""

    def step(carry: Any, x: Any, p: Any) -> Any:
        variance = 0.1 + p[0] ** 2 * x**2 + p[1] ** 2 * carry[0]
        return (variance, carry[1] - px.namespace(x).log(variance) - x**2 / variance), x / variance

    return step, (np.asarray(abs(draw())), draw()), draw(steps), draw(2)


def matrices(draw: Draw, steps: int) -> Scanned:
    """A Kalman filter on a batch of series, which share one covariance."""

    def step(carry: Any, y: Any, p: Any) -> Any:
        mean, cov = carry["mean"] @ p["f"].T, p["f"] @ carry["cov"] @ p["f"].T + p["q"] @ p["q"].T
        spread, error = p["h"] @ cov @ p["h"] + 1, y - mean @ p["h"]
        gain = cov @ p["h"] / spread
        following = {"cov": cov - gain[:, None] * gain * spread, "mean": mean + error[:, None] * gain}
        return following, (error * error / spread, spread)

    params = {"f": draw(2, 2), "q": draw(2, 2), "h": draw(2)}
    return step, {"cov": np.eye(2, dtype=draw().dtype), "mean": draw(5, 2)}, draw(steps, 5), params


def leading_slots(draw: Draw, steps: int) -> Scanned:
    """Oscillators whose lanes are the last two axes, and whose inputs hold them in another order."""

    def step(state: Any, x: Any, p: Any) -> Any:
        xp = px.namespace(state)
        speed = 0.8 * state[1, ...] - p * xp.sin(state[0, ...]) + x.T
        return xp.stack([0.7 * state[0, ...] + 0.2 * speed, speed]), speed.T

    return step, draw(2, 3, 7), draw(steps, 7, 3), draw(3, 1)


def counted(draw: Draw, steps: int) -> Scanned:
    """Lanes beside a counter that the step reads, a count of events, and a sum over the lanes."""

    def step(carry: Any, x: Any, p: Any) -> Any:
        xp, (h, time, events, loss) = px.namespace(x), carry
        h = xp.tanh(p * h + x + xp.astype(time % 3, h.dtype) / 4)
        return (h, time + 1, events + xp.astype(x > 0, events.dtype), loss + xp.sum(h * h)), (xp.mean(h), time)

    return step, (draw(20), np.array(1, "int32"), np.zeros(20, "int32"), draw()), draw(steps, 20), draw(20)


def recurrent(draw: Draw, steps: int) -> Scanned:
    """A dense cell on a batch, with a projection on each side."""

    def step(h: Any, x: Any, p: Any) -> Any:
        h = px.namespace(h).tanh(h @ p["u"] / 2 + x @ p["w"])
        return h, [h @ p["w"].T, h]

    return step, draw(3, 10), draw(steps, 3, 4), {"u": draw(10, 10), "w": draw(4, 10)}


def mapped(draw: Draw, steps: int) -> Scanned:
    """Outputs that do not depend on the carry, and one carry that never changes."""

    def step(carry: Any, x: Any, p: Any) -> Any:
        return (carry[0] * p + x[0, 0], carry[1]), (x @ x.T * p, p, carry[1])

    return step, (draw(), draw(4)), draw(steps, 2, 3), draw()


CASES = {case.__name__: case for case in (scalars, matrices, leading_slots, counted, recurrent, mapped)}


def _case(s: Subject, name: str, steps: int, dtype: str) -> Scanned:
    return CASES[name](lambda *shape: np.asarray(s.uniform(*shape, dtype=dtype)), steps)


def _loop(step: Any, args: Any, reverse: bool) -> tuple[Any, Any]:
    (carry, xs, params), ys = args, []
    for x in xs[::-1] if reverse else xs:
        carry, y = step(carry, x, params)
        ys.append(leaves(y))
    return [np.asarray(leaf) for leaf in leaves(carry)], [
        np.stack(each[::-1] if reverse else each) for each in zip(*ys, strict=True)
    ]


def _compare(s: Subject, name: str, steps: int, dtype: str, method: Any, reverse: bool, around: Any = None) -> None:
    step, *args = _case(s, name, steps, dtype)

    def scanned(init: Any, xs: Any, params: Any) -> Any:
        return px.scan(step, init, xs, reverse=reverse, params=params, method=method)

    got = leaves(s.call(around(scanned) if around else scanned, *args))
    wide = on_arrays(lambda x: x.astype("float64") if x.dtype.kind == "f" else x, args)
    for at, (found, want) in enumerate(zip(got, leaves(_loop(step, wide, reverse)), strict=True)):
        s.confirm(found.dtype == (dtype if want.dtype.kind == "f" else want.dtype), f"result {at} keeps its type")
        allowed = 64 * np.finfo(dtype).eps * (1 + abs(want).max()) if want.dtype.kind == "f" else 0
        s.expect(f"result {at}", found, want, allowed)


@check(case=list(CASES), direction=["forward", "reverse"])
def values(s: Subject, case: str, direction: str) -> None:
    _compare(s, case, 23, "float32", "auto", direction == "reverse")


@check("float64", method=["shooting", "newton", "quasi", "elk"], case=["scalars", "counted", "recurrent"])
def methods(s: Subject, method: str, case: str) -> None:
    """A counter or a running sum beside the state stops none of them."""
    with px.explained() as calls:
        _compare(s, case, 150, "float64", px.Shooting(chunk=32) if method == "shooting" else method, method == "elk")
    s.confirm([call.method.name for call in calls] == [method], f"{method} runs")


@check("compile", case=["matrices", "counted"])
def compiled(s: Subject, case: str) -> None:
    _compare(s, case, 23, "float32", "auto", False, s.library.compile)


@check(case=list(CASES))
def no_steps(s: Subject, case: str) -> None:
    step, init, xs, params = _case(s, case, 1, "float32")
    carry, ys = s.call(lambda *args: px.scan(step, *args[:2], params=args[2]), init, xs[:0], params)
    for found, want in zip(leaves(carry), leaves(init), strict=True):
        s.expect("the carry", found, want)
    shapes = [(0, *y.shape[1:]) for y in _loop(step, (init, xs, params), False)[1]]
    s.confirm([y.shape for y in leaves(ys)] == shapes, f"ys have the shapes {shapes}")


def _gradient_problem(s: Subject, case: str) -> tuple[Callable[..., Any], Callable[..., Any], dict[str, np.ndarray]]:
    """The step, its arguments as a function of the floating ones, and those."""
    step, *args = _case(s, case, 70, "float64")

    def rebuilt(values: Any, convert: Any) -> Any:
        given = iter(values)
        return on_arrays(lambda x: next(given) if x.dtype == "float64" else convert(x), args)

    return step, rebuilt, {f"argument {at}": x for at, x in enumerate(leaves(args)) if x.dtype == "float64"}


def _floats(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if leaf is not None and "float" in str(leaf.dtype)]


@check("gradients", "float64", case=list(CASES), method=["auto", "shooting"])
def gradients(s: Subject, case: str, method: str) -> None:
    (step, rebuilt, named), reverse = _gradient_problem(s, case), method == "auto"

    def scanned(*values: Any) -> Any:
        init, xs, params = rebuilt(values, s.library.array)
        return _floats(px.scan(step, init, xs, reverse=reverse, params=params, method=method))

    s.differentiates(scanned, lambda *values: _floats(_loop(step, rebuilt(values, np.asarray), reverse)), **named)


@check("float64", case=list(CASES), method=["auto", "shooting"])
def gradients_without_a_framework(s: Subject, case: str, method: str) -> None:
    (step, rebuilt, named), reverse = _gradient_problem(s, case), method == "shooting"

    def pulled(function: Any, values: Any, weights: Any) -> Any:
        init, xs, params = rebuilt(s.arrays(list(values)), s.library.array)
        results, pull_back = px.scan_vjp(step, init, xs, reverse=reverse, params=params, method=method)
        seeds = iter(s.arrays(list(weights)))
        found = pull_back(*tree_map(lambda y: next(seeds) if "float" in str(y.dtype) else None, results))
        return s.numpy(_floats(found))

    s.differentiates(None, lambda *values: _floats(_loop(step, rebuilt(values, np.asarray), reverse)), pulled, **named)
