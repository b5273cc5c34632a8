"""What only a card can show: streams, graphs, threads, allocators and a second device."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import jax
import numpy as np
import pytest
import torch
from support import gru_problem, loop
from test_torch import leaves, looped, solved, value_and_gradients

import pararnn_xp as px
from pararnn_xp.rbm import RBM

CARDS = len(px.backends()["cupy"].devices)
pytestmark = pytest.mark.skipif(not CARDS, reason="there is no GPU")
two_cards = pytest.mark.skipif(CARDS < 2, reason="there is no second GPU")


def on_cupy(args):
    return jax.tree.map(cupy.asarray, args)


def test_cupy_with_a_cached_kernel_and_a_new_length_on_a_new_thread():
    h0, xs, params = args = gru_problem(1, 700)
    cell, (first, inputs, weights) = px.Cell(px.cells.para_gru), on_cupy(args)
    px.solve(cell, first, inputs, weights, method="shooting")  # The next call's memory comes from CuPy's pool.
    with ThreadPoolExecutor(1) as pool:
        solution = pool.submit(px.solve, cell, first, inputs[:, :699], weights, method="shooting").result()
    np.testing.assert_allclose(solution.states.get(), loop(px.cells.para_gru, h0, xs[:, :699], params), atol=1e-13)


@two_cards
def test_cupy_on_a_device_that_is_not_current():
    args = gru_problem(2, 300)
    with cupy.cuda.Device(1):
        given, lengths, data = on_cupy((args, np.array([300, 0]), np.eye(6)))
    solution = px.solve(px.cells.para_gru, *given, lengths=lengths)
    results = solution.states, solution.converged, RBM(2, n_iter=1).fit(data).transform(data)
    assert {each.device.id for each in results} == {1} and cupy.cuda.runtime.getDevice() == 0
    np.testing.assert_allclose(solution.states.get()[0], loop(px.cells.para_gru, *args)[0], atol=1e-13)


@pytest.mark.parametrize("convert", [lambda x: torch.tensor(x, device="cuda"), jax.numpy.asarray], ids=["torch", "jax"])
def test_memory_comes_from_the_framework(convert):
    args = gru_problem(2, 3000, dtype="float32")
    given, pool = jax.tree.map(convert, args), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    states = px.solve(px.cells.para_gru, *given, method="newton").states
    assert abs(px.linearize(px.cells.para_gru, *given, states).residuals).max() < 1e-5
    np.testing.assert_allclose(states.tolist(), loop(px.cells.para_gru, *args), atol=1e-5)
    assert pool.total_bytes() == before


def test_jax_with_200_calls_in_flight():
    h0, xs, params = gru_problem(1, 3000, dtype="float32")
    solve = jax.jit(lambda h0: px.solve(px.cells.para_gru, h0 / 2, xs, params).states)
    found = [solve(h0 + at % 2) for at in range(200)]
    wanted = [loop(px.cells.para_gru, (h0 + at) / 2, xs, params) for at in range(2)]
    np.testing.assert_allclose(np.array(found), np.array(wanted * 100), atol=1e-5)


def test_torch_on_a_side_stream_and_a_replayed_graph():
    args, stream, graph = leaves(torch.float32, "cuda", 3000), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_gradients(solved(), args)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        got = value_and_gradients(solved(), args)
    args[1].data.normal_()
    graph.replay()
    torch.testing.assert_close(got, value_and_gradients(looped(), args), atol=1e-3, rtol=1e-4)


def test_torchs_host_never_waits():
    args = leaves(torch.float32, "cuda", 3000)
    value_and_gradients(solved(), args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = value_and_gradients(solved(), args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got[0], looped()(*args))


@two_cards
def test_torch_on_a_device_that_is_not_current():
    args = leaves(device="cuda:1", steps=3000)
    torch.testing.assert_close(value_and_gradients(solved(), args), value_and_gradients(looped(), args))
