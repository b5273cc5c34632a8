"""The CUDA kernel for affine cells, which reads its inputs once, run on the CPU."""

import cuda_on_cpu
import numpy as np
import pytest
import torch
from cuda_on_cpu import LAUNCHES, emulating
from pararnn_xp_conformance import _oracle, parametrize_with_checks
from pararnn_xp_conformance.checks._cells import affine, problem
from pararnn_xp_cupy import _grid

import pararnn_xp as px

WIDER = {"float32": "float64"}
HARD_INPUTS = [
    "numerics.counters[auto]",
    "numerics.decay_and_regrowth[auto]",
    "numerics.extreme_scales[auto]",
    "numerics.gates_that_overflow[auto]",
    "numerics.resonant_filter[auto",
]


@pytest.fixture
def for_any_lanes(monkeypatch):
    monkeypatch.setattr(_grid, "SINGLE_PASS_LANES", 0)
    monkeypatch.setattr(cuda_on_cpu, "Device", type("Another", (cuda_on_cpu.Device,), {}))  # It has no launchers yet.
    LAUNCHES.clear()


@parametrize_with_checks("cuda_on_cpu", *HARD_INPUTS)
def test_hard_input(check, for_any_lanes):
    check()
    assert "single_pass" in LAUNCHES


def solves(s, step, *args, **options):
    solution = s.solves(step, *args, method=px.Shooting(), **options)
    assert LAUNCHES[-1] == "single_pass"
    return solution


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", [3, 10])  # Blocks of 16 lanes, and of 32.
def test_it_settles_without_the_loop(batch, reverse):
    with emulating() as s:
        for steps, low, high in [(15, 0, 1), (64, 0, 1), (129, -1, 1), (1000, 0, 1), (1000, 0.99, 1), (2049, 1, 1)]:
            xs = s.uniform(batch, steps, 7, low=low, high=high), s.normal(batch, steps, 7)
            solution = solves(s, affine, s.normal(7), xs, reverse=reverse)
            assert not solution.fell_back and solution.iterations <= 4


def test_the_same_bits_every_time():
    with emulating() as s:
        xs = s.uniform(5, 700, 7, low=0.95, high=1), s.normal(5, 700, 7)
        first, *others = (solves(s, affine, np.zeros(7, "float32"), xs).states for _ in range(3))
    assert all(np.array_equal(first, other) for other in others)


def test_a_state_that_fades_to_nothing_and_one_that_returns():
    with emulating() as s:
        a, b = s.uniform(3, 900, 7, low=0.4, high=0.9), np.zeros((3, 900, 7), "float32")
        a[0, 100:200] = 1 / a[0, :100]
        solves(s, affine, s.normal(7), (a, b))
        assert not solves(s, affine, s.normal(7), (a[1:], b[1:])).fell_back


def test_only_the_block_with_a_nan_runs_the_loop():
    with emulating() as s:
        xs = s.uniform(5, 1200, 7, low=0.9, high=1), s.normal(5, 1200, 7)
        clean = solves(s, affine, np.zeros(7, "float32"), xs)
        xs[1][0, 1000, 1], xs[1][1, 1000, 1] = np.nan, np.inf
        spoilt = solves(s, affine, np.zeros(7, "float32"), xs)
    assert spoilt.fell_back and np.array_equal(spoilt.states[3:], clean.states[3:])


def test_lengths_resets_and_a_guess():
    with emulating() as s:
        xs = s.uniform(3, 500, 7, low=0.9, high=1), s.normal(3, 500, 7)
        options = {"lengths": np.array([500, 77, 0]), "resets": s.normal(3, 500) > 2.5, "guess": s.normal(3, 500, 7)}
        assert not solves(s, affine, s.normal(7), xs, **options).fell_back


@pytest.mark.parametrize(("cell", "mode"), [("para_gru", "vjp"), ("para_lstm", "vjp"), ("para_gru", "jvp")])
def test_derivatives(cell, mode):
    """In float32, against torch's own derivatives of a loop in float64."""

    def solved(xs, *values):
        states = px.solve(step, s.arrays(h0), xs, dict(zip(params, values, strict=True)), method="shooting").states
        return _oracle.leaves(states)[:1]

    def looped(xs, *values):
        h, rows = s.arrays(_oracle.retyped(h0, WIDER)), []
        for x in xs.unbind(-2):
            h = step(h, x, dict(zip(params, values, strict=True)))
            rows.append(_oracle.leaves(h)[0])
        return [torch.stack(rows, -2)]

    with emulating("torch") as s:
        step, h0, xs, params = problem(s, cell, 301)
        xs[..., :7] += 3 if cell == "para_lstm" else -3  # A memory of many chunks.
        args = [xs, *params.values()]
        both = args, [s.normal(3, 301, 7)] if mode == "vjp" else [s.normal(*arg.shape) for arg in args]
        found = getattr(s.library, mode)(solved, *s.arrays(both))
        assert LAUNCHES[-1] == "single_pass"
        wanted = getattr(s.library, mode)(looped, *s.arrays(_oracle.retyped(both, WIDER)))
    for got, want in zip(s.numpy(list(found)), s.numpy(list(wanted)), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=3e-6 * abs(want).max())


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda h, x, p: (h - x) / (2 + x * x), "single_pass"),
        (lambda h, x, p: px.namespace(h).where(x > 0, -h, x), "single_pass"),
        (lambda h, x, p: px.namespace(h).where(h > 0, -h, x), "shooting"),
        (lambda h, x, p: x / h, "shooting"),
        (lambda h, x, p: h * h * x, "shooting"),
        (lambda h, x, p: abs(h) * x, "shooting"),
    ],
)
def test_affine_cells_are_told_by_their_graphs(step, expected):
    found = px.explain(step, np.ones(20, "float32"), np.ones((1000, 20), "float32"), backend="cuda_on_cpu")
    assert f"`{expected}`" in found.kernel
