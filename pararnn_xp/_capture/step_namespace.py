"""The functions whose types, or whose derivatives at a kink, differ between libraries."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from .._arrays import dtype_name
from .._errors import Untraceable
from .._graph.dtypes import FLOATS, HALVES, ITEMSIZE, widened
from .._graph.namespace import Namespace
from .._graph.shaping import Axes, axes_in
from .._graph.tracer import Tracer

if TYPE_CHECKING:
    from .promotion import Promotion
    from .step_tape import StepTape


class StepNamespace(Namespace):
    tape: StepTape

    # ---- Types

    def _typed(self, rule: Promotion, dtype: str, otherwise: str) -> str:
        found = self.tape.library_type(rule, [(dtype, "array")])
        return otherwise if found is None else found[0]

    def _available(self, dtype: Any) -> str:
        """JAX has no 64-bit types unless they are switched on, and gives 32 bits instead."""
        name = dtype_name(dtype)
        return self._typed("astype", name, name) if name.endswith("64") and name in ITEMSIZE else name

    def asarray(self, x: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Any:
        if not isinstance(x, Tracer):
            return self.tape.library.asarray(x, dtype=dtype, device=device, copy=copy)
        return x if dtype is None else self.astype(x, dtype)

    def astype(self, x: Any, dtype: Any, *, copy: bool = True) -> Tracer:
        x, name = self.tape.lift(x), self._available(dtype)
        if name == x.type and (copy or self.tape.weak):  # A new node, which is neither a view of `x` nor weak.
            return self.tape.add("cast", (x,), None, x.shape, name)
        return self.tape.cast(x, name)

    def _like(self, x: Any, dtype: Any) -> str:
        return self._available(x.dtype if dtype is None else dtype)

    def sum(self, x: Any, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tracer:
        x = self.tape.lift(x)
        if dtype is None and x.type not in FLOATS:
            dtype = self._typed("sum", x.type, "int64")
        return super().sum(x, axis=axis, dtype=dtype, keepdims=keepdims)

    def _average(self, x: Any, axis: Axes, keepdims: bool, correction: float = 0) -> Tracer:
        x = self.tape.lift(x)
        x = x if x.type in FLOATS else self.tape.cast(x, widened(self._typed("mean", x.type, self.tape.real)))
        return super()._average(x, axis, keepdims, correction)

    def vecdot(self, x1: Any, x2: Any, *, axis: int = -1) -> Tracer:
        if x1.shape[axis] != x2.shape[axis] or (axis >= 0 and x1.ndim != x2.ndim):
            raise Untraceable("it calls vecdot on axes that do not match")
        product = self.multiply(x1, x2)
        return self.sum(product, axis=axis, dtype=product.type)

    def reciprocal(self, x: Any) -> Tracer:
        if self.tape.lift(x).type not in FLOATS:
            raise Untraceable("it takes the reciprocal of integers")
        return super().reciprocal(x)

    def relu(self, x: Any) -> Tracer:
        x = self.tape.lift(x)
        return self.tape.elementwise("relu", x) if x.type in FLOATS else self.maximum(x, 0)

    # ---- Kinks

    def _kinks(self) -> Any:
        return self.tape.arguments.kind.semantics.kinks()

    def _tied(self, op: str, first: Any, second: Any, share: Any) -> Tracer:
        """`maximum` or `minimum`, of whose derivative `first` gets this share at a tie."""
        args = self.tape.unify([first, second])
        if args[0].type not in FLOATS or (not isinstance(share, Tracer) and share == 0.5):
            return self.tape.elementwise(op, *args)
        args.append(share if isinstance(share, Tracer) else self.tape.constant(share, args[0].type))
        return self.tape.add(f"tied_{op}", args, None, self.tape.common_shape(op, args), args[0].type)

    def abs(self, x: Any) -> Tracer:
        size, slope = self.tape.elementwise("abs", x), self._kinks().abs_at_zero
        return self._tied("maximum", x, size, slope) if slope and size.type in FLOATS else size

    def copysign(self, x1: Any, x2: Any) -> Tracer:
        x1, x2 = self.tape.unify([x1, x2], "copysign")
        if not self._kinks().abs_at_zero:
            return self.tape.elementwise("copysign", x1, x2)
        return self.abs(x1) * self.tape.elementwise("copysign", self.ones_like(x1), x2)

    def hypot(self, x1: Any, x2: Any) -> Tracer:
        x1, x2 = self.tape.unify([x1, x2], "hypot")
        length = self.tape.elementwise("hypot", x1, x2)
        if not self._kinks().abs_at_zero:
            return length
        at_origin = length == 0  # There it has the slope of the longer side.
        side = self.maximum(*[self.abs(self.where(at_origin, x, self.zeros_like(x))) for x in (x1, x2)])
        return self._tied("maximum", side, length, self.tape.cast(at_origin, length.type))

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Tracer:
        kinks, bounds = self._kinks(), [bound for bound in (min, max) if bound is not None]
        share = kinks.clip_at_number if all(self.tape.number_kind(each) for each in bounds) else kinks.clip_at_array
        x = self.tape.lift(x)
        x = x if min is None else self._tied("maximum", x, min, share)
        return x if max is None else self._tied("minimum", x, max, share)

    def _extreme(self, op: str, x: Any, axis: Axes, keepdims: bool) -> Tracer:
        """The pairwise tree, with a count of the ties that each value stands for."""
        x = self.tape.lift(x)
        axes = axes_in(x.ndim, axis)
        if not self._kinks().even_ties or x.type not in FLOATS or prod([x.shape[each] for each in axes]) <= 2:
            return self._reduce(getattr(self, op), x, axis, keepdims)
        x = self.tape.cast(x, "float32") if x.type in HALVES else x

        def combine(a: Tracer, b: Tracer, m: Tracer, n: Tracer) -> list[Tracer]:
            extreme = self._tied(op, a, b, m / (m + n))
            return [extreme, self.where(a == b, m + n, self.where(extreme == a, m, n))]

        return self._reduce_together(combine, [x, self.ones_like(x)], axis, keepdims)

    def max(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._extreme("maximum", x, axis, keepdims)

    def min(self, x: Any, *, axis: Axes = None, keepdims: bool = False) -> Tracer:
        return self._extreme("minimum", x, axis, keepdims)
