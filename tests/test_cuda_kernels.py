"""What the CUDA kernels do only for cells wider than the conformance suite's, run on the CPU."""

import numpy as np
import pytest
from cuda_on_cpu import Device, emulating
from pararnn_xp_conformance import _oracle
from pararnn_xp_cupy import _device

import pararnn_xp as px


def diagonal_gru(s, batch, steps, width, dtype="float32"):
    params = {name: s.uniform(width, dtype=dtype) for name in ("a_z", "a_r", "a_n")}
    return s.uniform(batch, width, dtype=dtype), s.normal(batch, steps, 3 * width, dtype=dtype), params


def dense(s, cell, width, steps, dtype="float32"):
    gates, h0 = {"gru": 3, "lstm": 4, "elman": 1}[cell], s.uniform(2, width, dtype=dtype)
    params = {
        "u": s.uniform(width, gates * width, dtype=dtype) * 2 / width**0.5,
        "c": s.uniform(gates * width, dtype=dtype),
    }
    xs = s.normal(2, steps, gates * width, dtype=dtype)
    return getattr(px.cells, cell), (h0, h0) if cell == "lstm" else h0, xs, params


@pytest.fixture
def sources(monkeypatch):
    """Those of the kernels that are asked for."""
    seen, kernel = [], Device.kernel
    monkeypatch.setattr(Device, "kernel", lambda source, name: seen.append(source) or kernel(source, name))
    return seen


@pytest.mark.parametrize("reverse", [False, True])
def test_compiled_strides_hold_for_every_batch_and_length(sources, reverse):
    with emulating() as s:
        for batch, steps in [(2, 700), (1, 1), (3, 33), (9, 300)]:
            problem = (px.cells.para_gru, *diagonal_gru(s, batch, steps, 33, "float64"))
            want, _ = _oracle.loop(*problem, reverse=reverse)
            s.expect("states", px.solve(*problem, reverse=reverse).states, want, 1e-14)
            sources.append(None)
    first = set(sources[: sources.index(None)])
    assert set(sources) - {None} == first and all(f"t * {(-1) ** reverse * 3 * 33 * 8}LL" in each for each in first)


def test_other_strides_are_read_at_run_time():
    with emulating() as s:
        h0, xs, params = diagonal_gru(s, 2, 80, 33)
        doubled = np.repeat(xs, 2, axis=-1)
        for view in (
            xs[:, ::-1],
            xs[:, :40],
            doubled[..., ::2],
            doubled[..., :99],
            np.broadcast_to(xs[:, :1], xs.shape),
        ):
            s.solves(px.cells.para_gru, h0, view, params, method="sequential")


@pytest.mark.parametrize("steps", [32, 37])
def test_a_wide_cells_gradients(steps):
    """The adjoint's last step reads `h0`, from a whole group of steps or from one that is left over."""
    with emulating("torch") as s:
        s.solves_with_gradients(px.cells.para_gru, *diagonal_gru(s, 2, steps, 33, "float64"), method="sequential")


@pytest.mark.parametrize(("cell", "width"), [("gru", 64), ("lstm", 50), ("lstm", 128), ("elman", 270)])
def test_dense_cells_whose_threads_share_columns(cell, width):
    """Evenly, raggedly, with as many weights as the registers hold, and with more."""
    with emulating() as s:
        s.solves(*dense(s, cell, width, 40), method="sequential")


@pytest.mark.parametrize(("cell", "width"), [("gru", 50), ("elman", 190)])
def test_their_gradients(cell, width):
    with emulating("torch") as s:
        s.solves_with_gradients(*dense(s, cell, width, 5, "float64"), method="sequential")


@pytest.mark.parametrize(
    ("bias", "patience", "lengths", "falls_back"),
    [(0, 1, None, False), (0, 1, 0, False), (6, 1, None, True), (6, 6, None, False)],
)
def test_a_long_memory_goes_to_the_loop_after_one_pass_if_there_is_no_patience(bias, patience, lengths, falls_back):
    with emulating() as s:
        h0, xs, params = diagonal_gru(s, 2, 2048, 7)
        xs[..., :7] -= bias
        lengths = None if lengths is None else np.array([lengths, 2048])
        solution = s.solves(px.cells.para_gru, h0, xs, params, method=px.Shooting(patience=patience), lengths=lengths)
    assert solution.fell_back == falls_back and (solution.iterations == 1) == falls_back


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shooting_in_half_precision(dtype):
    with emulating() as s:
        s.require(dtype)
        h0, xs, params = diagonal_gru(s, 1, 700, 33)
        args = px.cells.para_gru, h0, xs.astype(dtype), params
        first = s.solves(*args, method="shooting")
        assert not first.fell_back and not s.solves(*args, method="shooting", guess=first.states).fell_back


def test_a_small_system_with_more_parameters_than_registers():
    def step(h, x, p):
        return 0.5 * h + sum((h * p[0, at] + x) * p[1, at] for at in range(70)) / 70

    with emulating() as s:
        s.solves(step, s.uniform(1), s.normal(300, 1), s.normal(2, 70), method="sequential")


def test_totals_after_an_odd_number_of_links():
    """One lane in three blocks. The totals are doubles, and a link is seven floats."""

    def step(h, x, p):
        return p * h + x

    with emulating("torch") as s:
        h0, xs, p = s.uniform(1), s.normal(3 * 128 * 16, 1), np.full(1, 0.5, "float32")
        (found,) = s.gradients(
            lambda p: [px.solve(step, *s.arrays((h0, xs)), p, method=px.Shooting(chunk=16)).states], [p], [np.sign(xs)]
        )
    want = _oracle.slope(lambda size: np.sum(_oracle.loop(step, h0, xs, p + np.float64(size))[0] * np.sign(xs)))
    np.testing.assert_allclose(found, want, rtol=1e-5)


def test_the_optimiser_takes_a_kernel(sources):
    """The other tests compile in haste. A device that NVRTC does not know gets PTX."""
    with emulating() as s:
        s.require("bfloat16")
        h0, xs, params = diagonal_gru(s, 1, 50, 33)
        s.solves(px.cells.para_gru, h0, xs.astype("bfloat16"), params, method="sequential", lengths=np.array([45]))
    for architecture, start in [(75, b"\x7fELF"), (90, b"\x7fELF"), (999, b"//")]:
        assert _device.compile_source(sources[-1], architecture).startswith(start)
