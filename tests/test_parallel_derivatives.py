"""Derivatives are solved in parallel too. The loop would give the same values, so only each job's status shows it."""

import ctypes

import numpy as np
import pytest
from pararnn_xp_conformance import Check, Subject
from pararnn_xp_conformance._oracle import leaves, tree_map
from pararnn_xp_conformance.checks._cells import problem
from pararnn_xp_numpy import NumpyBackend

import pararnn_xp as px


@pytest.fixture
def statuses(monkeypatch):
    """Of the jobs that torch and JAX hand to the CPU's kernels."""
    seen, fill = [], NumpyBackend.fill

    def recording(backend, job, operands, guess, results):
        fill(backend, job, operands, guess, results)
        seen.append(list((ctypes.c_float * 4).from_address(results[len(job.program.results)])))

    monkeypatch.setattr(NumpyBackend, "fill", recording)
    return seen


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(
    ("cell", "method"),
    [("para_gru", "auto"), ("para_gru", "newton"), ("para_lstm", "shooting"), ("gru", "auto"), ("lstm", "shooting")],
)
def test_the_tangent_and_the_adjoint_keep_the_method(statuses, backend, cell, method):
    s = Subject(backend, Check("statuses", None, {}, (), False))
    step, h0, xs, params = problem(s, cell, 2**18 if method == "auto" else 2**12, batch=(1,))
    if cell == "para_gru":  # One channel, so that `auto` has nothing but time to share out.
        h0, xs, params = tree_map(lambda array: array[..., ::7], (h0, xs, params))
    h0, xs = s.arrays((h0, xs))

    def states(*weights):
        return leaves(px.solve(step, h0, xs, dict(zip(params, weights, strict=True)), method=method).states)[:1]

    weights = s.arrays(list(params.values()))
    (tangent,) = s.numpy(s.library.jvp(states, weights, weights))
    s.gradients(states, params.values(), [np.sign(tangent)])
    assert len(statuses) == 4 and all(passes > 0 and not fell_back for passes, _, _, fell_back in statuses)
