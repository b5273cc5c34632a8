"""The front end: tracing, planning, `Cell`, `explain`, and what bad arguments get."""

import collections
import math
import pickle
import random

import array_api_strict
import numpy as np
import pytest
from pararnn_xp_numpy import _jit
from scipy import special
from support import gru_problem, loop

import pararnn_xp as px

RNG = np.random.default_rng(0)
H0, XS = RNG.normal(size=(2, 6)), RNG.normal(size=(2, 9, 6))
MATRIX = RNG.normal(size=(6, 6)) / 6


@pytest.mark.parametrize(
    ("step", "channels", "slots"),
    [
        (lambda h, x, p: np.tanh(h) * x + x @ MATRIX, 6, 1),
        (lambda h, x, p: np.concatenate(np.split(h, 2, axis=-1)[::-1], axis=-1) + x, 3, 2),
        (lambda h, x, p: np.stack([h[..., 1::2], h[..., ::2]], -1).reshape(h.shape) + x, 3, 2),
        (lambda h, x, p: (h.reshape(-1, 2, 1, 3) @ MATRIX[:3, :3]).reshape(h.shape) + x, 2, 3),
        (lambda h, x, p: special.expit(h.reshape(-1, 2, 3)).reshape(h.shape) + x.sum(-1, keepdims=True), 6, 1),
        (lambda h, x, p: h * 0.5 + x - np.mean(x, axis=0), 6, 1),
        (lambda h, x, p: (MATRIX @ h.T).T + x, 1, 6),
        (lambda h, x, p: np.where(h > 0, h, 0.1 * h) - h.mean(-1, keepdims=True) + np.maximum(x, 0), 1, 6),
    ],
)
def test_structure_is_read_off_numpys_spellings(step, channels, slots):
    explanation = px.explain(step, H0, XS)
    assert (explanation.channels, explanation.slots) == (channels, slots) and explanation.kernel
    np.testing.assert_allclose(px.solve(step, H0, XS).states, loop(step, H0, XS), atol=1e-13)


def _writes_in_place(h, x, p):
    h[..., 0] = x[..., 1]
    x[...] = 0
    return h


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (lambda h, x, p: special.j0(h) + x, "j0"),
        (lambda h, x, p: np.sort(h + x), "numpy.sort"),
        (lambda h, x, p: h[..., [1, 0, 2, 3, 4, 5]] + x, "indexes with a list"),
        (lambda h, x, p: h - h.mean(0) + x, "mixes the sequences"),
        (_writes_in_place, "item assignment"),
    ],
)
def test_a_step_that_cannot_be_traced_is_called(step, named):
    h0, xs = H0.copy(), XS.copy()
    assert named in str(px.explain(step, h0, xs))
    want = loop(lambda h, x, p: step(h.copy(), x.copy(), p), H0, XS)
    np.testing.assert_allclose(px.solve(step, h0, xs).states, want, atol=1e-14)
    assert np.array_equal(h0, H0) and np.array_equal(xs, XS)
    with pytest.raises(px.Error, match=r"autodiff|mixes"):
        px.solve(step, h0, xs, method="newton")


def test_a_complex_state_runs():
    def step(h, x, p):
        return np.tanh(0.5j * h) + x

    np.testing.assert_allclose(px.solve(step, H0 + 0j, XS).states, loop(step, H0 + 0j, XS))


def test_a_mistake_in_the_step_raises_as_in_the_loop():
    with pytest.raises(KeyError, match="gain"):
        px.solve(lambda h, x, p: p["gain"] * h, H0, XS, {"gian": 1.0})


def test_a_wrong_number_of_operands_fails_as_in_the_loop():
    with pytest.raises(TypeError):
        px.solve(lambda h, x, p: px.namespace(h).maximum(h), H0, XS)


def test_shifts_past_the_width_are_numpys():
    values, counts = np.array([[5, -5, 5, -5]], "int32"), np.array([3, 31, 32, 70], "int32")
    final = px.solve(lambda h, x, p: (x << p, x >> p), (counts, counts), values, counts).final
    np.testing.assert_array_equal(final, [values[0] << counts, values[0] >> counts])


def test_nesting_is_kept_and_a_step_may_omit_params():
    State = collections.namedtuple("State", "fast slow")

    def step(h, x):
        return {"b": h["b"] + x, "a": State(h["a"].slow, x)}

    final = px.solve(step, {"a": State(H0, H0), "b": H0}, XS).final
    np.testing.assert_allclose(final["b"], H0 + XS.sum(1))
    np.testing.assert_array_equal(final["a"].fast, XS[:, -2])


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x, p: h * random.random(),
        lambda h, x, p: h if random.random() < 0.5 else x,
        lambda h, x, p: np.sort(h) + RNG.normal(size=6),
    ],
)
def test_randomness_is_refused(step):
    with pytest.raises(px.TraceError, match="random"):
        px.solve(step, H0, np.tile(XS, (9, 1)))


@pytest.mark.parametrize(
    "step", [lambda h, x, p: math.exp(h[0, 0]) + x, lambda h, x, p: max(h, x), lambda h, x, p: h or x]
)
def test_branching_names_where(step):
    with pytest.raises(px.TraceError, match="where"):
        px.solve(step, H0, XS)


def test_a_cell_traces_once_and_takes_numbers_at_run_time(capsys):
    def step(h, x, p):
        print("traced")
        return (1 - p["dt"] / 2) * h + p["n"] * x

    cell = px.Cell(step)
    px.solve(cell, H0, XS, {"dt": 0.1, "n": 1})
    assert "traced" in capsys.readouterr().out
    got = px.solve(cell, H0, XS[:, :5], {"dt": 0.7, "n": 3}).states
    assert not capsys.readouterr().out
    np.testing.assert_allclose(got, loop(step, H0, XS[:, :5], {"dt": 0.7, "n": 3}))
    assert pickle.loads(pickle.dumps(px.Cell(px.cells.gru))).step is px.cells.gru
    with pytest.raises(px.InputError, match="unseen"):
        px.solve(cell, H0, XS, {"dt": 0.1, "n": 1, "config": object()})


def test_nothing_is_compiled_for_a_new_length_batch_or_number():
    def solve(batch, steps, rate):
        xs = np.ones((batch, steps, 1), "float32")
        return px.solve(
            lambda h, x, p: rate * np.tanh(h + np.sin(x)) + p * px.sigmoid(h) * h**3, xs[:, 0], xs, rate / 9
        )

    assert solve(3, 5, 0.5).iterations == 0
    compiled = len(_jit._engines)
    assert solve(1, 100_000, 0.25).iterations > 0
    solve(70, 33, 0.125)
    assert len(_jit._engines) == compiled


def test_the_cores_scan_makes_logarithmically_many_calls(monkeypatch):
    created = []
    new = array_api_strict._array_object.Array._new.__func__
    monkeypatch.setattr(
        array_api_strict._array_object.Array, "_new", classmethod(lambda *a, **k: created.append(1) or new(*a, **k))
    )

    def calls(steps):
        a, b = (array_api_strict.asarray(RNG.uniform(0, 1, (steps, 2))) for _ in range(2))
        created.clear()
        px.parallel_scan(a, b)
        return len(created)

    short, medium, long = calls(2**6), calls(2**10), calls(2**14)
    assert 0 < long - medium <= 1.1 * (medium - short)


def test_an_unfinished_iterate_is_one_newton_step():
    h0, xs, params = gru_problem()
    guess = RNG.normal(size=(2, 30, 5))
    linear = px.linearize(px.cells.para_gru, h0, xs, params, guess)
    solution = px.solve(px.cells.para_gru, h0, xs, params, guess=guess, method=px.Newton(max_iters=1, finish=False))
    np.testing.assert_allclose(
        solution.states, guess + px.parallel_scan(linear.jacobians, -linear.residuals), atol=1e-13
    )
    assert not solution.converged and solution.residual == pytest.approx(abs(linear.residuals).max())


def test_a_tolerance_saves_iterations():
    tight, loose = (px.solve(px.cells.para_gru, *gru_problem(), method=px.Newton(tol=tol)) for tol in (0, 1e-2))
    assert loose.iterations < tight.iterations and abs(loose.states - tight.states).max() < 1e-2


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((0.0, XS), {}, "h0 must be an array"),
        ((H0, XS[0, 0]), {}, r"xs has shape \(6,\)"),
        ((H0, [1.0, 2.0]), {}, r"xs\[0\] must be an array"),
        ((H0, None), {}, "steps="),
        ((H0, XS), {"steps": 4}, "xs has 9 steps, but steps has 4"),
        ((H0, XS), {"steps": -1}, "negative"),
        ((H0, XS), {"lengths": np.array([1, 10])}, "from 0 to 9"),
        ((H0, XS), {"lengths": np.ones(2)}, "lengths must have the type int"),
        ((H0, XS), {"guess": XS[..., :3]}, "guess has width 3, but h0 has width 6"),
        ((H0, XS), {"method": "fast"}, "method must be one of"),
        ((H0, np.ma.masked_less(XS, 0)), {}, "masked"),
        ((H0.astype(int), XS), {}, "from int64 into float64"),
    ],
)
def test_bad_arguments_are_named(args, options, message):
    with pytest.raises(px.InputError, match=message):
        px.solve(lambda h, x, p: h + x, *args, **options)


def test_arrays_on_two_devices_are_named():
    h0, xs = array_api_strict.asarray(H0), array_api_strict.asarray(XS, device=array_api_strict.Device("device1"))
    with pytest.raises(px.InputError, match=r"xs is on .*device1.*h0 is on .*CPU"):
        px.solve(lambda h, x, p: h + x, h0, xs)


@pytest.mark.parametrize(
    "make", [lambda: px.Newton(max_iters=0), lambda: px.Newton(damping=1), lambda: px.Shooting(chunk=1.5)]
)
def test_bad_options_are_refused(make):
    with pytest.raises(px.InputError, match="must be"):
        make()


@pytest.mark.parametrize(
    "a", [np.ones((8, 6)), px.Dense(np.ones((9, 5, 5))), px.BlockDiagonal(np.ones((9, 2, 2, 2))), [1]]
)
def test_coefficients_that_do_not_fit_are_named(a):
    with pytest.raises(px.InputError, match=r"^a"):
        px.parallel_scan(a, XS)


def test_a_dropped_axis_is_not_taken_for_a_wider_state():
    with pytest.raises(px.InputError, match=r"from \(2, 1\) into \(2,\)"):
        px.solve(lambda h, x, p: (h * x).sum(-1), H0[:, :1], XS)


@pytest.mark.parametrize(("gate", "forgets"), [(0.5, True), (0.9999, False)])
def test_a_trial_sends_long_memory_straight_to_the_loop(gate, forgets):
    def step(h, x, p):
        return p * h + np.tanh(x - h / 1e5)

    args = step, np.zeros(3), np.random.default_rng(0).normal(size=(4096, 3)), np.array([0.1, gate, 0.1])
    solution = px.solve(*args, method=px.Shooting(chunk=1024, trial=True))
    assert (solution.iterations > 0, solution.fell_back) == (forgets, not forgets)
    np.testing.assert_allclose(solution.states, loop(*args), atol=1e-11)
