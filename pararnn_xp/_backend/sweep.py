"""A sweep and a map in the Array API standard alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arrays import Array, Shape, cast, dtype_named, is_number, moveaxis
from .._graph.evaluate import bind, evaluate
from .._methods.iterate import lagged
from .._methods.spans import Span
from .._plan.program import Port, Program, fold, unfold

if TYPE_CHECKING:
    from .base import Backend


def _lanes(xp: Any, program: Program, position: int, operands: Sequence[Array]) -> Array:
    """An operand as (..., time or chunks, channels, width), with no leading axes if it needs none."""
    port, array = program.operands[position], operands[position]
    if is_number(array):
        return array
    array = cast(xp, array, port.dtype)
    if port.lag:
        array = lagged(xp, array, cast(xp, operands[port.edge], port.dtype), port.lag)
    if port.role == "param":
        if array.shape == (port.width,):
            return array
        array = xp.expand_dims(array, axis=-2)
    return unfold(xp, array, port)


def _spread(xp: Any, value: Array, lead: Shape, program: Program, port: Port) -> Array:
    shape = (*lead, program.channels, port.width)
    return value if value.shape == shape else xp.broadcast_to(value, shape)


def _owned(xp: Any, array: Array) -> Array:
    """A result is never a view of an argument, nor read-only."""
    return xp.concat([array], axis=-1)


def map_arrays(backend: Backend, program: Program, batch: Shape, length: int, operands: Sequence[Array]) -> list[Array]:
    xp = backend.xp
    lanes = [_lanes(xp, program, position, operands) for position in range(len(operands))]
    values = evaluate(program.graph, xp, backend.device, lanes, backend.product)
    results = []
    for value, port in zip(values, program.results, strict=True):
        value = fold(xp, _spread(xp, value, (*batch, length), program, port), port.layout)
        results.append(xp.sum(value, axis=-2) if port.role == "total" else _owned(xp, value))
    return results


def _block(span: Span, reverse: bool) -> tuple[int, int, int, int]:
    """Whole strides of time that hold the span: their start, stop and size, and the span's place in each."""
    chunks, stride = span.chunks or 1, span.stride or span.steps
    start = max(0, span.start + span.steps - stride) if reverse else min(span.start, span.length - chunks * stride)
    return start, start + chunks * stride, stride, span.start - start


def _strides(xp: Any, array: Array, span: Span, reverse: bool) -> Array:
    """(..., time, channels, width) as (..., chunks, stride, channels, width)."""
    start, stop, stride, _ = _block(span, reverse)
    return xp.reshape(array[..., start:stop, :, :], (*array.shape[:-3], span.chunks or 1, stride, *array.shape[-2:]))


def _placed(xp: Any, output: Array, rows: Array, span: Span, reverse: bool) -> Array:
    """`output` (..., time, W) with the span's `rows` (..., chunks, steps, W) in their place."""
    start, stop, stride, at = _block(span, reverse)
    if span.steps < stride:
        old = xp.reshape(output[..., start:stop, :], (*rows.shape[:-2], stride, rows.shape[-1]))
        parts = [old[..., :at, :], rows] + ([old[..., at + span.steps :, :]] if at + span.steps < stride else [])
        rows = xp.concat(parts, axis=-2)
    rows = xp.reshape(rows, (*span.batch, stop - start, rows.shape[-1]))
    if stop - start == span.length:
        return rows
    return xp.concat([output[..., :start, :], rows] + ([output[..., stop:, :]] if stop < span.length else []), axis=-2)


def sweep_arrays(
    backend: Backend, program: Program, span: Span, operands: Sequence[Array], outputs: Sequence[Array] | None
) -> list[Array]:
    xp, slots, lead = backend.xp, len(program.state), (*span.batch, span.chunks or 1)
    stored, summed = program.pick(program.results, "output"), program.pick(program.results, "total")

    def zeros(port: Port, *shape: int) -> Array:
        return xp.zeros(shape, dtype=dtype_named(xp, port.dtype), device=backend.device)

    def laned(role: str) -> dict[int, Array]:
        return {at: _lanes(xp, program, at, operands) for at, port in enumerate(program.operands) if port.role == role}

    def advance(carry: list[Array], inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        values = step(*carry[:slots], *inputs)
        values = [_spread(xp, value, lead, program, port) for value, port in zip(values, program.results, strict=True)]
        totals = [total + term for total, term in zip(carry[slots:], values[slots + len(stored) :], strict=True)]
        return values[:slots] + totals, values[slots : slots + len(stored)]

    if span.chunks is None:
        operands = [*(xp.expand_dims(part, axis=-2) for part in operands[:slots]), *operands[slots:]]
    carry = [
        _spread(xp, part, lead, program, port)
        for part, port in zip(laned("state").values(), program.state, strict=True)
    ]
    carry += [zeros(port, *lead, program.channels, port.width) for port in summed]
    if outputs is None:
        length = 0 if span.steps == span.length else span.length  # All of it is about to be replaced.
        outputs = [zeros(port, *span.batch, length, program.extent(port)) for port in stored]
    if span.steps:
        step = bind(program.graph, xp, backend.device, laned("param"), backend.product)
        at = _block(span, program.reverse)[3]
        inputs = [
            _strides(xp, x, span, program.reverse)[..., at : at + span.steps, :, :] for x in laned("input").values()
        ]
        carry, rows = backend.loop(
            advance, carry, [moveaxis(xp, x, -3, 0) for x in inputs], span.steps, program.reverse
        )
        rows = [fold(xp, moveaxis(xp, row, 0, -3), port.layout) for row, port in zip(rows, stored, strict=True)]
        outputs = [_placed(xp, output, row, span, program.reverse) for output, row in zip(outputs, rows, strict=True)]
    carry = [
        _owned(xp, fold(xp, part, port.layout)) for part, port in zip(carry, [*program.state, *summed], strict=True)
    ]
    carry = [part[..., 0, :] if span.chunks is None else part for part in carry]
    return [*carry[:slots], *outputs, *carry[slots:]]
