"""Runs each example at a small size, and checks it against something that was not written for it."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pararnn_xp as px

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def load(monkeypatch):
    def load(name, *needed):
        for package in needed:
            pytest.importorskip(package, exc_type=ImportError)  # Flax can lag behind the newest JAX.
        return importlib.import_module(name)

    monkeypatch.syspath_prepend(EXAMPLES)
    return load


def assert_ran_on_kernels(printed, count):
    assert printed.count("runs on: generated") == printed.count("runs on:") == count


def assert_drew(folder, *names):
    from PIL import Image

    assert sorted(path.name for path in folder.iterdir()) == sorted(names)
    for name in names:
        assert np.asarray(Image.open(folder / name).convert("L")).std() > 10
        assert (EXAMPLES.parent / "docs/images" / name).exists()


def test_the_demo_needs_only_its_extra_and_runs_on_kernels():
    pytest.importorskip("spotpy")
    script = """
import sys
sys.modules.update(dict.fromkeys(["cupy", "jax", "matplotlib", "PIL", "torch"]))
import weather
assert weather.read_weather().shape == (26_304, 6)
errors = [error for cell in weather.main(hours=3000) for error in cell.values()]
assert len(errors) == 8 and all(error < 5e-6 for error in errors), errors
"""
    path = os.pathsep.join([str(EXAMPLES), *sys.path])
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"generated CPU kernel") == 8
    assert b"Giessen" in done.stdout and b"the loop finished" not in done.stdout


@pytest.fixture
def one_torch_thread():
    """torch's threads spin while they wait for each other, which is very slow beside other tests."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_parity_in_torch(load, tmp_path, one_torch_thread):
    example = load("parity_torch", "torch", "matplotlib")
    assert example.main(tmp_path, test_length=2000)["ParaGRU"] == 1
    assert_drew(tmp_path, "parity_torch.png")


def test_parity_in_jax(load, tmp_path):
    example = load("parity_jax", "equinox", "flax.nnx", "optax", "matplotlib")
    accuracies = example.main(tmp_path, test_length=2000)
    assert accuracies["Equinox"] == accuracies["Flax"] == 1
    assert accuracies["linear"] < 0.55
    assert_drew(tmp_path, "parity_jax.png")


def test_hymod_is_calibrated_to_a_minimum_of_spotpys_own_objective(load, tmp_path, capsys):
    example = load("hymod", "spotpy", "optax", "matplotlib")
    found = example.main(tmp_path, sets=16, updates=200, hours=3000)
    assert found["error"] < 5e-5 and found["broken"] == 0
    assert_ran_on_kernels(capsys.readouterr().out, 2)
    assert_drew(tmp_path, "hymod.png")

    record = example.spot_setup()

    def rmse(p):
        return record.objectivefunction(record.simulation(list(p.values())), record.evaluation())

    best = rmse(found["fitted"])
    assert best == pytest.approx(found["rmse"], rel=1e-4)
    for name, bounds in example.PRIOR.items():
        for moved in np.clip(found["fitted"][name] * np.array([0.95, 1.05]), *bounds):
            assert rmse(found["fitted"] | {name: moved}) > best * (1 - 1e-4)


def test_hymod_has_the_right_gradients_where_a_scan_has_none(load):
    example, jax = load("hymod", "spotpy", "optax"), pytest.importorskip("jax")
    with jax.enable_x64():
        p, forcing = example.parameters(example.draw(48)), example.hourly_forcing(5000)
        ours, in_scan = example.broken_gradients(p, forcing)
        assert ours == 0 < in_scan

        rain, demand = (each[:, 0].tolist() for each in forcing)
        flows = np.array([example.spotpy_hymod(rain, demand, *row) for row in np.stack(list(p.values()), 1).tolist()])
        np.testing.assert_allclose(example.discharge(p, forcing), flows.T, rtol=0, atol=1e-9)

        loss = jax.jit(lambda p: jax.numpy.log((example.discharge(p, forcing) ** 2).mean(0)))
        gradients = jax.grad(lambda p: loss(p).sum())(p)
        for name, value in p.items():
            difference = (loss(p | {name: value * (1 + 1e-6)}) - loss(p | {name: value * (1 - 1e-6)})) / 2e-6
            np.testing.assert_allclose(gradients[name] * value, difference, rtol=0, atol=1e-5)


def test_audio_matches_scipy_and_its_settings_are_recovered(load, tmp_path, capsys):
    example = load("audio", "optax", "scipy", "matplotlib")
    found = example.main(tmp_path, seconds=0.3, fit_seconds=0.3)
    assert found["errors"]["sosfilt"] < 5e-5 and found["errors"]["lfilter"] < 5e-6
    for name, value in example.TRUTH.items():
        np.testing.assert_allclose(found["fitted"][name], value, rtol=0.02)
    assert_ran_on_kernels(capsys.readouterr().out, 2)
    assert_drew(tmp_path, "audio.png")


def test_the_compressor_attacks_and_releases_at_its_time_constants(load):
    example = load("audio", "optax", "scipy")
    p = {name: example.TRUTH[name] for name in ("threshold", "ratio", "attack", "release")}
    ms = 1000 * np.arange(1, 4001) / example.RATE
    rising = -p["threshold"] * (1 - 1 / p["ratio"]) * -np.expm1(-ms / p["attack"])
    falling = rising[-1] * np.exp(-ms / p["release"])
    burst = np.repeat([1.0, 0.0], len(ms))[:, None]
    reduction = px.solve(example.compressor, np.zeros(1), burst, p).states[:, 0]
    np.testing.assert_allclose(reduction, np.concatenate([rising, falling]), rtol=1e-5)


def test_the_oscillator_matches_solve_ivp_and_its_parameters_are_recovered(load, tmp_path, capsys):
    example = load("oscillator", "jax", "scipy", "matplotlib")
    found = example.main(tmp_path, steps=5000)
    assert found["error"] < 1e-8
    assert found["fitted"] == pytest.approx({name: example.TRUTH[name] for name in example.GUESS}, rel=0.02)
    assert_ran_on_kernels(capsys.readouterr().out, 1)
    assert_drew(tmp_path, "oscillator.png")


def test_the_pictures_show_what_the_page_says(load, tmp_path):
    found = load("pictures", "matplotlib").main(tmp_path)
    assert_drew(tmp_path, "jacobian.png", "iterates.png", "scan.png")

    for matrix, block in zip(found["matrices"].values(), (1, 2, 4), strict=True):
        under = np.kron(np.eye(6, k=-1), np.kron(np.eye(4 // block), np.ones((block, block))))
        np.testing.assert_array_equal(matrix != np.eye(24), under)

    errors = found["errors"]
    assert errors[-1] < 1e-14
    assert np.all(errors[1:] < np.maximum(10 * errors[:-1] ** 2, 1e-14))

    known = {(step, step) for step in range(1, 17)}
    for pairs in found["rounds"]:
        assert all({tuple(earlier), tuple(later)} <= known and earlier[1] + 1 == later[0] for earlier, later in pairs)
        known |= {(earlier[0], later[1]) for earlier, later in pairs}
    assert known >= {(1, step) for step in range(1, 17)}
    assert (len(found["rounds"]), sum(map(len, found["rounds"]))) == (7, 26)


def test_a_parallelized_lstm_matches_torch_whole_and_streamed(load, tmp_path, one_torch_thread):
    found = load("lstm", "matplotlib").main(tmp_path, seconds=0.25, piece=5000)
    assert type(found["model"].lstm).__module__.startswith("pararnn_xp_torch")
    assert len(found["errors"]) == 4 and all(error < 1e-6 for error in found["errors"].values())
    assert_drew(tmp_path, "lstm.png")


def test_the_kalman_filter_has_statsmodels_likelihood_and_optimum(load, capsys):
    kalman = load("kalman", "statsmodels")
    fit, theirs = kalman.main()
    assert_ran_on_kernels(capsys.readouterr().out, 1)
    assert -fit.fun == pytest.approx(theirs.llf, abs=1e-2)
    np.testing.assert_allclose(np.exp(fit.x), theirs.params, rtol=0.03)
    co2, variances = kalman.sm.datasets.co2.load_pandas().data["co2"], np.exp(kalman.GUESS)
    likelihoods = px.scan(kalman.kalman, kalman.START, co2, params=kalman.GUESS)[1]
    np.testing.assert_allclose(likelihoods, theirs.model.loglikeobs(variances), atol=1e-8)
    gradient = kalman.loss_and_gradient(kalman.GUESS, co2)[1]
    np.testing.assert_allclose(-gradient, theirs.model.score(variances) * variances, rtol=1e-5)
