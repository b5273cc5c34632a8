"""A Python number among a `Cell`'s params, whose value may change while the trace stays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .._arrays import is_number
from .._errors import InputError
from .stand_in import branch_error


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[["Number", Any], Any]:
    def method(self: "Number", other: Any) -> Any:
        if not (is_number(other) or isinstance(other, Number)):
            return NotImplemented
        other_in = other.value_in if isinstance(other, Number) else lambda params: other
        left, right = (other_in, self.value_in) if reflected else (self.value_in, other_in)
        return Number(lambda params: function(left(params), right(params)), self.params)

    return method


class Number:
    """Arithmetic among numbers stays in Python, as it would in the loop, and is redone at each call."""

    def __init__(self, value_in: Callable[[Sequence[Any]], Any], params: Sequence[Any]) -> None:
        self.value_in, self.params = value_in, params
        self.example = value_in(params)  # Its value when it was traced, for its type.

    def map(self, function: Callable[[Any], Any]) -> "Number":
        return Number(lambda params: function(self.value_in(params)), self.params)

    def within(self, low: int, high: int, dtype: str) -> "Number":
        """The number, which raises at any call where it does not fit the integer type that it meets."""

        def checked(value: Any) -> Any:
            if not low <= value < high:
                raise InputError(f"The step combines {value}, from params, with {dtype} values, which cannot hold it.")
            return value

        return self.map(checked)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __bool__(self) -> NoReturn:
        raise branch_error()

    __float__ = __int__ = __index__ = __bool__

    def __neg__(self) -> "Number":
        return self.map(operator.neg)

    def __abs__(self) -> "Number":
        return self.map(abs)


def values_of(captured: Sequence[Any], params: Sequence[Any]) -> list[Any]:
    """What a trace captured, with its numbers worked out from these leaves of the step's params."""
    return [value.value_in(params) if isinstance(value, Number) else value for value in captured]
