"""A call that is worked out once gives, each time after, what a fresh one would."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pararnn_xp_numpy import NumpyBackend, _replay
from pararnn_xp_torch import TorchBackend
from support import gru_problem, loop
from torch.fx.experimental.proxy_tensor import make_fx

import pararnn_xp as px
from pararnn_xp._runtime import registry


def calls_in(function):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


def leaky(h, x, p):
    return p["rate"] * h + x * p["gain"] * 2


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_each_change_to_the_arguments_is_seen(convert):
    rng, cell = np.random.default_rng(0), px.Cell(leaky)
    for _ in range(400):
        dtype, steps, reverse = rng.choice(["float32", "float64"]), rng.choice([2, 3]), bool(rng.integers(2))
        xs = rng.normal(size=(3, 3, 6)).astype(dtype)
        xs = [xs[..., :3], xs[..., ::2], xs[..., 3:].mT][rng.integers(3)][:, :steps]
        h0 = rng.normal(size=3).astype(dtype)
        p = {"rate": [h0, h0 / 2][rng.integers(2)], "gain": [rng.random(), int(rng.integers(9))][rng.integers(2)]}
        given = {"rate": convert(p["rate"]), "gain": p["gain"]}
        first = given["rate"] if p["rate"] is h0 else convert(h0)
        states = px.solve(cell, first, convert(xs), given, reverse=reverse).states
        order = slice(None, None, -1 if reverse else 1)
        np.testing.assert_allclose(states, loop(leaky, h0, xs[:, order], p)[:, order], rtol=1e-5, atol=1e-5)
    assert cell.executables


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("method", "most"), [("auto", 45), (px.Shooting(chunk=200), 90)])
def test_a_later_call_runs_little_python(convert, method, most):
    (h0, xs, params), cell = gru_problem(1, 400, 4), px.Cell(px.cells.para_gru)
    args = convert(h0), convert(xs), {name: convert(value) for name, value in params.items()}
    assert [calls_in(lambda: px.solve(cell, *args, method=method)) for _ in range(4)][-1] < most


def test_what_the_step_closes_over_and_the_chosen_backend_still_count(monkeypatch):
    gain, ones = [1.0], np.ones((2, 1))
    cell = px.Cell(lambda h, x: h + gain[0] * x)
    assert [px.solve(cell, ones[0], ones).final for _ in range(2)] == [3, 3]
    gain[0] = 2.0
    assert px.solve(cell, ones[0], ones).final == 5
    with pytest.raises(px.InputError, match="steps"):
        px.solve(cell, ones[0], ones, steps=2.0)
    monkeypatch.setenv("PARARNN_XP_BACKEND", "missing")
    with pytest.raises(px.BackendError, match="missing"):
        px.solve(cell, ones[0], ones)


def test_no_array_is_kept_and_no_result_is_shared():
    args, cell = gru_problem(1, 300), px.Cell(px.cells.para_gru)
    first, second = [px.solve(cell, *args, method=px.Shooting(chunk=64)) for _ in range(4)][2:]
    assert not any(map(np.shares_memory, first, second))
    kept = [weakref.ref(array) for array in (args[0], args[1], first.states, second.final)]
    del args, first, second
    gc.collect()
    assert [each() for each in kept] == [None] * 4


def test_torch_still_sees_the_operator_wherever_it_looks():
    cell, h0, xs = px.Cell(lambda h, x: h * x), torch.ones(1), torch.full((3, 1), 2.0)

    def final(xs):
        return px.solve(cell, h0, xs).final

    assert [final(xs) for _ in range(2)] == [8, 8]
    assert torch.vmap(final)(torch.stack([xs, -xs])).tolist() == [[8], [-8]]
    assert torch.func.grad(lambda xs: final(xs).sum())(xs).tolist() == [[4]] * 3
    assert make_fx(final)(xs)(xs + 1) == 27
    assert final(torch.complex(xs, xs).conj().imag.contiguous()._neg_view()) == 8
    with torch.autograd.forward_ad.dual_level():
        assert torch.autograd.forward_ad.unpack_dual(final(torch.autograd.forward_ad.make_dual(xs, xs))).tangent == 24
    with torch.no_grad():
        assert not any(final(xs.requires_grad_()).requires_grad for _ in range(2))
    assert final(xs).requires_grad


@pytest.mark.parametrize("library", [np, torch])
def test_an_override_of_run_is_never_bypassed(monkeypatch, library):
    class Doubling(NumpyBackend if library is np else TorchBackend):
        def run(self, job, operands, guess=(), outputs=None):
            return super().run(job, [2 * operands[0], *operands[1:]], guess, outputs)

    load, cell, ones = registry._load, px.Cell(lambda h, x: h * x), library.ones((2, 1))
    monkeypatch.setattr(registry, "_load", lambda name: Doubling if name == library.__name__ else load(name))
    assert [px.solve(cell, ones[0], ones).final for _ in range(3)] == [2, 2, 2]
    if library is torch:
        assert torch.compile(lambda: px.solve(cell, ones[0], ones).final, fullgraph=True, backend="aot_eager")() == 2


def drawn(name, seed):
    """Of one signature, but with any memory from none to chaos, so that solves take many different branches."""
    rng, width = np.random.default_rng(seed), 12 if name == "gru" else 3
    h0, xs, params = gru_problem(2, 1300, width, "float32")
    xs = rng.normal(size=xs.shape).astype("float32")
    xs[..., : 2 * width] += rng.uniform(0, 8) * (1 if name == "gru" else -1)
    xs[0, 700] = [0, 0, np.nan][seed % 3]
    params = {"u": rng.normal(size=(width, 3 * width)).astype("float32") / 8} if name == "gru" else params
    return h0, xs, {key: value * np.float32(rng.choice([1, 8])) for key, value in params.items()}


@pytest.mark.parametrize("budget", [2**15, 2**26])
@pytest.mark.parametrize("trial", [False, True])
@pytest.mark.parametrize("name", ["para_gru", "gru"])
def test_a_replayed_solve_has_the_bits_of_the_solver_itself(monkeypatch, name, trial, budget):
    method, step = px.Shooting(300, 20 + budget.bit_length(), 2, trial), getattr(px.cells, name)
    monkeypatch.setattr(_replay, "MAX_BYTES", -1)
    wanted = [px.solve(step, *drawn(name, seed), method=method) for seed in range(24)]
    monkeypatch.setattr(_replay, "MAX_BYTES", budget)
    with ThreadPoolExecutor(3) as pool:
        for run in (map, map, pool.map):
            found = run(lambda seed: px.solve(step, *drawn(name, seed), method=method), range(24))
            np.testing.assert_equal(list(found), wanted)
    assert len({tuple(each.status[[0, 3]]) for each in wanted}) > (1 if trial else 2)


def test_replayed_gradients_match_the_loops():
    cell = px.Cell(px.cells.para_gru)
    for seed in (0, 1, 3, 4, 6):
        h0, xs, params = drawn("para_gru", seed)
        params = {key: torch.tensor(value / 8.0).double().requires_grad_() for key, value in params.items()}
        args = torch.tensor(h0).double(), torch.tensor(xs).double(), params
        both = px.solve(cell, *args, method=px.Shooting(300)).states, loop(cell, *args, stack=torch.stack)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), list(params.values())) for each in both))
