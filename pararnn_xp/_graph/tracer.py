"""A value in a graph that is being written, with the operators of an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

from .._arrays import Shape, dtype_named

if TYPE_CHECKING:
    from .tape import Tape


def _operator(op: str, reflected: bool = False) -> Callable[[Tracer, Any], Any]:
    def method(self: Tracer, other: Any) -> Tracer:
        return self.tape.elementwise(op, other, self) if reflected else self.tape.elementwise(op, self, other)

    return method


class Tracer:
    """A node on a tape. `type` names its data type, which `dtype` gives as the caller's library would."""

    __slots__ = ("index", "shape", "tape", "type")
    __array_ufunc__ = None  # So that NumPy's scalars leave an operation to the tracer.

    def __init__(self, tape: Tape, index: int, shape: Shape, type: str) -> None:
        self.tape = tape
        self.index = index
        self.shape = shape
        self.type = type

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape}, dtype={self.type})"

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.tape.xp

    @property
    def dtype(self) -> Any:
        return dtype_named(self.tape.library, self.type)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def mT(self) -> Tracer:
        return self.tape.xp.matrix_transpose(self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __bool__(self) -> NoReturn:
        raise TypeError("A tracer has no value to branch on.")

    def __pow__(self, other: Any) -> Tracer:
        return self.tape.xp.pow(self, other)

    def __rpow__(self, other: Any) -> Tracer:
        return self.tape.xp.pow(other, self)

    def __matmul__(self, other: Any) -> Tracer:
        return self.tape.xp.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tracer:
        return self.tape.xp.matmul(other, self)

    def __neg__(self) -> Tracer:
        return self.tape.elementwise("negative", self)

    def __abs__(self) -> Tracer:
        return self.tape.elementwise("abs", self)

    def __invert__(self) -> Tracer:
        return self.tape.elementwise("bitwise_invert", self)

    def __getitem__(self, key: Any) -> Tracer:
        return self.tape.xp.index(self, key)

    def __iter__(self) -> Iterator[Tracer]:
        return iter(self.tape.xp.unstack(self))
