"""Threads, forks, Ctrl-C, the disk cache, and machines on which something is missing."""

import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pararnn_xp_conformance._oracle import tree_map
from pararnn_xp_numpy import _dense_launch, _launch, _threads
from support import declare_backends, gru_problem, loop, python

import pararnn_xp as px
from pararnn_xp._runtime.cache import cached_binary

SOLVE = """
import sys, numpy as np, pararnn_xp as px
args = lambda h, x, p: np.tanh(h) / 2 + x, np.zeros(20), np.ones((50, 20))
assert abs(px.solve(*args).final - 1.4476095980899053).max() < 1e-12
print(px.explain(*args), "numba" in sys.modules)
"""


def test_importing_loads_no_framework_and_sets_nothing():
    python(
        "-c",
        """
import os, sys, warnings, numpy as np
before = dict(os.environ), list(warnings.filters), np.geterr()
import pararnn_xp
assert not {"torch", "jax", "cupy", "numba", "llvmlite", "sklearn", "pararnn_xp.rbm"} & set(sys.modules)
assert before == (dict(os.environ), list(warnings.filters), np.geterr())
"""
        + SOLVE
        + "assert not {'torch', 'jax', 'cupy'} & set(sys.modules)",
    )


def test_eight_threads_at_once():
    h0, xs, params = gru_problem(4, 2000, 40)

    def step(h, x, p):
        return px.cells.para_gru(h, x, p) * px.namespace(h).cos(h)

    def solve(at):
        return px.solve(step, h0, xs + at, params, method=("auto", "shooting")[at % 2]).states

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(solve, range(8)))
    for at, states in enumerate(found):
        np.testing.assert_allclose(states, loop(step, h0, xs + at, params), atol=1e-12)
    assert torch.get_num_threads() == threads


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
def test_forked_workers_after_a_solve():
    python(
        "-c",
        """
import torch, pararnn_xp as px
xs = torch.ones(8, 4096, 128)
def total(at):
    return px.solve(lambda h, x, p: h + x**at, xs[0, 0] * 0, xs).final[0, 0].item()
class Data(torch.utils.data.Dataset):
    __len__, __getitem__ = lambda self: 4, lambda self, at: total(at + 1)
assert total(1) == 4096
loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork", timeout=120)
assert [item.item() for item in loader] == [4096] * 4
""",
    )


def test_two_processes_fill_one_cache_and_later_ones_read_or_mend_it(tmp_path):
    def solve(_=None):
        return python("-c", SOLVE, PARARNN_XP_CACHE=str(tmp_path)).stdout

    with ThreadPoolExecutor(2) as pool:
        assert all("generated CPU kernel" in output for output in pool.map(solve, range(2)))
    assert solve().endswith("False\n")  # Not even Numba is needed now.
    smallest = min(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    whole = smallest.read_bytes()
    smallest.write_bytes(whole[:-9])
    solve()
    assert smallest.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PARARNN_XP_CACHE", str(tmp_path / "file" / "cache"))
    assert cached_binary("key", lambda: b"code") == b"code"


def test_without_numba_it_runs_and_says_what_is_missing():
    output = python("-c", "import sys; sys.modules['numba'] = None\n" + SOLVE).stdout
    assert "backend    reference" in output and "numba" in output


def test_a_framework_without_kernels_says_so_once():
    result = python(
        "-c",
        """
import sys; sys.modules['numba'] = None
import torch, pararnn_xp as px
b = torch.ones(3, 1, requires_grad=True)
for _ in range(2):
    px.parallel_scan(2.0, b).sum().backward()
assert b.grad.tolist() == [[14], [6], [2]]
""",
    )
    assert result.stderr.count("running without kernels") == 1 and "The extra `cpu`" in result.stderr


def test_a_broken_plugin_breaks_only_itself(tmp_path):
    (tmp_path / "faulty.py").write_text("raise RuntimeError('no licence server')")
    declare_backends(tmp_path, faulty="faulty:Backend")
    output = python("-c", SOLVE + "from pararnn_xp._api.cli import main; main(['info'])", path=[tmp_path]).stdout
    assert "faulty     unavailable: RuntimeError: no licence server" in output and "numpy      cpu" in output
    assert "cupy       unavailable" in output or "cupy       cuda:0" in output


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
import os, signal, threading, time, numpy as np, pararnn_xp as px
from pararnn_xp_numpy import _jit
def solve(gain):
    return px.solve(lambda h, x: np.sin(gain * h + x), np.zeros(4), np.ones((1, 4))).final[0]
def slowly(text, compile=_jit._compile):
    compiling.set()
    time.sleep(0.3)
    return compile(text)
solve(2)
compiling, _jit._compile = threading.Event(), slowly
thread = threading.Thread(target=lambda: px.solve(lambda h, x: np.cos(h + x), np.zeros(4), np.ones((1, 4))))
thread.start()
compiling.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(px.solve(lambda h, x: abs(h - x), np.zeros(4), np.ones((1, 4))).final[0] != 1))
assert os.waitpid(child, 0)[1] == 0
"""
    python("-c", code, PARARNN_XP_CACHE=str(tmp_path))


def test_a_thread_that_outlives_the_main_one():
    code = """
import threading, numpy as np, pararnn_xp as px
def solve():
    threading.main_thread().join()
    print(px.solve(lambda h, x: h + x, np.zeros(32), np.ones((8, 20000, 32))).final.min())
px.solve(lambda h, x: h + x, np.zeros(32), np.ones((8, 20000, 32)))
threading.Thread(target=solve).start()
"""
    assert python("-c", code, PARARNN_XP_THREADS="2").stdout == "20000.0\n"


@pytest.mark.parametrize("cell", ["para_gru", "gru"])
@pytest.mark.parametrize("library", [np, torch])
def test_ctrl_c_stops_a_kernel_between_slices(monkeypatch, cell, library):
    """The signal comes after the first slice of many, and the next call is none the worse for it."""
    h0, xs, params = gru_problem(8, 6000, 32)
    args = [h0, xs, params if cell == "para_gru" else {"u": np.eye(32, 96)}]
    args, step = tree_map(library.asarray, args), getattr(px.cells, cell)
    want, slices, done = px.solve(step, *args, method="sequential").states, _threads.slices, []

    def interrupted(*args):
        for each in slices(*args):
            yield each
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.05)  # So that no worker can finish before the signal comes.
        done.append(True)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_threads, "SLICE_SECONDS", 1e-5)
        patch.setattr(_launch if cell == "para_gru" else _dense_launch, "slices", interrupted)
        px.solve(step, *args, method="sequential")
    assert not done
    np.testing.assert_array_equal(px.solve(step, *args, method="sequential").states, want)


@pytest.mark.parametrize("cell", ["para_gru", "gru"])
@pytest.mark.parametrize("reverse", [False, True])
def test_results_and_gradients_do_not_depend_on_where_slices_end(monkeypatch, cell, reverse):
    h0, xs, params = gru_problem(3, 301, 20)
    args = tree_map(torch.tensor, [h0, xs, params if cell == "para_gru" else {"u": np.tile(np.eye(20), 3) / 2}])
    step, order = getattr(px.cells, cell), [1] * reverse

    def with_gradients(states):
        found, pull_back = torch.func.vjp(states, *args)
        return found, pull_back(found.cos())

    for module in (_threads, _launch):
        monkeypatch.setattr(module, "FIRST_SLICE_CYCLES", 1)
    monkeypatch.setattr(_threads, "SLICE_GROWTH", 1.1)
    found = with_gradients(lambda *args: px.solve(step, *args, method="sequential", reverse=reverse).states)
    want = with_gradients(lambda h0, xs, p: loop(step, h0, xs.flip(order), p, torch.stack).flip(order))
    torch.testing.assert_close(found, want, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("flushes", [False, True])
def test_every_thread_treats_subnormal_numbers_as_the_caller_does(flushes):
    xs = np.full((64, 4000, 32), 1e-40, "float32")
    if not torch.set_flush_denormal(flushes):
        pytest.skip("this processor cannot flush them")
    try:
        final = px.solve(lambda h, x: h + x, np.zeros(32, "float32"), xs, method="sequential").final
    finally:
        torch.set_flush_denormal(False)
    assert (final == 0).all() if flushes else (final > 3e-37).all()
