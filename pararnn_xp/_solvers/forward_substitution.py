"""Forward substitution: a program's steps one after another, in the Array API standard alone. A map is one step."""

from collections.abc import Sequence
from typing import Any

from .._arrays import Array, Shape, cast, is_number, moveaxis
from .._graph.evaluate import bind, evaluate
from .._program.layout import fold, lagged, unfold
from .._program.program import Port, Program
from .._program.spans import Span
from .executor import Executor, Outputs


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


def map_arrays(
    executor: Executor, program: Program, batch: Shape, length: int, operands: Sequence[Array]
) -> list[Array]:
    xp = executor.xp
    lanes = [_lanes(xp, program, position, operands) for position in range(len(operands))]
    values = evaluate(program.graph, xp, executor.device, lanes, executor.product)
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
    executor: Executor, program: Program, span: Span, operands: Sequence[Array], outputs: Outputs
) -> list[Array]:
    xp, parts, lead = executor.xp, len(program.state), (*span.batch, span.chunks or 1)
    stored, summed = program.outputs, program.totals

    def laned(role: str) -> dict[int, Array]:
        return {at: _lanes(xp, program, at, operands) for at, port in enumerate(program.operands) if port.role == role}

    def advance(carry: list[Array], inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        values = step(*carry[:parts], *inputs)
        values = [_spread(xp, value, lead, program, port) for value, port in zip(values, program.results, strict=True)]
        state, rows, terms = program.group(values)
        return state + [total + term for total, term in zip(carry[parts:], terms, strict=True)], rows

    if span.chunks is None:
        operands = [*(xp.expand_dims(part, axis=-2) for part in operands[:parts]), *operands[parts:]]
    carry = [_spread(xp, part, lead, program, program.state[at]) for at, part in laned("state").items()]
    carry += [executor.zeros((*lead, program.channels, port.width), port.dtype) for port in summed]
    if outputs is None:
        length = 0 if span.steps == span.length else span.length  # All of it is about to be replaced.
        outputs = [executor.zeros((*span.batch, length, program.extent(port)), port.dtype) for port in stored]
    if span.steps:
        step = bind(program.graph, xp, executor.device, laned("param"), executor.product)
        at = _block(span, program.reverse)[3]
        inputs = [_strides(xp, x, span, program.reverse) for x in laned("input").values()]
        inputs = [moveaxis(xp, x[..., at : at + span.steps, :, :], -3, 0) for x in inputs]
        carry, rows = executor.loop(advance, carry, inputs, span.steps, program.reverse)
        rows = [fold(xp, moveaxis(xp, row, 0, -3), port.layout) for row, port in zip(rows, stored, strict=True)]
        outputs = [_placed(xp, output, row, span, program.reverse) for output, row in zip(outputs, rows, strict=True)]
    ports = [*program.state, *summed]
    carry = [_owned(xp, fold(xp, part, port.layout)) for part, port in zip(carry, ports, strict=True)]
    carry = [part[..., 0, :] if span.chunks is None else part for part in carry]
    return [*carry[:parts], *outputs, *carry[parts:]]
