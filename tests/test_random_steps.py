"""Random steps with aliases, updates in place, integers and gradient controls, against the plain loop."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from pararnn_xp_conformance.checks.meaning import own_loop
from test_jax_meaning import _clip, _round
from test_torch_meaning import Clip, Round

import pararnn_xp as px

INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
# Each makes a new variable from floats `a`, `b` and integers `i`, `j`. All have 4 features, or broadcast to that.
FLOATS = [
    *("{a}", "{a}[...]", "{a}[..., :]", "xp.reshape({a}, {a}.shape)", "+{a}", "{a} * 1", "xp.flip({a}, axis=-1)"),
    *("xp.astype({a}, {a}.dtype)", "xp.astype({a}, {a}.dtype, copy=False)", "xp.concat([{a}], axis=-1)"),
    *("{a} + {b}", "0.5 * {a} - {b}", "xp.tanh({a} * {b})", "xp.where({i} > 2, {a}, {b})", "xp.clip({a}, -1.0, 1.0)"),
    *("abs({a})", "xp.maximum({a}, {b})", "{a} - xp.max({b}, axis=-1, keepdims=True)", "xp.zeros_like({a})"),
    *("{a} + {i} * 0.1", "{a} + {i} / 7", "{a} + xp.sin({i})", "{a} * ({i} > 1.5)", "{a} + ({i} > {j}) * 0.3"),
    "{a} + xp.sum({i}, axis=-1, keepdims=True) / 64",
]
WHOLE = [
    *("{i}", "{i}[..., :]", "{i} + {j}", "{i} * {j}", "{i} - 3", "{i} // 3", "{i} % 5", "{i} * np.int64(100)"),
    *("{i} & {j}", "{i} + ({j} > 0)", "xp.where({i} > {j}, {i}, 1)", "{i} - xp.sum({j}, axis=-1, keepdims=True)"),
]
UPDATES = [
    *("{a} += {b}", "{a} *= 0.5", "{a} -= {i}", "{a} /= 2", "halve({a})", "{i} += {i}", "{i} *= 3", "{i} //= 2"),
    *("part = {a}[..., :2]; part += {b}[..., 2:]", "low, high = {a}[..., :2], {a}[..., 2:]; low *= 2; high += low"),
    "low, high = {a}[..., :2], {a}[..., 2:]; low -= high; {a} = xp.concat([high, low], axis=-1)",
]
CONTROLS = {
    "torch": ["Round.apply({a})", "Clip.apply({a}) * 1", "{a}.detach() * {b}", "frozen({a}) + {b}"],
    "jax": ["_round({a})", "_clip({a})", "jax.lax.stop_gradient({a}) * {b}"],
    "numpy": [],
}


def halve(value):
    value *= 0.5


def frozen(value):
    with torch.no_grad():
        return value * value


SCOPE = {each.__name__: each for each in (Clip, Round, _clip, _round, frozen, halve, jax)} | {"np": np, "px": px}


def write_step(rng, library):
    floats, integers = ["h", "x"], ["n", "m"]
    lines = ["def step(h, inputs):", "xp, x, n, m = px.namespace(h), *inputs"]
    for at in range(rng.randint(3, 8)):
        names = dict(zip("abij", [*rng.choices(floats, k=2), *rng.choices(integers, k=2)], strict=True))
        kind = rng.choices([FLOATS, WHOLE, UPDATES, CONTROLS[library] or FLOATS], [5, 2, 3, 0.5])[0]
        lines.append(f"v{at} = " * (kind is not UPDATES) + rng.choice(kind).format(**names))
        if kind is not UPDATES:
            (integers if kind is WHOLE else floats).append(f"v{at}")
    lines.append(f"return xp.sin({floats[-1]} / 4) + {rng.choice(floats)} / 4 + {integers[-1]} % 4")
    return "\n    ".join(lines)


def results(library, run, h0, x, n, m):
    """The states, and the gradients of h0 and x."""
    if library == "numpy":
        return [run(h0, (x, n, m))]
    if library == "jax":
        states, pull_back = jax.vjp(
            lambda h0, x: run(h0, (x, jnp.asarray(n), jnp.asarray(m))), *map(jnp.asarray, (h0, x))
        )
        return [states, *pull_back(jnp.cos(states))]
    h0, x = (torch.tensor(array, requires_grad=True) for array in (h0, x))
    states = run(h0, (x, torch.tensor(n), torch.tensor(m)))
    gradients = torch.autograd.grad(states.sin().sum() + 0 * x.sum(), (h0, x), materialize_grads=True)
    return [states.detach(), *gradients]


def compare(library, seed):
    """Returns whether the step got a kernel, or None if it fails in the plain loop too."""
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    source, scope = write_step(rng, library), dict(SCOPE)
    exec(source, scope)
    step, method = scope["step"], rng.choice(["auto", "sequential"])
    # Halves tie often, and the integers overflow the narrow types.
    h0, x = arrays.integers(-2, 3, (2, 4)) / 2, arrays.integers(-2, 3, (2, 5, 4)) / 2
    n, m = (arrays.integers(0, 100, (2, 5, 4)).astype(rng.choice(INTEGERS)) for _ in range(2))
    kernel = []

    def looped(h0, xs):
        xp, rows = px.namespace(h0), iter(range(5))

        def one(h, _):
            t = next(rows)
            return step(h, [xp.concat([each[..., t, :]]) for each in xs])

        return own_loop(one, h0, xs[0])

    def solved(h0, xs):
        kernel.append("cannot be traced" not in str(px.explain(step, h0, xs)))
        return px.solve(step, h0, xs, method=method).states

    try:
        with np.errstate(all="ignore"):
            want = results(library, looped, h0, x, n, m)
    except (TypeError, RuntimeError, OverflowError):
        return None
    for got, wanted in zip(results(library, solved, h0, x, n, m), want, strict=True):
        # The libraries take the sine of a narrow integer in float32 or float16, and that of a wide one is loose.
        tolerance = 2e-3 if "sin(n" in source or "sin(m" in source or "sin(v" in source.rpartition("\n")[0] else 1e-6
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, err_msg=f"seed {seed}:\n{source}")
    return kernel[0]


@pytest.mark.parametrize(("library", "count"), [("numpy", 100), ("torch", 60), ("jax", 20)])
def test_no_step_differs_from_the_loop(library, count):
    with jax.enable_x64(True):
        outcomes = [compare(library, seed) for seed in range(count)]
    assert outcomes.count(True) > 0.4 * count and outcomes.count(False) > 0 and outcomes.count(None) < 0.3 * count
