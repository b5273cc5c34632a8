"""The inexact methods against naive versions of their updates, and the windows that bound memory."""

import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import loop

import pararnn_xp as px
from pararnn_xp._solvers import windows

INEXACT = [px.Quasi(), px.Elk(), px.Elk(diagonal=True)]


def elman_problem(width=6, steps=40, batch=(), dtype="float64", gain=0.8):
    rng = np.random.default_rng(0)
    h0, xs, u = (rng.normal(size=shape) for shape in ((*batch, width), (*batch, steps, width), (width, width)))
    return h0.astype(dtype), xs.astype(dtype), {"u": (gain * u / width**0.5).astype(dtype)}


def numerical_jacobian(step, h, x, p):
    return np.stack([step(h + 1e-6 * e, x, p) - step(h - 1e-6 * e, x, p) for e in np.eye(len(h))], 1) / 2e-6


def naive_residuals(step, h0, xs, p, method, updates):
    """Each iterate's largest mismatch, with updates from a textbook Kalman filter. Quasi's has no observations."""
    states, eye, found = np.tile(h0, (len(xs), 1)), np.eye(len(h0)), []
    for _ in range(updates + 1):
        starts = np.vstack([h0, states[:-1]])
        ends = step(starts, xs, p)
        mismatches = np.vstack([(ends - states)[:-1], 0 * h0])  # Nothing starts from the last state.
        found.append(abs(mismatches).max())
        penalty = getattr(method, "penalty", 0) * np.minimum(abs(mismatches) / abs(ends).max(0), 1).mean()
        mean, covariance = 0 * h0, 0 * eye
        for t, x in enumerate(xs):
            a = numerical_jacobian(step, starts[t], x, p)
            a = a * eye if getattr(method, "diagonal", True) else a
            mean, covariance = a @ mean + mismatches[t], a @ covariance @ a.T + eye
            kept = np.linalg.inv(eye + penalty * covariance)
            mean, covariance = kept @ mean, kept @ covariance
            states[t] += mean
    return found


def gated(h, x, p):
    """Slices of one product, in a state of two halves."""
    xp = px.namespace(h)
    gates = h[..., :3] @ p["u"][:3] + x
    cell = px.sigmoid(gates[..., :3]) * h[..., 3:] + xp.tanh(gates[..., 3:])
    return xp.concat([xp.tanh(cell) * px.sigmoid(gates[..., ::2]), cell], axis=-1)


def shuffled(h, x, p):
    """Transposes, flips, broadcasts and a branch, some of which land on the diagonal."""
    xp = px.namespace(h)
    turned = xp.reshape(xp.reshape(h, (*h.shape[:-1], 2, 3)).mT, h.shape)
    mixed = xp.flip(xp.flip(h, axis=-1) @ p["u"], axis=-1)
    return xp.tanh(0.4 * turned + 0.2 * h[..., 2:3] * x + xp.where(x > 0, mixed, xp.roll(h, 1, axis=-1) / 3) + x)


def layered(h, x, p):
    """Two products in a row and a mean, which leave no short way to the diagonal."""
    xp = px.namespace(h)
    inner = xp.tanh(h @ p["u"] + x)
    return 0.3 * h + (inner - xp.mean(inner, axis=-1, keepdims=True)) @ p["u"]


@pytest.mark.parametrize("method", [*INEXACT, px.Elk(penalty=5, window=7), px.Quasi(window=7)], ids=repr)
@pytest.mark.parametrize("step", [px.cells.elman, gated, shuffled, layered])
def test_updates_are_the_textbook_ones(step, method):
    args = elman_problem()
    found = px.diagnose(step, *args, method=method, backend="reference").methods[method.name]
    np.testing.assert_allclose(found.residuals[:4], naive_residuals(step, *args, method, 3), rtol=1e-4, atol=1e-9)
    assert not found.fell_back


def test_the_trust_region_rescues_a_double_well():
    def step(h, x, p):
        return h + 0.1 * (h - h**3) + 0.25 * x

    h0, xs = np.full(1, 0.1), np.random.default_rng(0).normal(size=(1000, 1))
    # The hill between the wells amplifies rounding, so the loop has the last word however well a method converges.
    newton, elk = (
        px.diagnose(step, h0, xs, method=m, backend="reference").methods[m].residuals for m in ("newton", "elk")
    )
    assert min(newton) > 1e-2 and min(elk) < 1e-12
    np.testing.assert_allclose(px.solve(step, h0, xs, method="elk").states, loop(step, h0, xs), atol=1e-12)


@pytest.mark.parametrize("method", INEXACT, ids=repr)
@pytest.mark.parametrize("steps", [0, 1, 2, 3])
def test_the_shortest_sequences(method, steps):
    h0, xs, p = elman_problem(steps=steps, batch=(2,))
    final = px.solve(px.cells.elman, h0, xs, p, method=method, backend="reference").final
    np.testing.assert_allclose(final, loop(px.cells.elman, h0, xs, p)[:, -1] if steps else h0, atol=1e-14)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("window", [1, 8, 13, 39])
def test_windows_leave_newtons_iterates_as_they_are(window, reverse):
    def iterate(window):
        method = px.Newton(max_iters=2, finish=False, window=window)
        options = {"reverse": reverse, "lengths": np.array([40, 23]), "backend": "reference"}
        return px.solve(px.cells.elman, *elman_problem(batch=(2,)), method=method, **options)

    for got, want in zip(iterate(window), iterate(None), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


def test_chaos_is_seen_across_windows_that_are_each_calm():
    def solved(**options):
        return px.solve(lambda h, x, p: 3.9 * h * (1 - h), np.full(1, 0.3, "float32"), None, steps=60, **options)

    exact = solved(method="sequential").states
    assert solved(method=px.Newton(window=4), guess=exact).fell_back


@pytest.mark.parametrize("method", ["newton", "quasi", px.Elk(diagonal=True)], ids=repr)
def test_memory_does_not_grow_by_a_jacobian_for_each_step(method, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 2**19)
    width, peaks = 32, []
    for steps in (8, 150, 450):  # The first fills the caches.
        args = elman_problem(width, steps, dtype="float32", gain=0.1)
        tracemalloc.start()
        solution = px.solve(px.cells.elman, *args, method=method, backend="reference")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert not solution.fell_back
    assert peaks[2] - peaks[1] < 300 * width**2 * 4 / 2
    np.testing.assert_allclose(solution.states, loop(px.cells.elman, *args), atol=1e-6)


@pytest.mark.parametrize("options", [px.Newton, px.Quasi, px.Elk])
def test_only_a_window_that_cannot_fit_is_refused(options):
    h0, p = np.zeros(1024, "float32"), {"u": np.zeros((1024, 1024), "float32")}
    long, wide = (np.broadcast_to(h0, (*shape, 1024)) for shape in ((10**6,), (4096, 2)))
    assert px.explain(px.cells.elman, h0, long, p, method=options()).method == options()
    with pytest.raises(px.LimitError, match=r"1,000 Jacobians of 1024 × 1024.*shorter window"):
        px.solve(px.cells.elman, h0, long, p, method=options(window=1000))
    with pytest.raises(px.LimitError, match=r"4,096 Jacobians of 1024 × 1024.*smaller batch"):
        px.solve(px.cells.elman, h0, wide, p, method=options())


def torch_gradients(solver, step, width):
    h0, xs, p = elman_problem(width, 30, (2,))
    leaves = [torch.tensor(each, requires_grad=True) for each in (h0, xs, p["u"])]
    states = solver(step, *leaves[:2], {"u": leaves[2]})
    return states, *torch.autograd.grad(states.sin().sum(), leaves)


def untraceable(h, x, p):
    return torch.nn.functional.softsign(torch.addmm(x.reshape(-1, 3), h.reshape(-1, 3), p["u"])).reshape(h.shape)


@pytest.mark.parametrize("method", [*INEXACT, px.Newton(window=8), px.Quasi(window=8), px.Elk(window=8)], ids=repr)
@pytest.mark.parametrize(("step", "width"), [(px.cells.elman, 2), (px.cells.elman, 18), (untraceable, 3)])
def test_torch_gradients(step, width, method):
    def solver(*args):
        assert ("cannot be traced" in str(px.explain(*args))) == (step is untraceable)
        solution = px.solve(*args, method=method)
        assert not solution.fell_back
        return solution.states

    want = torch_gradients(lambda *args: loop(*args, stack=torch.stack), step, width)
    torch.testing.assert_close(torch_gradients(solver, step, width), want, atol=1e-11, rtol=0)


def test_windows_of_a_frameworks_bfloat16():
    def solver(step, h0, xs, p, method):
        return px.solve(step, h0.float(), xs.bfloat16(), {"u": p["u"].float()}, method=method).states

    got, want = (
        torch_gradients(partial(solver, method=m), px.cells.elman, 2) for m in (px.Newton(window=8), "sequential")
    )
    torch.testing.assert_close(got, want, atol=2**-7, rtol=2**-7)


@pytest.mark.parametrize("method", [px.Quasi(window=8), px.Elk()], ids=repr)
def test_jax_compiles_the_loops_for_a_step_that_cannot_be_traced(method):
    def step(h, x, p):
        return jnp.tanh(jnp.dot(h, p["u"]) + x)

    h0, xs, p = elman_problem(2, 20, dtype="float32")
    assert "cannot be traced" in str(px.explain(step, jnp.asarray(h0), jnp.asarray(xs), {"u": jnp.asarray(p["u"])}))

    def parallel(h0, xs, p):
        solution = px.solve(step, h0, xs, p, method=method)
        return jnp.sin(solution.states).sum(), solution.fell_back

    def sequential(h0, xs, p):
        return jnp.sin(jax.lax.scan(lambda h, x: (step(h, x, p),) * 2, h0, xs)[1]).sum()

    (value, fell_back), gradient = jax.jit(jax.value_and_grad(parallel, 2, has_aux=True))(h0, xs, p)
    want, wanted_gradient = jax.value_and_grad(sequential, 2)(h0, xs, p)
    assert not fell_back
    np.testing.assert_allclose(value, want, atol=1e-5)
    np.testing.assert_allclose(gradient["u"], wanted_gradient["u"], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        (px.Quasi, "max_iters", 0),
        (px.Quasi, "window", 2.5),
        (px.Elk, "penalty", -1),
        (px.Elk, "penalty", float("nan")),
        (px.Elk, "diagonal", "yes"),
        (px.Elk, "patience", None),
        (px.Newton, "window", 0),
    ],
)
def test_bad_options_are_named(options, name, value):
    with pytest.raises(px.InputError, match=f"{options.__name__}'s {name}"):
        options(**{name: value})
