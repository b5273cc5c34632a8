"""Between the arrays of a program's ports and the vectors of its lanes."""

from collections.abc import Sequence
from typing import Any

from .._arrays import Array
from .program import Layout, Port, Program


def unfold(xp: Any, array: Array, port: Port) -> Array:
    """(..., W) as (..., channels, width). A shared operand has one channel, which broadcasts."""
    lead, channels = tuple(array.shape[:-1]), array.shape[-1] // port.width
    if port.layout == "planar" and port.width > 1 and channels > 1:
        return xp.matrix_transpose(xp.reshape(array, (*lead, port.width, channels)))
    return xp.reshape(array, (*lead, channels, port.width))


def fold(xp: Any, array: Array, layout: Layout = "planar") -> Array:
    """The inverse of `unfold`."""
    shape = (*array.shape[:-2], array.shape[-2] * array.shape[-1])
    return xp.reshape(xp.matrix_transpose(array) if layout == "planar" else array, shape)


def pack(xp: Any, program: Program, parts: Sequence[Array], layout: Layout = "planar") -> Array:
    """The parts of a state, whose leading axes are equal, as one array."""
    lanes = [unfold(xp, part, port) for part, port in zip(parts, program.state, strict=True)]
    return fold(xp, lanes[0] if len(lanes) == 1 else xp.concat(lanes, axis=-1), layout)


def unpack(xp: Any, program: Program, packed: Array, layout: Layout = "planar") -> list[Array]:
    """The inverse of `pack`."""
    lanes = unfold(xp, packed, Port("state", program.slots, "", layout))
    return [fold(xp, part, port.layout) for part, port in zip(split(program, lanes), program.state, strict=True)]


def split(program: Program, slots: Array) -> list[Array]:
    """A lane's slots, (..., K), as the parts of the state."""
    parts, start = [], 0
    for port in program.state:
        parts.append(slots[..., start : start + port.width])
        start += port.width
    return parts


def lagged(xp: Any, array: Array, edge: Array, lag: int) -> Array:
    """`array` (..., T, W) as read at time t - lag, with `edge` (..., W) where that time does not exist."""
    if not array.shape[-2]:
        return array
    array, edge = xp.broadcast_arrays(array, xp.expand_dims(edge, axis=-2))
    edge = edge[..., :1, :]
    return xp.concat([edge, array[..., :-1, :]] if lag > 0 else [array[..., 1:, :], edge], axis=-2)


def with_lags_applied(xp: Any, program: Program, operands: Sequence[Any]) -> list[Any]:
    """The operands of `without_lags(program)`."""
    pairs = zip(operands, program.operands, strict=True)
    return [lagged(xp, array, operands[port.edge], port.lag) if port.lag else array for array, port in pairs]
