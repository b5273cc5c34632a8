"""`scan` on models as a textbook writes them, against the libraries that people use for them; and its memory."""

import math
import sys

import numpy as np
import pytest
import scipy.signal
from arch import arch_model
from arch.data import sp500
from scipy.optimize import minimize
from support import python

import pararnn_xp as px

pytestmark = pytest.mark.filterwarnings("error::pararnn_xp.NoKernelWarning")


def garch(variance, r, p):
    omega, alpha, beta = p
    likelihood = -0.5 * (np.log(2 * np.pi) + np.log(variance) + r**2 / variance)
    return omega + alpha * r**2 + beta * variance, likelihood


def test_garch_has_archs_likelihood_and_optimum():
    returns = 100 * sp500.load()["Adj Close"].pct_change().dropna()
    theirs = arch_model(returns, mean="Zero").fit(disp="off")
    before = theirs.model.volatility.backcast(returns.to_numpy())

    def loss(p):
        first = p[0] + (p[1] + p[2]) * before
        (_, likelihoods), pull_back = px.scan_vjp(garch, first, returns, params=tuple(p.tolist()))
        d_first, _, d_params = pull_back(None, -1)
        assert all(type(each) is float for each in d_params)
        return -likelihoods.sum(), d_params + d_first * np.array([1, before, before])

    assert -loss(theirs.params.to_numpy())[0] == pytest.approx(theirs.loglikelihood, rel=1e-12)
    fit = minimize(loss, [0.1, 0.05, 0.8], jac=True, bounds=[(1e-4, 1)] * 3)
    np.testing.assert_allclose(fit.x, theirs.params, rtol=2e-3)


def biquads(delays, x, sections):
    following = []
    for (b0, b1, b2, _, a1, a2), (first, second) in zip(sections, delays, strict=True):
        y = b0 * x + first
        following.append(np.stack([b1 * x - a1 * y + second, b2 * x - a2 * y]))
        x = y
    return np.stack(following), x


@pytest.mark.parametrize("method", ["auto", "shooting", "newton"])
@pytest.mark.parametrize("channels", [(), (2,), (3, 40)])
def test_biquads_match_sosfilt(channels, method):
    rng, sections = np.random.default_rng(0), scipy.signal.butter(4, 0.2, output="sos")
    sound, delays = rng.normal(size=(3000, *channels)), rng.normal(size=(2, 2, *channels))
    with px.explained() as calls:
        found = px.scan(biquads, delays, sound, params=sections, method=method)
    assert calls[0].slots == 4
    for got, want in zip(found[::-1], scipy.signal.sosfilt(sections, sound, axis=0, zi=delays), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


@pytest.mark.parametrize("step_type", [lambda step: step, px.Cell])
def test_numbers_in_params_have_gradients_and_keep_the_arrays_type(step_type):
    step = step_type(lambda h, x, p: ((1 - p["rate"]) * h + p["gain"] * x * p["count"], None))
    xs, p = np.float32([1, 2]), {"rate": 0.25, "gain": np.float32(3), "count": 2, "name": "ewma"}
    (final, _), pull_back = px.scan_vjp(step, np.float32(1), xs, params=p)
    d_init, d_xs, d_params = pull_back(1.0, None)
    assert final == 17.0625 and final.dtype == d_xs.dtype == "float32" and d_init == 0.5625
    assert d_xs.tolist() == [4.5, 6] and d_params == {"rate": -7.5, "gain": 5.5, "count": None, "name": None}


def test_a_gradient_is_finite_where_zero_meets_infinity():
    def step(h, x):
        return h + np.where(x > 0, np.sqrt(x * h), 0.0), None

    d_init, d_xs, _ = px.scan_vjp(step, 1.0, np.array([0.0, -1.0, 4.0]))[1](1, None)
    assert d_init == 2 and d_xs.tolist() == [0, 0, 0.25]


def test_scan_vjp_refuses_what_it_cannot_differentiate():
    xs = np.ones((3, 2))
    with pytest.raises(px.TraceError, match=r"numpy\.sort .*test_scan_models\.py, line"):
        px.scan_vjp(lambda h, x: (np.sort(h + x), None), xs[0], xs)
    with pytest.raises(px.TraceError, match="math"):
        px.scan_vjp(lambda h, x, p: (h * math.exp(p), None), xs[0], xs, params=1.0)
    pull_back = px.scan_vjp(lambda h, x: (h + x, {"a": h}), xs[0], xs)[1]
    with pytest.raises(px.InputError, match=r"d_ys\['a'\] has the shape \(3,\), but needs \(3, 2\)"):
        pull_back(None, {"a": np.ones(3)})
    with pytest.raises(px.InputError, match=r"d_ys must be nested as in ys\['a'\]"):
        pull_back(None, xs)


MEMORY = """
import re, sys
from pathlib import Path
import numpy as np, pararnn_xp as px

library, what = sys.argv[1:]
state = np.random.default_rng(0).normal(size=(10_000, 3))

def lorenz(carry, _):
    xp, (s, total) = px.namespace(carry[0]), carry
    x, y, z = s[:, 0], s[:, 1], s[:, 2]
    s = s + 1e-4 * xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=-1)
    return (s, total + xp.sum(x * x) if "sum" in what else total), None

def run(steps):
    loss = lambda s: sum(part.sum() for part in px.scan(lorenz, (s, 0.0), None, steps)[0])
    if library == "torch":
        import torch
        s = torch.from_numpy(state).requires_grad_("gradient" in what)
        return lambda: torch.autograd.grad(loss(s), s)[0] if s.requires_grad else loss(s)
    if library == "jax":
        import jax
        jax.config.update("jax_enable_x64", True)
        compiled = jax.jit(jax.grad(loss) if "gradient" in what else loss).lower(state).compile()
        return lambda: compiled(state).block_until_ready()
    gradient = lambda: px.scan_vjp(lorenz, (state, 0.0), None, steps)[1]((1, 1), None)[0][0]
    return gradient if "gradient" in what else lambda: loss(state)

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

run(200)()
call = run(10_000)
Path("/proc/self/clear_refs").write_text("5")
before = resident("VmRSS")
assert np.isfinite(np.asarray(call())).all()
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(
    ("what", "megabytes"), [("final", 5), ("sum", 10), ("gradient", 240), ("gradient of a sum", 240)]
)
def test_memory_follows_what_is_asked_for(library, what, megabytes):
    """All the states would take 2,400 MB."""
    # Here glibc fails to reuse the aligned blocks that torch has freed, unless it maps each by itself.
    allocator = {"MALLOC_MMAP_THRESHOLD_": "65536"} if library == "torch" and "sum" in what else {}
    assert float(python("-c", MEMORY, library, what, **allocator).stdout) < megabytes


def test_writing_to_the_results_does_not_change_the_gradient():
    def step(carry, x, p):
        h = np.tanh(p * carry[0] + x)
        return (h, carry[1] + np.sum(h) ** 2), (h, h)

    xs = np.random.default_rng(0).normal(size=(50, 32))
    (carry, ys), pull_back = px.scan_vjp(step, (np.zeros(32), 0.0), xs, params=0.5)
    before = pull_back((1.0, 1.0), (1.0, None))
    assert not np.shares_memory(*ys)
    for array in (*carry, *ys):
        array[...] = 7
    np.testing.assert_equal(pull_back((1.0, 1.0), (1.0, None)), before)


@pytest.mark.parametrize(("shape", "channels", "slots"), [((2000,), 2000, 2), ((2, 6000), 12000, 2)])
@pytest.mark.parametrize("steps", [330, 331])
def test_spiking_neurons_count_in_their_own_lanes(shape, channels, slots, steps):
    def step(carry, x, decay):
        voltage = decay * carry[0] + x
        return (np.where(voltage > 1, 0, voltage), carry[1] + (voltage > 1)), voltage.mean(axis=-1)

    rng = np.random.default_rng(0)
    carry, xs, decay = (np.zeros(shape), np.zeros(shape, int)), rng.normal(size=(steps, *shape)), rng.random(shape[-1])
    with px.explained() as calls:
        found, means = px.scan(step, carry, xs, params=decay)
    assert (calls[0].channels, calls[0].slots) == (channels, slots)
    for x, mean in zip(xs, means, strict=True):
        carry, want = step(carry, x, decay)
        np.testing.assert_allclose(mean, want, atol=1e-13)
    np.testing.assert_equal(found, carry)
