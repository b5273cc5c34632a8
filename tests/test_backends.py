"""Choosing a backend, and converting to it."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import gru_problem, loop

import pararnn_xp as px

H0, XS, PARAMS = gru_problem(dtype="float32")
WANT = loop(px.cells.para_gru, H0, XS, PARAMS)
LIBRARIES = {"numpy": np.asarray, "torch": torch.tensor, "jax": jnp.asarray}


def chosen(**options):
    return px.explain(px.cells.para_gru, H0, XS, PARAMS, **options).backend


@pytest.mark.parametrize("backend", ["reference", *LIBRARIES])
@pytest.mark.parametrize("library", LIBRARIES)
def test_any_backend_returns_the_callers_kind_of_array(library, backend):
    h0, xs, params = jax.tree.map(LIBRARIES[library], (H0, XS, PARAMS))
    solution = px.solve(lambda h, x, p: px.cells.para_gru(h, x, params), h0, xs, backend=backend)
    assert {type(solution.states), type(solution.final), type(solution.status)} == {type(xs)}
    np.testing.assert_allclose(solution.states, WANT, atol=1e-6)
    assert type(px.parallel_scan(xs, xs, backend=backend)) is type(xs)


def test_bfloat16_crosses_between_libraries():
    xs = torch.tensor(XS).bfloat16()
    for backend in ("numpy", "jax"):
        assert torch.equal(px.parallel_scan(0.5, xs, backend=backend), px.parallel_scan(0.5, xs))


def test_the_argument_beats_the_context_which_beats_the_environment(monkeypatch):
    assert chosen() == "numpy"
    monkeypatch.setenv("PARARNN_XP_BACKEND", "reference")
    assert chosen() == "reference"
    with px.use_backend("torch"):
        assert (chosen(), chosen(backend="jax")) == ("torch", "jax")
    assert chosen() == "reference"


def test_the_context_belongs_to_its_thread():
    seen = []
    with px.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(chosen()))
        thread.start()
        thread.join()
    assert seen == ["numpy"]


def test_a_missing_backend_raises():
    with pytest.raises(px.BackendError, match=r"'nope' is not available.*numpy"):
        chosen(backend="nope")


@pytest.mark.parametrize("backend", ["numpy", "reference"])
def test_a_backend_that_would_cut_a_gradient_raises(backend):
    with pytest.raises(px.BackendError, match="gradient"):
        px.parallel_scan(0.5, torch.tensor(XS, requires_grad=True), backend=backend)
    with pytest.raises(px.BackendError, match="gradient"):
        jax.grad(lambda xs: px.parallel_scan(0.5, xs, backend=backend).sum())(jnp.asarray(XS))


def test_jax_does_not_round_float64_silently():
    with pytest.raises(px.BackendError, match="jax_enable_x64"):
        px.parallel_scan(0.5, XS.astype(float), backend="jax")


def test_a_named_backend_needs_nothing_of_the_environments(monkeypatch):
    monkeypatch.setenv("PARARNN_XP_BACKEND", "missing")
    ones = np.ones((3, 1))
    assert px.parallel_scan(1.0, ones, backend="numpy")[-1] == 3
    assert px.solve(lambda h, x: h + x, ones[0], ones, backend="numpy").converged
