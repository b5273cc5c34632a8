"""All that this backend asks of the CUDA driver, through CuPy. Work goes to CuPy's current stream."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import cupy
import numpy as np

from pararnn_xp import BackendError
from pararnn_xp.plugin import cached_binary

OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


def compile_source(source: str, architecture: int, *options: str) -> bytes:
    """Machine code; or, for a device that is newer than NVRTC, PTX for the driver to finish."""
    nvrtc = cupy.cuda.nvrtc
    known = max(each for each in nvrtc.getSupportedArchs() if each <= architecture)
    target = f"sm_{known}" if known == architecture else f"compute_{known}"
    program = nvrtc.createProgram(source, "cell.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, *options, f"--gpu-architecture={target}"])
        return nvrtc.getCUBIN(program) if known == architecture else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise BackendError(f"NVRTC could not compile a kernel:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def by_value(data: bytes) -> np.ndarray:
    """A struct, as a kernel's argument."""
    return np.frombuffer(data, f"V{len(data)}")


class Kernel:
    def __init__(self, device: "Device", source: str, name: str) -> None:
        with device.current():
            key = f"{cupy.cuda.nvrtc.getVersion()} {device.architecture} {OPTIONS} {source}"
            module = cupy.cuda.Module()
            module.load(cached_binary(key, lambda: compile_source(source, device.architecture)))
            self._function = module.get_function(name)
        self._device = device

    def resident_blocks(self, threads: int) -> int:
        """How many blocks the device runs at once."""
        with self._device.current():
            cupy.cuda.runtime.setDevice(self._device.index)  # A new thread has no context, and the driver makes none.
            each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(self._function.ptr, threads, 0)
        return each * self._device.multiprocessors

    def launch(self, blocks: int, threads: int, structs: Sequence[bytes], cooperative: bool = False) -> None:
        with self._device.current():
            self._function((blocks,), (threads,), [by_value(data) for data in structs], 0, None, cooperative)


class Device:
    def __init__(self, index: int) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.index, self.name = index, properties["name"].decode()
        self.architecture = 10 * properties["major"] + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.kernel = cache(lambda source, name: Kernel(self, source, name))

    @staticmethod
    def multiprocessor_counts() -> set[int]:
        """Of all the devices. Asking makes a context on none."""
        return {device(index).multiprocessors for index in range(cupy.cuda.runtime.getDeviceCount())}

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext() if cupy.cuda.runtime.getDevice() == self.index else cupy.cuda.Device(self.index)

    def clear(self, address: int, size: int) -> None:
        with self.current():
            cupy.cuda.runtime.memsetAsync(address, 0, size, cupy.cuda.get_current_stream().ptr)


device = cache(Device)
