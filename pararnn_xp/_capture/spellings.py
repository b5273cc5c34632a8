"""NumPy's and torch's spellings of the standard's functions, so that `np.tanh` and `torch.cat` trace.

Only what means the same as in the standard is listed. Anything else, an unknown keyword included,
raises, and the step then runs on real arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .. import _activations, cells
from .._errors import Untraceable
from .._graph.operations import FUNCTIONS

Spellings = dict[str, Callable[..., Any]]

_STANDARD = FUNCTIONS | frozenset(
    "broadcast_to clip full_like isfinite isinf isnan logical_and logical_not logical_or logical_xor matmul "
    "moveaxis ones_like positive reciprocal reshape square where zeros_like".split()
)
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    "absolute": "abs",
    "power": "pow",
    "true_divide": "divide",
    "rint": "round",
    "expit": "sigmoid",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "mul": "multiply",
    "sub": "subtract",
    "div": "divide",
    "truediv": "divide",
    "neg": "negative",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "clamp": "clip",
}


def _with_axis(name: str) -> Callable[..., Any]:
    return lambda xp, x, axis=0: getattr(xp, name)(x, axis=axis)


def _reduction(name: str) -> Callable[..., Any]:
    return lambda xp, x, axis=None, *, keepdims=False: getattr(xp, name)(x, axis=axis, keepdims=keepdims)


def _torch_reduction(name: str) -> Callable[..., Any]:
    def reduce(xp: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        is_empty = isinstance(axis, Sequence) and len(axis) == 0  # To torch, no axes means all of them.
        return getattr(xp, name)(x, axis=None if is_empty else axis, keepdims=keepdims)

    return reduce


def _split(xp: Any, x: Any, sections: Any, axis: int = 0) -> list[Any]:
    if isinstance(sections, Sequence):
        return xp.pieces(x, sections, axis)
    if x.shape[axis] % sections:
        raise Untraceable("it splits an array unevenly")
    return xp.pieces(x, [i * x.shape[axis] // sections for i in range(1, sections)], axis)


def _dot(xp: Any, a: Any, b: Any) -> Any:
    if not {getattr(a, "ndim", 0), getattr(b, "ndim", 0)} <= {1, 2}:
        _refuse("dot on more than vectors and matrices")
    return xp.matmul(a, b)


def _outer(xp: Any, a: Any, b: Any) -> Any:
    return xp.reshape(a, (-1, 1)) * xp.reshape(b, (-1,))


def _diag(xp: Any, x: Any) -> Any:
    if x.ndim != 1:
        _refuse("diag on a matrix")
    return xp.where(xp.tape.add("eye", (), None, x.shape * 2, "bool"), x, xp.zeros_like(x))


def _roll(xp: Any, x: Any, shift: int, axis: int | None = None) -> Any:
    if axis is None:
        return xp.reshape(xp.roll(xp.reshape(x, (-1,)), shift, axis=0), x.shape)
    return xp.roll(x, shift, axis=axis)


def _linear(xp: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    product = xp.matmul(x, xp.matrix_transpose(weight) if weight.ndim > 1 else weight)
    return product if bias is None else product + bias


def _torch_squeeze(xp: Any, x: Any, axis: Any) -> Any:
    """torch leaves an axis that is not of length 1."""
    return xp.squeeze(x, [each for each in (axis if isinstance(axis, Sequence) else [axis]) if x.shape[each] == 1])


def _torch_softplus(xp: Any, x: Any) -> Any:
    """Past 20, torch gives `x` itself, which only float64 can tell from the true value."""
    x = xp.positive(x)
    return xp.where(x > 20, x, _activations.softplus(x)) if x.type == "float64" else _activations.softplus(x)


def _torch_cell(cell: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.nn.GRUCell` and its kin call."""

    def call(xp: Any, x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
        params = {"u": xp.matrix_transpose(w_hh)} | ({} if b_hh is None else {"c": b_hh})
        return cell(h, _linear(xp, x, w_ih, b_ih), params)

    return call


_COMMON: Spellings = {"concat": _with_axis("concat"), "concatenate": _with_axis("concat"), "stack": _with_axis("stack")}
_NUMPY: Spellings = {
    **_COMMON,
    **{name: _reduction(name) for name in ("all", "any", "max", "mean", "min", "prod", "std", "sum", "var")},
    "expand_dims": _with_axis("expand_dims"),
    "diag": _diag,
    "dot": _dot,
    "ndim": lambda xp, x: x.ndim,
    "outer": _outer,
    "roll": _roll,
    "shape": lambda xp, x: x.shape,
    "split": _split,
    "squeeze": lambda xp, x, axis: xp.squeeze(x, axis),
}
_TORCH: Spellings = {
    **_COMMON,
    **{name: _torch_reduction(name) for name in ("mean", "prod", "sum")},
    "amax": _torch_reduction("max"),
    "amin": _torch_reduction("min"),
    "outer": _outer,
    "cat": _with_axis("concat"),
    "chunk": _split,
    "unbind": _with_axis("unstack"),
    "unsqueeze": _with_axis("expand_dims"),
    "dim": lambda xp, x: x.ndim,
    "linear": _linear,
    "gru_cell": _torch_cell(cells.gru),
    "lstm_cell": _torch_cell(cells.lstm),
    "rnn_tanh_cell": _torch_cell(cells.elman),
    "lerp": lambda xp, start, end, weight: xp.add(start, xp.multiply(weight, xp.subtract(end, start))),
    "relu": lambda xp, x, inplace=False: _refuse("an in-place relu") if inplace else xp.relu(x),
    "silu": lambda xp, x, inplace=False: _refuse("an in-place silu") if inplace else _activations.silu(x),
    "sign": lambda xp, x: xp.astype(x > 0, x.dtype) - xp.astype(x < 0, x.dtype),  # Of NaN it is zero.
    "softplus": _torch_softplus,
    "squeeze": _torch_squeeze,
    "gelu": lambda xp, x, approximate="none": _activations.gelu(x, approximate=approximate == "tanh"),
    "equal": lambda *_: _refuse("torch.equal"),
}
_REFLECTED = frozenset(
    f"r{name}" for name in "and div floordiv lshift matmul mod or pow rshift sub truediv xor".split()
)
_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
METHODS = frozenset(
    "abs amax amin astype chunk clamp clip cos dim exp log mean pow prod relu reshape sigmoid sin sqrt square "
    "squeeze sum tanh unbind unsqueeze".split()
)


def _refuse(name: str) -> None:
    raise Untraceable(f"it calls {name}")


def _call(xp: Any, library: str, spellings: Spellings, name: str, args: Any, kwargs: Any) -> Any:
    if name in spellings:
        return spellings[name](xp, *args, **kwargs)
    standard = _ALIASES.get(name, name)
    if standard not in _STANDARD or (standard == "round" and len(args) > 1):
        _refuse(f"{library}.{name}")
    return getattr(xp, standard)(*args, **kwargs)


def call_numpy(xp: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call(xp, "numpy", _NUMPY, name, args, kwargs)


def call_torch(xp: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name.startswith("__"):  # One of a tensor's operators.
        name = name[2:-2]
        if name in _REFLECTED:
            name, args = name[1:], args[::-1]
    return _call(xp, "torch", _TORCH, name, args, {_KEYWORDS.get(k, k): v for k, v in kwargs.items()})


def call_method(xp: Any, name: str, as_torch: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Some methods, such as `sum`, take other arguments in torch than in NumPy."""
    if name == "astype":
        return xp.astype(*args, **kwargs)
    if name == "reshape" and len(args) > 2:
        args = (args[0], args[1:])
    return (call_torch if as_torch else call_numpy)(xp, name, *args, **kwargs)
