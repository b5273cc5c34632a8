"""The half of the tracer's namespace that moves, sums and contracts elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from operator import index as as_int
from typing import TYPE_CHECKING, Any

from .._arrays import Shape, broadcast_shapes
from .._errors import InputError, Untraceable
from .dtypes import FLOATS, HALVES

if TYPE_CHECKING:
    from .tape import Tape
    from .tracer import Tracer

Axes = int | Sequence[int] | None


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"In the step, axis {axis} is out of range for an array with {rank} axes.")
    return axis % rank


def axes_in(rank: int, axes: Axes) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    return tuple([axis_in(rank, axis) for axis in (axes if isinstance(axes, Sequence) else [axes])])


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Shaping:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def reshape(self, x: Any, shape: int | Sequence[int], *, copy: bool | None = None) -> Tracer:
        x = self.tape.lift(x)
        sizes = shape if isinstance(shape, Sequence) else [shape]
        shape = tuple([size if isinstance(size, int) else as_int(size) for size in sizes])
        known = -prod(shape)
        if known > 0 and -1 in shape:
            shape = replaced(shape, shape.index(-1), x.size // known)
        if prod(shape) != x.size or any(size < 0 for size in shape):
            raise InputError(f"In the step, an array of shape {x.shape} cannot be reshaped to {shape}.")
        return x if shape == x.shape else self.tape.add("reshape", (x,), None, shape, x.type)

    def broadcast_to(self, x: Any, shape: Sequence[int]) -> Tracer:
        x, shape = self.tape.lift(x), tuple(shape)
        if broadcast_shapes(x.shape, shape) != shape:
            raise InputError(f"In the step, an array of shape {x.shape} cannot be broadcast to {shape}.")
        return x if shape == x.shape else self.tape.add("broadcast", (x,), None, shape, x.type)

    def broadcast_arrays(self, *arrays: Any) -> list[Tracer]:
        lifted = [self.tape.lift(x) for x in arrays]
        return [self.broadcast_to(x, self.tape.common_shape("broadcast_arrays", lifted)) for x in lifted]

    def expand_dims(self, x: Any, axis: int = 0) -> Tracer:
        axis = axis_in(x.ndim + 1, axis)
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Any, axis: int | Sequence[int]) -> Tracer:
        axes = axes_in(x.ndim, axis)
        if any(x.shape[each] != 1 for each in axes):
            raise InputError(f"In the step, axis {axis} of an array of shape {x.shape} cannot be squeezed.")
        return self.reshape(x, [size for i, size in enumerate(x.shape) if i not in axes])

    def permute_dims(self, x: Any, axes: Sequence[int]) -> Tracer:
        x = self.tape.lift(x)
        order = axes_in(x.ndim, axes)
        if sorted(order) != list(range(x.ndim)):
            raise InputError(f"In the step, {tuple(axes)} is not an order of {x.ndim} axes.")
        if order == tuple(range(x.ndim)):
            return x
        return self.tape.add("permute", (x,), order, tuple([x.shape[axis] for axis in order]), x.type)

    def moveaxis(self, x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tracer:
        sources = axes_in(x.ndim, source)
        order = [axis for axis in range(x.ndim) if axis not in sources]
        for to, axis in sorted(zip(axes_in(x.ndim, destination), sources, strict=True)):
            order.insert(to, axis)
        return self.permute_dims(x, order)

    def matrix_transpose(self, x: Any) -> Tracer:
        return self.moveaxis(x, -1, -2)

    def index(self, x: Tracer, key: Any) -> Tracer:
        """`x[key]`, for integers, slices, `...` and None."""
        parts = list(key) if isinstance(key, tuple) else [key]
        for part in parts:
            if not (part is None or part is ... or isinstance(part, slice) or self.tape.number_kind(part) is int):
                raise Untraceable(f"it indexes with a {type(part).__name__}")
        dots = [i for i, part in enumerate(parts) if part is ...]
        spare = x.ndim - len([part for part in parts if part is not None]) + len(dots)
        if spare < 0 or len(dots) > 1:
            raise InputError(f"In the step, {key} has too many indices for an array of shape {x.shape}.")
        at = dots[0] if dots else len(parts)
        ranges: list[tuple[int, int]] = []
        counts, shape = [], []
        for part in parts[:at] + [slice(None)] * spare + parts[at + 1 :]:
            if part is None:
                shape.append(1)
                continue
            size = x.shape[len(ranges)]
            if isinstance(part, slice) and part == slice(None):  # Its size may be symbolic, under `torch.compile`.
                ranges.append((0, 1))
                counts.append(size)
                shape.append(size)
            elif isinstance(part, slice):
                taken = range(size)[part]
                ranges.append((taken.start if len(taken) else 0, taken.step if len(taken) > 1 else 1))
                counts.append(len(taken))
                shape.append(len(taken))
            elif -size <= as_int(part) < size:
                ranges.append((as_int(part) % size, 1))
                counts.append(1)
            else:
                raise InputError(f"In the step, index {part} is out of range for an array of shape {x.shape}.")
        if tuple(counts) != x.shape or any(step < 0 for _, step in ranges):
            x = self.tape.add("slice", (x,), tuple(ranges), tuple(counts), x.type)
        return x if shape == counts else self.reshape(x, shape)

    def along(self, x: Any, axis: int, key: int | slice) -> Tracer:
        return self.index(self.tape.lift(x), (slice(None),) * axis_in(x.ndim, axis) + (key,))

    def unstack(self, x: Any, *, axis: int = 0) -> tuple[Tracer, ...]:
        return tuple([self.along(x, axis, i) for i in range(x.shape[axis])])

    def pieces(self, x: Any, bounds: Sequence[int], axis: int) -> list[Tracer]:
        return [self.along(x, axis, slice(*ends)) for ends in pairwise([0, *bounds, x.shape[axis]])]

    def flip(self, x: Any, *, axis: Axes = None) -> Tracer:
        for each in axes_in(x.ndim, axis):
            x = self.along(x, each, slice(None, None, -1))
        return x

    def roll(self, x: Any, shift: int, *, axis: int) -> Tracer:
        return self.concat(self.pieces(x, [-shift % x.shape[axis]], axis)[::-1], axis=axis)

    def concat(self, arrays: Sequence[Any], *, axis: int = 0) -> Tracer:
        args = [self.tape.lift(x) for x in arrays]
        if any(x.type != args[0].type for x in args):
            args = self.tape.unify(args)
        axis = axis_in(args[0].ndim, axis)
        if any(x.ndim <= axis or replaced(x.shape, axis, 0) != replaced(args[0].shape, axis, 0) for x in args):
            raise self.tape.mismatch("concat", args)
        shape = replaced(args[0].shape, axis, sum([x.shape[axis] for x in args]))
        args = [x for x in args if x.shape[axis]] or args[:1]
        return args[0] if len(args) == 1 else self.tape.add("concat", args, axis, shape, args[0].type)

    def stack(self, arrays: Sequence[Any], *, axis: int = 0) -> Tracer:
        return self.concat([self.expand_dims(self.tape.lift(x), axis) for x in arrays], axis=axis)

    def sum(self, x: Any, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tracer:
        (x,) = self.tape.unify([x if dtype is None else self.tape.xp.astype(x, dtype)])
        if x.type == "bool" and dtype is not None:
            raise Untraceable("it sums in the type bool")
        if x.type not in FLOATS and dtype is None and not x.type.endswith("64"):
            x = self.tape.cast(x, "int32")
        axes = axes_in(x.ndim, axis)
        summed = tuple([each for each in sorted(axes) if x.shape[each] != 1])
        if summed:
            shape = tuple([1 if i in summed else size for i, size in enumerate(x.shape)])
            x = self.tape.add("sum", (x,), summed, shape, x.type)
        return x if keepdims else self.squeeze(x, axes)

    def matmul(self, left: Any, right: Any, chain: bool = False) -> Tracer:
        left, right = self.tape.lift(left), self.tape.lift(right)
        if left.type != right.type or left.type not in HALVES:  # A product of halves is the library's own.
            left, right = self.tape.unify([left, right])
        if left.type not in FLOATS:
            raise Untraceable(f"it multiplies {left.type} matrices")
        rows = self.expand_dims(left, 0) if left.ndim == 1 else left
        columns = self.expand_dims(right, 1) if right.ndim == 1 else right
        stack = broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
        if stack is None or not (left.ndim and right.ndim) or rows.shape[-1] != columns.shape[-2]:
            raise self.tape.mismatch("matmul", [left, right])
        shape = (*stack, rows.shape[-2], columns.shape[-1])
        product = self.tape.add("matmul", (rows, columns), chain, shape, left.type)
        return self.squeeze(product, [axis for axis, x in ((-2, left), (-1, right)) if x.ndim == 1])
