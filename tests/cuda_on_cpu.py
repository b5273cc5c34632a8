"""The `cupy` backend with a CPU in place of its device.

Each kernel is compiled by NVRTC, to show that it can be, and by the C++ compiler, to run on NumPy's arrays.
"""

import ctypes
import subprocess
import tempfile
from collections import deque
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from unittest import mock

import cupy
import numpy as np
from pararnn_xp_conformance import Check, Subject
from pararnn_xp_cupy import CupyBackend
from pararnn_xp_cupy._device import compile_source
from pararnn_xp_numpy import NumpyBackend

import pararnn_xp as px
from pararnn_xp.plugin import cached_binary

HEADER = Path(__file__).with_suffix(".hpp").read_text()
ENTRY = """
extern "C" bool launch(void** arguments, long long* sizes, unsigned blocks, unsigned threads, bool cooperative) {
  if (!fits(NAME, sizes)) return false;
  return run_grid([](void** packed) { call(NAME, packed); }, arguments, blocks, threads, cooperative), true;
}
"""
COMMAND = (
    "g++ -std=c++17 -O0 -U_FORTIFY_SOURCE -w -ffp-contract=off -fno-strict-aliasing -shared -fPIC -pthread "
    # A GPU, too, stops at a misaligned address, and its compiler assumes that signed integers never overflow.
    "-pipe -fsanitize=alignment,signed-integer-overflow -fsanitize-undefined-trap-on-error"
).split()
HASTY = ["--Ofast-compile=max"] * (cupy.cuda.nvrtc.getVersion() >= (12, 9))  # NVRTC's code is never run.


LAUNCHES = deque(maxlen=16)  # The names of the latest kernels.


def build(text):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*COMMAND, "-xc++", "-", "-o", f"{folder}/kernel.so"], input=text, text=True, check=True)
        return Path(folder, "kernel.so").read_bytes()


class Kernel:
    def __init__(self, source, name):
        assert cached_binary(f"{HASTY}{source}", lambda: compile_source(source, 90, *HASTY))
        self.name, self.text = name, HEADER + source + ENTRY.replace("NAME", name)

    @cached_property
    def run(self):
        with tempfile.NamedTemporaryFile(suffix=".so", prefix=f"{abs(hash(self.text))}") as file:
            file.write(cached_binary(f"{COMMAND}{self.text}", lambda: build(self.text)))
            file.flush()
            run = ctypes.CDLL(file.name).launch
        run.restype = ctypes.c_bool
        return run

    def resident_blocks(self, threads):
        return Device.resident_threads // threads

    def launch(self, blocks, threads, structs, cooperative=False):
        assert blocks > 0 and (blocks <= self.resident_blocks(threads) or not cooperative)
        LAUNCHES.append(self.name)
        pointers = (ctypes.c_char_p * len(structs))(*structs)
        sizes = (ctypes.c_longlong * len(structs))(*map(len, structs))
        assert self.run(pointers, sizes, blocks, threads, cooperative), "The arguments do not fit the kernel."


class Device:
    index, multiprocessors, resident_threads = 0, 1, 512
    kernel = staticmethod(cache(Kernel))
    current = staticmethod(nullcontext)
    multiprocessor_counts = staticmethod(lambda: {Device.multiprocessors})

    @staticmethod
    def clear(address, size):
        ctypes.memset(address, 0, size)


class CudaOnCpu(CupyBackend):
    capabilities = replace(CupyBackend.capabilities, library="numpy")
    pointer, view = staticmethod(NumpyBackend.pointer), staticmethod(NumpyBackend.view)
    to_numpy = NumpyBackend.to_numpy

    is_on_gpu, adopt = NumpyBackend.is_on_gpu, NumpyBackend.adopt

    sampler, semantics = NumpyBackend.sampler, NumpyBackend.semantics

    def __init__(self, xp, device):
        self.xp, self.device, self.gpu = np, "cpu", Device

    @classmethod
    def devices(cls):
        return ["a CPU, standing in for a GPU"]

    @classmethod
    def borrow(cls, device, stream):
        return nullcontext(cls(np, "cpu"))

    def empty(self, shape, dtype):
        """Full of NaN, so that what a kernel fails to write shows."""
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 255
        return array


@contextmanager
def emulating(backend="cuda_on_cpu"):
    """A conformance check's subject, whose kernels are CUDA's. With `"torch"` it has gradients."""
    subject = Subject(backend, Check("emulated", None, {}, (), False))
    with px.use_backend(backend), ExitStack() as stack:
        if backend == "torch":
            stack.enter_context(mock.patch("pararnn_xp_torch._operator.kernels_for", lambda platform: CudaOnCpu))
        yield subject
