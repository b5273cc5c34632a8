"""What the CUDA kernels do only for cells wider than the conformance suite's, run on the CPU."""

import re

import numpy as np
import pytest
from cuda_on_cpu import CudaOnCpu, Device, emulating
from cupy.cuda import nvrtc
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


def _with_a_network(h, x, p):
    return h + 0.1 * (px.namespace(h).tanh(h @ p[0] + p[1]) @ p[2] + x - h)


@pytest.mark.parametrize(
    ("steps", "method"), [(0, "auto"), (2100, "auto"), (600, "sequential"), (600, px.Shooting(chunk=290))]
)
def test_many_totals_add_up_in_their_results(steps, method):
    with emulating("torch") as s:
        shapes = [(2,), (2, steps, 2), (2, 8), (8,), (8, 2)]
        h0, xs, *params = (s.uniform(*shape, dtype="float64") for shape in shapes)
        if steps:
            return s.solves_with_gradients(_with_a_network, h0, xs, params, method=method)
        found = s.gradients(
            lambda *p: [px.solve(_with_a_network, *s.arrays((h0, xs)), p).final], params, [xs.sum(1) + 1]
        )
        assert not any(each.any() for each in found)


def test_the_gradient_of_a_small_cell_with_a_large_network_has_a_small_stack(sources):
    """The driver reserves a kernel's stack for every thread that the device could hold."""
    with emulating("torch") as s:
        h0, xs, params = s.uniform(2), s.normal(300, 2), [s.uniform(2, 64), s.uniform(64), s.uniform(64, 2)]
        s.gradients(lambda *p: [px.solve(_with_a_network, *s.arrays((h0, xs)), p).states], params, [xs])
    (source,) = {each for each in sources if " TOTALS = 320" in each}
    program = nvrtc.createProgram(source, "cell.cu", [], [])
    nvrtc.compileProgram(program, [*_device.OPTIONS, "--gpu-architecture=sm_90", "--ptxas-options=-v"])
    assert int(re.search(r"(\d+) bytes stack frame", nvrtc.getProgramLog(program))[1]) < 2500


@pytest.mark.parametrize("lanes", [1, 11, 100])
def test_scratch_memory_is_enough_for_any_card(monkeypatch, lanes):
    """JAX sizes it on one card, and may run the job on a larger one."""
    sizes, empty = [], CudaOnCpu.empty
    monkeypatch.setattr(CudaOnCpu, "empty", lambda *args: sizes.append(args[1]) or empty(*args))

    def scratch(own, others):
        monkeypatch.setattr(Device, "multiprocessors", own)
        monkeypatch.setattr(Device, "multiprocessor_counts", lambda: others)
        with emulating() as s:
            step = lambda h, x: h / (1 + own + 9 * len(others)) + x  # noqa: E731  Each is planned afresh.
            px.solve(step, s.uniform(lanes), s.normal(2**12, lanes), method=px.Shooting(chunk=1))
        return sizes[-1]

    assert scratch(1, {1, 4}) == max(scratch(1, {1}), scratch(4, {4}))
