"""Where a kernel finds each column of each array, for any strides."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from .._arrays import Shape
from .._graph.dtypes import ITEMSIZE
from .._program.program import Port, Program
from .._program.spans import Span


class Form(NamedTuple):
    """An array in memory, but for its address. Strides are in bytes. A Python number has no shape."""

    dtype: str
    shape: Shape | None
    strides: Shape

    @staticmethod
    @lru_cache(maxsize=4096)
    def contiguous(shape: Shape, dtype: str) -> "Form":
        return Form(dtype, shape, tuple(prod(shape[axis + 1 :]) * ITEMSIZE[dtype] for axis in range(len(shape))))


class Access(NamedTuple):
    """Column j, at step t, in lane i, is `offset + j * column + t * time + i · lanes` bytes into the array."""

    offset: int
    column: int
    time: int
    lanes: tuple[int, ...]
    edge: tuple[int, int] = (0, -1)  # The chunk and step at which a lagged input reads its edge, if the span has it.


class Addressing(NamedTuple):
    """`lanes` is the shape of the space of lanes: the chunks, and then the batch and the channels, merged."""

    lanes: Shape
    arrays: tuple[Access, ...]


def _access(program: Program, span: Span, port: Port, form: Form) -> Access:
    if form.shape is None:
        return Access(0, 0, 0, (0,) * (len(span.batch) + 2))
    *lead, feature = (stride if size != 1 else 0 for size, stride in zip(form.shape, form.strides, strict=True))
    column, channel = {
        "planar": (feature * program.channels, feature),
        "interleaved": (feature, feature * port.width),
        "shared": (feature, 0),
    }[port.layout]
    offset = time = chunk = 0
    if port.role in ("input", "output"):
        time = lead.pop()
        offset = time * (span.start + (span.steps - 1 if program.reverse else 0) - port.lag)
        chunk = time * span.stride
    elif port.role != "param" and span.chunks is not None:
        chunk = lead.pop()
    batch = (0,) * (len(span.batch) - len(lead)) + tuple(lead)
    return Access(offset, column, time * program.direction, (chunk, *batch, channel), _edge(program, span, port))


def address(program: Program, span: Span, forms: Sequence[Form]) -> Addressing:
    """`forms` are those of the operands and then the results."""
    ports = (*program.operands, *program.results)
    arrays = [_access(program, span, port, form) for port, form in zip(ports, forms, strict=True)]
    sizes, axes = [span.chunks or 1], [[array.lanes[0] for array in arrays]]
    for axis, size in enumerate((*span.batch, program.channels), start=1):
        strides = [array.lanes[axis] for array in arrays]
        if size == 1:
            continue
        if len(sizes) > 1 and axes[-1] == [stride * size for stride in strides]:
            sizes[-1], axes[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            axes.append(strides)
    merged = zip(arrays, zip(*axes, strict=True), strict=True)
    return Addressing(tuple(sizes), tuple(array._replace(lanes=lanes) for array, lanes in merged))


def _edge(program: Program, span: Span, port: Port) -> tuple[int, int]:
    time = 0 if port.lag > 0 else span.length - 1
    chunk = 0 if port.lag > 0 else (span.chunks or 1) - 1
    step = time - span.start - chunk * span.stride
    if not (port.lag and 0 <= step < span.steps):
        return 0, -1
    return chunk, span.steps - 1 - step if program.reverse else step
