"""The `cupy` backend on CuPy's own arrays. They wrap host memory, which the emulated device can reach."""

import inspect
from contextlib import nullcontext

import cuda_on_cpu
import cupy
import numpy as np
import pytest
from pararnn_xp_cupy import CupyBackend, _backend, _device
from support import gru_problem, loop

import pararnn_xp as px
from pararnn_xp._runtime import registry
from pararnn_xp.plugin import Buffer, Form


class HostMemory:
    def __init__(self):
        self.arrays = {}

    def lend(self, array):
        self.arrays[array.ctypes.data] = array
        return CupyBackend(cupy, 0).view(Buffer(array.ctypes.data, Form(array.dtype.name, array.shape, array.strides)))

    def read(self, array):
        return self.arrays[array.data.ptr].reshape(array.shape)


@pytest.fixture
def memory(monkeypatch):
    memory, load = HostMemory(), registry._load
    monkeypatch.setattr(_device, "device", lambda index: cuda_on_cpu.Device)
    monkeypatch.setattr(_backend, "_borrowed", nullcontext)
    monkeypatch.setattr(CupyBackend, "devices", cuda_on_cpu.CudaOnCpu.devices)
    monkeypatch.setattr(cupy, "empty", lambda shape, dtype: memory.lend(np.empty(shape, dtype)))
    monkeypatch.setattr(registry, "_load", lambda name: CupyBackend if name == "cupy" else load(name))
    return memory


@pytest.mark.parametrize("method", ["sequential", px.Shooting(chunk=16)])
def test_a_cell_on_cupy_arrays(memory, method):
    h0, xs, params = gru_problem(steps=300)
    lent = memory.lend(h0), memory.lend(xs), {name: memory.lend(value) for name, value in params.items()}
    states = px.solve(px.Cell(px.cells.para_gru), *lent, method=method).states
    assert isinstance(states, cupy.ndarray)
    np.testing.assert_allclose(memory.read(states), loop(px.cells.para_gru, h0, xs, params), atol=1e-14, rtol=0)


def test_the_reference_backend_takes_a_cell_on_cupy_arrays(memory):
    h0, xs = memory.lend(np.zeros(3)), memory.lend(np.ones((5, 3)))
    assert px.explain(px.Cell(lambda h, x: h * x), h0, xs, backend="reference").channels == 3


def test_a_borrowed_backend_has_the_standard_namespace(memory):
    """The core's drivers use it on another framework's buffers. CuPy's own functions take no `device`."""
    with CupyBackend.borrow(0, 0) as kernels:
        assert all("device" in inspect.signature(getattr(kernels.xp, name)).parameters for name in ("zeros", "arange"))
