"""The one table of operations. Every pass over a graph looks its nodes up here, and raises on one that is missing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from . import derivative_rules as rules
from . import index_maps
from .index_maps import IndexMap
from .node import Node
from .tracer import Tracer

# How the type of the result follows from the common type of the operands:
#   floating: integers become floats.     arithmetic: it is kept, and booleans are refused.
#   rounding: an integer is its own result.     bitwise: it is kept, and floats are refused.     predicate: bool.
#   own: the function that writes the node gives it.
TypeRule = Literal["floating", "arithmetic", "rounding", "bitwise", "predicate", "own"]
# linear: in all its floating arguments at once.     bilinear: in either of its two.     first: in the first alone.
# nonlinear: but continuous.     jumps: an argument's last bit can change the result by much more.
Linearity = Literal["linear", "bilinear", "first", "nonlinear", "jumps"]
# elementwise: it computes on broadcast arguments.     view: it rearranges one argument.     join: or several.
# sum: it adds up what its index map reads, or the products of that.     opaque: nothing is known of it.
Kind = Literal["source", "elementwise", "view", "join", "sum", "opaque"]


class Operation(NamedTuple):
    kind: Kind
    arity: int | None  # None stands for any number of arguments.
    types: TypeRule
    index_maps: Callable[[Node, Sequence[Node]], list[IndexMap]]
    derivative: rules.Rules
    linearity: Linearity


def _function(partials: Any, types: TypeRule = "floating", linearity: Linearity = "nonlinear") -> Operation:
    """An elementwise function. `partials(xp, y, *args)` gives the derivative of its value `y` in each argument."""
    arity = partials.__code__.co_argcount - 2
    return Operation("elementwise", arity, types, index_maps.broadcast, rules.partials(partials), linearity)


def _steps(arity: int, types: TypeRule) -> Operation:
    """An elementwise function that is constant between its jumps."""
    return Operation("elementwise", arity, types, index_maps.broadcast, rules.ZERO, "jumps")


def _linear(kind: Kind, maps: Any, transpose: rules.ArgumentRule) -> Operation:
    return Operation(kind, None if kind == "join" else 1, "own", maps, rules.transposed_by(transpose), "linear")


def _larger(xp: Any, a: Tracer, b: Tracer, tie: Tracer | None = None) -> Tracer:
    """`maximum`'s derivative in `a`, which is `tie` at a tie. By default that is shared equally."""
    one = xp.ones_like(a)
    return xp.where(a > b, one, xp.where(a == b, one / 2 if tie is None else tie, 0))


def _over_square(xp: Any, a: Tracer, length: Tracer) -> Tracer:
    """`a / length²`, which is zero where both are."""
    return xp.where(length == 0, 0, a / length / length)


def _share(xp: Any, a: Tracer, b: Tracer) -> Tracer:
    return xp.sigmoid(xp.where(xp.isinf(a) & (a == b), 0, a - b))


_SOURCE = Operation("source", 0, "own", index_maps.broadcast, rules.ZERO, "linear")

OPERATIONS: dict[str, Operation] = {
    "input": _SOURCE,  # `attr` is its role.
    "const": _SOURCE,  # `attr` is its value.
    "eye": _SOURCE,
    # ---- Moving and adding up elements
    "broadcast": _linear("view", index_maps.broadcast, lambda at, _, seed: seed),
    "reshape": _linear("view", index_maps.reshape, lambda at, _, seed: at.xp.reshape(seed, at.args[0].shape)),
    "permute": _linear("view", index_maps.permute, rules.unpermute),  # `attr` is the order of the axes.
    "slice": _linear("view", index_maps.slice_, rules.unslice),  # `attr` is (start, step) for each axis.
    "concat": _linear("join", index_maps.concat, rules.unconcat),  # `attr` is the axis.
    # `attr` is the axes, which are kept with size 1.
    "sum": _linear("sum", index_maps.sum_, lambda at, _, seed: at.xp.broadcast_to(seed, at.args[0].shape)),
    "matmul": Operation("sum", 2, "own", index_maps.matmul, rules.MATMUL, "bilinear"),  # `attr` is as in `chain`.
    "call": Operation("opaque", None, "own", index_maps.everything, rules.CALL, "nonlinear"),  # Of the function `attr`.
    # ---- The library's own elementwise operations
    "cast": _function(lambda xp, y, a: (1,), "own", "linear"),
    "where": Operation("elementwise", 3, "own", index_maps.broadcast, rules.WHERE, "linear"),
    # The chain rule's product. If `attr` is true it is guarded: a zero in either factor cancels infinity and NaN.
    "chain": _function(lambda xp, y, a, b: (b, a), "own", "bilinear"),
    # `maximum` and `minimum`, with a third operand: the first one's share of the derivative at a tie.
    "tied_maximum": _function(lambda xp, y, a, b, t: (_larger(xp, a, b, t), _larger(xp, b, a, 1 - t), None), "own"),
    "tied_minimum": _function(lambda xp, y, a, b, t: (_larger(xp, b, a, t), _larger(xp, a, b, 1 - t), None), "own"),
    "normal_cdf": _function(lambda xp, y, a: (xp.exp(-a * a / 2) / math.sqrt(2 * math.pi),)),
    "relu": _function(lambda xp, y, a: (xp.where(a > 0, xp.ones_like(a), 0),)),
    "sigmoid": _function(lambda xp, y, a: (y * (1 - y),)),
    # ---- The Array API standard's
    "abs": _function(lambda xp, y, a: (xp.sign(a),), "arithmetic"),
    "acos": _function(lambda xp, y, a: (-1 / xp.sqrt((1 - a) * (1 + a)),)),
    "acosh": _function(lambda xp, y, a: (1 / (xp.sqrt(a - 1) * xp.sqrt(a + 1)),)),
    "add": _function(lambda xp, y, a, b: (1, 1), "arithmetic", "linear"),
    "asin": _function(lambda xp, y, a: (1 / xp.sqrt((1 - a) * (1 + a)),)),
    "asinh": _function(lambda xp, y, a: (1 / xp.hypot(a, 1),)),
    "atan": _function(lambda xp, y, a: (1 / (1 + a * a),)),
    "atan2": _function(
        lambda xp, y, a, b: (_over_square(xp, b, xp.hypot(a, b)), _over_square(xp, -a, xp.hypot(a, b))),
        linearity="jumps",
    ),
    "atanh": _function(lambda xp, y, a: (1 / ((1 - a) * (1 + a)),)),
    "copysign": _function(lambda xp, y, a, b: (xp.sign(a) * xp.sign(y), None), linearity="jumps"),
    "cos": _function(lambda xp, y, a: (-xp.sin(a),)),
    "cosh": _function(lambda xp, y, a: (xp.sinh(a),)),
    "divide": _function(lambda xp, y, a, b: (1 / b, -xp.chain(y, 1 / b)), linearity="first"),
    "exp": _function(lambda xp, y, a: (y,)),
    "expm1": _function(lambda xp, y, a: (xp.exp(a),)),
    "floor_divide": _steps(2, "arithmetic"),
    "hypot": _function(lambda xp, y, a, b: (xp.chain(a, 1 / y), xp.chain(b, 1 / y))),
    "log": _function(lambda xp, y, a: (1 / a,)),
    "log10": _function(lambda xp, y, a: (math.log10(math.e) / a,)),
    "log1p": _function(lambda xp, y, a: (1 / (1 + a),)),
    "log2": _function(lambda xp, y, a: (math.log2(math.e) / a,)),
    "logaddexp": _function(lambda xp, y, a, b: (_share(xp, a, b), _share(xp, b, a))),
    "maximum": _function(lambda xp, y, a, b: (_larger(xp, a, b), _larger(xp, b, a)), "arithmetic"),
    "minimum": _function(lambda xp, y, a, b: (_larger(xp, b, a), _larger(xp, a, b)), "arithmetic"),
    "multiply": _function(lambda xp, y, a, b: (b, a), "arithmetic", "bilinear"),
    "negative": _function(lambda xp, y, a: (-1,), "arithmetic", "linear"),
    "nextafter": _function(lambda xp, y, a, b: (1, None)),
    "pow": _function(lambda xp, y, a, b: (xp.chain(b, a ** (b - 1)), xp.chain(y, xp.log(a))), "arithmetic"),
    "remainder": _function(lambda xp, y, a, b: (1, -(a // b)), "arithmetic", "jumps"),
    "sign": _steps(1, "arithmetic"),
    "signbit": _steps(1, "predicate"),
    "sin": _function(lambda xp, y, a: (xp.cos(a),)),
    "sinh": _function(lambda xp, y, a: (xp.cosh(a),)),
    "sqrt": _function(lambda xp, y, a: (0.5 / y,)),
    "subtract": _function(lambda xp, y, a, b: (1, -1), "arithmetic", "linear"),
    "tan": _function(lambda xp, y, a: (1 + y * y,)),
    "tanh": _function(lambda xp, y, a: ((1 - y) * (1 + y),)),
    **dict.fromkeys("ceil floor round trunc".split(), _steps(1, "rounding")),
    **dict.fromkeys("equal greater greater_equal less less_equal not_equal".split(), _steps(2, "predicate")),
    **{f"bitwise_{name}": _steps(2, "bitwise") for name in "and left_shift or right_shift xor".split()},
    "bitwise_invert": _steps(1, "bitwise"),
}


def _named(*values: str) -> frozenset[str]:
    return frozenset(name for name, row in OPERATIONS.items() if row.kind in values or row.types in values)


# Columns of the table, for the tracer. `torch.compile` reads these far faster than it would the rows.
ELEMENTWISE, VIEWS = _named("elementwise"), _named("view")
FLOATING, ARITHMETIC, ROUNDINGS = _named("floating"), _named("arithmetic", "rounding"), _named("rounding")
BITWISE, PREDICATES = _named("bitwise"), _named("predicate")
FUNCTIONS = ELEMENTWISE - _named("own")  # `Tape.elementwise` gives these their types.
BINARY = frozenset(name for name in FUNCTIONS if OPERATIONS[name].arity == 2)
TIED = frozenset(["tied_maximum", "tied_minimum"])
