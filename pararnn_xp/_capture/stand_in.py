"""What a step gets in place of an array.

A tracer is a value, but an array is memory: it has views, and `+=` writes to it. So the step sees each tracer through
a `StandIn`, which a write points at a new tracer. Any other stand-in for the memory that was written is then stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from .._arrays import Shape, compile_time_constant, dtype_named
from .._errors import TraceError, Untraceable
from .._graph.operations import FUNCTIONS, TIED
from .._graph.tracer import Tracer
from . import spellings
from .blame import attribute_use

if TYPE_CHECKING:
    from .step_tape import StepTape

# With no axes, NumPy gives an array for these, and for the rest a scalar, which `+=` replaces and does not write to.
_KEEP_ARRAYS = set("asarray astype broadcast_to full_like ones_like reshape squeeze where zeros_like".split())


def branch_error() -> TraceError:
    return TraceError(
        "The step uses a traced value in `if`, `and`, `max()`, `float()` or the like, but one trace must "
        "serve every time step. Choose between values with `xp.where(condition, a, b)`, and compute with "
        "the functions of `xp = px.namespace(h)` in place of those of `math`."
    )


def _unwrapped(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.tape.read(value.tracer) if value.tape.written else value.tracer
    if isinstance(value, (list, tuple)):
        return [_unwrapped(each) for each in value] if isinstance(value, list) else tuple(map(_unwrapped, value))
    return value


def _wrapped(tape: StepTape, value: Any, name: str) -> Any:
    if isinstance(value, Tracer):
        return StandIn(tape, value, name in _KEEP_ARRAYS)
    if isinstance(value, (list, tuple)):
        return type(value)([_wrapped(tape, each, name) for each in value])
    return value


def record(tape: StepTape, name: str, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
    """Calls a function of tracers on stand-ins. The tape keeps any failure, since the step may catch it and go on."""
    try:
        if tape.has_modes:
            tape.check_mode()
        options = {key: _unwrapped(value) for key, value in kwargs.items()} if kwargs else {}
        return _wrapped(tape, function(*map(_unwrapped, args), **options), name)
    except Exception as error:
        tape.fail(error)
        raise


def _operator(name: str, reflected: bool = False) -> Callable[[StandIn, Any], Any]:
    def method(self: StandIn, other: Any) -> Any:
        return record(self.tape, name, self.tape.operator(name), (other, self) if reflected else (self, other))

    return method


def _in_place(name: str) -> Callable[[StandIn, Any], Any]:
    def method(self: StandIn, other: Any) -> Any:
        tape = self.tape
        result = record(tape, name, tape.operator(name), (self, other))
        if not tape.semantics.writes_in_place or (tape.has_scalars and not self.shape and not self.is_array):
            return result
        self.tracer = record(tape, name, tape.write, (self, result)).tracer
        return self

    return method


def _operators(name: str) -> tuple[Any, Any, Any]:
    return _operator(name), _operator(name, True), _in_place(name)


@compile_time_constant
def _name(function: Any) -> str:
    return function.__name__


class StandIn:
    __slots__ = ("is_array", "tape", "tracer")
    __array_priority__ = 1000

    def __init__(self, tape: StepTape, tracer: Tracer, is_array: bool = True) -> None:
        self.tape = tape
        self.tracer = tracer
        self.is_array = is_array

    def __repr__(self) -> str:
        return repr(self.tracer)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.tape.namespace

    @property
    def shape(self) -> Shape:
        return self.tracer.shape

    @property
    def dtype(self) -> Any:
        return dtype_named(self.tape.library, self.tracer.type)

    @property
    def device(self) -> Any:
        return self.tape.device

    @property
    def ndim(self) -> int:
        return self.tracer.ndim

    @property
    def size(self) -> int:
        if self.tape.library_name == "torch":  # There it is a method.
            raise self.tape.fail(Untraceable("it uses `.size()`"))
        return self.tracer.size

    @property
    def T(self) -> StandIn:
        return self.tape.namespace.permute_dims(self, tuple(range(self.ndim))[::-1])

    @property
    def mT(self) -> StandIn:
        return self.tape.namespace.matrix_transpose(self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __imatmul__(self, other: Any) -> StandIn:
        """NumPy writes the product in place, and torch does not."""
        return _in_place("matmul")(self, other) if self.tape.has_scalars else self.__matmul__(other)

    def __neg__(self) -> StandIn:
        return self.tape.namespace.negative(self)

    def __pos__(self) -> StandIn:
        return self.tape.namespace.positive(self)

    def __abs__(self) -> StandIn:
        return self.tape.namespace.abs(self)

    def __invert__(self) -> StandIn:
        return self.tape.namespace.bitwise_invert(self)

    def __getitem__(self, key: Any) -> StandIn:
        result = record(self.tape, "item", lambda x: self.tape.xp.index(x, key), (self,))
        if not result.shape:
            result.is_array = key is ... or (isinstance(key, tuple) and any(part is ... for part in key))
        return result

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[StandIn]:
        return iter(self.tape.namespace.unstack(self))

    def __bool__(self, *_: Any) -> NoReturn:
        raise self.tape.fail(branch_error())

    __float__ = __int__ = __index__ = __complex__ = item = tolist = __bool__

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise self.tape.fail(Untraceable("it uses item assignment"))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.tape.fail(Untraceable("it makes a real array of traced values, where `stack` would do"))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return record(self.tape, name, spellings.call_numpy, (self.tape.xp, name, *args), kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if function.__module__ != "numpy":
            raise self.tape.fail(Untraceable(f"it calls {function.__module__}.{name}"))
        return record(self.tape, name, spellings.call_numpy, (self.tape.xp, name, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        flat = [x for arg in given for x in (arg if isinstance(arg, (list, tuple)) else [arg])]
        tape, name = [x.tape for x in flat if isinstance(x, StandIn)][0], _name(function)  # noqa: RUF015
        return record(tape, name, spellings.call_torch, (tape.xp, name, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in StandIn.__slots__:  # Python and the libraries try many such names.
            raise AttributeError(name)
        tape = self.tape
        if name not in spellings.METHODS:
            if tape.arrays_have(name):
                tape.fail(Untraceable(attribute_use(name)))
            raise AttributeError(f"a traced value has no `.{name}`")
        # If the library's arrays lack the method, a step that looks it up without calling it is testing for it.
        borrowed = not tape.arrays_have(name)
        tape.unused_methods += borrowed

        def method(*args: Any, **kwargs: Any) -> Any:
            tape.unused_methods -= borrowed
            as_torch = borrowed or tape.library_name == "torch"
            return record(tape, name, spellings.call_method, (tape.xp, name, as_torch, self, *args), kwargs)

        return method


class StandInNamespace:
    """What `px.namespace` gives in a step: the tape's functions, and for the rest the caller's library's."""

    def __init__(self, tape: StepTape) -> None:
        self.tape = tape

    def __getattr__(self, name: str) -> Any:
        tape = self.tape
        if name not in FUNCTIONS and name not in TIED and (name.startswith("__") or not hasattr(type(tape.xp), name)):
            return getattr(tape.library, name)
        return lambda *args, **kwargs: record(tape, name, getattr(tape.xp, name), args, kwargs)
