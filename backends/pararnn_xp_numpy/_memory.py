"""Between NumPy's arrays and raw memory. Only this file relies on how NumPy lays out its objects."""

import ctypes
import mmap
from math import prod
from types import SimpleNamespace

import numpy as np

from pararnn_xp.plugin import ITEMSIZE, Buffer, Shape

HUGE_BYTES = 2**22
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise if _ADVICE is not None else None
_DATA, _word_at = object.__basicsize__, ctypes.c_ssize_t.from_address


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data` takes a microsecond. In NumPy's ABI the address comes right after the object's header."""
    return _word_at(id(array) + _DATA).value


def aligned(shape: Shape, dtype: str, zeroed: bool = False) -> np.ndarray:
    """A new array in which no vector straddles two cache lines."""
    memory = (np.zeros if zeroed else np.empty)(prod(shape) * ITEMSIZE[dtype] + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % 64)


def viewed(buffer: Buffer) -> np.ndarray:
    dtype, shape, strides = buffer.form
    layout = {"typestr": np.dtype(dtype).str, "shape": shape, "strides": strides}
    pointer = buffer.pointer or 64  # An empty tensor's is null, which NumPy 2.1 takes to mean a scalar.
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (pointer, False), **layout}))


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks Linux for them, as NumPy does for its own arrays. JAX and torch do not, and then a kernel that fills a
    fresh array spends most of its time on page faults. It is only advice, so a refusal does not matter."""
    if _madvise is not None and size >= HUGE_BYTES:
        skipped = -address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), _ADVICE)
