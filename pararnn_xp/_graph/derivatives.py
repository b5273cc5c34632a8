"""Forward and reverse mode on graphs, from one table. None stands for a derivative that is zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .dtypes import FLOATS, widened
from .ir import ELEMENTWISE, Graph, Node
from .shaping import replaced
from .tape import Tape
from .tracer import Tracer

Derivative = Tracer | None


def _larger(xp: Any, a: Tracer, b: Tracer, tie: Tracer | None = None) -> Tracer:
    """`maximum`'s derivative in `a`, which is `tie` at a tie. By default that is shared equally."""
    one = xp.ones_like(a)
    return xp.where(a > b, one, xp.where(a == b, one / 2 if tie is None else tie, 0))


def _over_square(xp: Any, a: Tracer, length: Tracer) -> Tracer:
    """`a / length²`, which is zero where both are."""
    return xp.where(length == 0, 0, a / length / length)


def _share(xp: Any, a: Tracer, b: Tracer) -> Tracer:
    return xp.sigmoid(xp.where(xp.isinf(a) & (a == b), 0, a - b))


# The partial derivatives of y = op(a, b) in each argument. An operation that is not here has none.
PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "abs": lambda xp, y, a: (xp.sign(a),),
    "acos": lambda xp, y, a: (-1 / xp.sqrt((1 - a) * (1 + a)),),
    "acosh": lambda xp, y, a: (1 / (xp.sqrt(a - 1) * xp.sqrt(a + 1)),),
    "add": lambda xp, y, a, b: (1, 1),
    "asin": lambda xp, y, a: (1 / xp.sqrt((1 - a) * (1 + a)),),
    "asinh": lambda xp, y, a: (1 / xp.hypot(a, 1),),
    "atan": lambda xp, y, a: (1 / (1 + a * a),),
    "atan2": lambda xp, y, a, b: (_over_square(xp, b, xp.hypot(a, b)), _over_square(xp, -a, xp.hypot(a, b))),
    "atanh": lambda xp, y, a: (1 / ((1 - a) * (1 + a)),),
    "chain": lambda xp, y, a, b: (b, a),
    "copysign": lambda xp, y, a, b: (xp.sign(a) * xp.sign(y), None),
    "cos": lambda xp, y, a: (-xp.sin(a),),
    "cosh": lambda xp, y, a: (xp.sinh(a),),
    "divide": lambda xp, y, a, b: (1 / b, -xp.chain(y, 1 / b)),
    "exp": lambda xp, y, a: (y,),
    "expm1": lambda xp, y, a: (xp.exp(a),),
    "hypot": lambda xp, y, a, b: (xp.chain(a, 1 / y), xp.chain(b, 1 / y)),
    "log": lambda xp, y, a: (1 / a,),
    "log10": lambda xp, y, a: (math.log10(math.e) / a,),
    "log1p": lambda xp, y, a: (1 / (1 + a),),
    "log2": lambda xp, y, a: (math.log2(math.e) / a,),
    "logaddexp": lambda xp, y, a, b: (_share(xp, a, b), _share(xp, b, a)),
    "maximum": lambda xp, y, a, b: (_larger(xp, a, b), _larger(xp, b, a)),
    "minimum": lambda xp, y, a, b: (_larger(xp, b, a), _larger(xp, a, b)),
    "multiply": lambda xp, y, a, b: (b, a),
    "negative": lambda xp, y, a: (-1,),
    "nextafter": lambda xp, y, a, b: (1, None),
    "normal_cdf": lambda xp, y, a: (xp.exp(-a * a / 2) / math.sqrt(2 * math.pi),),
    "pow": lambda xp, y, a, b: (xp.chain(b, a ** (b - 1)), xp.chain(y, xp.log(a))),
    "relu": lambda xp, y, a: (xp.where(a > 0, xp.ones_like(a), 0),),
    "remainder": lambda xp, y, a, b: (1, -(a // b)),
    "sigmoid": lambda xp, y, a: (y * (1 - y),),
    "sin": lambda xp, y, a: (xp.cos(a),),
    "sinh": lambda xp, y, a: (xp.cosh(a),),
    "sqrt": lambda xp, y, a: (0.5 / y,),
    "subtract": lambda xp, y, a, b: (1, -1),
    "tan": lambda xp, y, a: (1 + y * y,),
    "tanh": lambda xp, y, a: ((1 - y) * (1 + y),),
    "tied_maximum": lambda xp, y, a, b, tie: (_larger(xp, a, b, tie), _larger(xp, b, a, 1 - tie), None),
    "tied_minimum": lambda xp, y, a, b, tie: (_larger(xp, b, a, tie), _larger(xp, a, b, 1 - tie), None),
}


def _through(node: Node, value: Tracer, args: list[Tracer], which: int, seed: Tracer, guarded: bool) -> Derivative:
    """`seed` times an elementwise node's derivative in one argument. Both modes are this."""
    xp = value.tape.xp
    if node.op == "where":
        return xp.where(args[0], seed, 0) if which == 1 else xp.where(args[0], 0, seed)
    if node.op == "cast":
        return seed
    partial = PARTIALS[node.op](xp, value, *args)[which] if node.op in PARTIALS else None
    if isinstance(partial, int):
        return seed if partial == 1 else -seed
    return None if partial is None else xp.chain(partial, seed, guarded)


def _plus(total: Derivative, term: Derivative) -> Derivative:
    return term if total is None else total if term is None else total + term


def or_zero(derivative: Derivative, like: Tracer) -> Tracer:
    return like.tape.constant(0, like.type, like.shape) if derivative is None else derivative


def _tangent(node: Node, value: Tracer, args: list[Tracer], seeds: list[Derivative], guarded: bool) -> Derivative:
    tape, xp = value.tape, value.tape.xp
    if node.op == "call":  # Its first argument is the state, and its function knows the Jacobian.
        jacobian = tape.add("call", args, node.attr.jacobian, node.shape * 2, node.dtype)
        return xp.matmul(seeds[0], jacobian.mT)
    if node.op != "matmul" and node.op not in ELEMENTWISE:  # Linear in all of its arguments at once.
        return tape.copy(node, [or_zero(seed, arg) for seed, arg in zip(seeds, args, strict=True)])
    total = None
    for which, seed in enumerate(seeds):
        if seed is not None and node.op == "matmul":
            total = _plus(total, xp.matmul(args[0], seed, guarded) if which else xp.matmul(seed, args[1], guarded))
        elif seed is not None:
            total = _plus(total, _through(node, value, args, which, seed, guarded))
    return None if total is None else xp.broadcast_to(tape.cast(total, node.dtype), node.shape)


def push_forward(
    graph: Graph, inputs: Sequence[Tracer], seeds: Sequence[Derivative], guarded: bool = True
) -> tuple[list[Tracer], list[Derivative]]:
    """The graph's outputs and their tangents, on the tape of `inputs`."""
    tape = inputs[0].tape

    def visit(node: Node, pairs: list[Any]) -> tuple[Tracer, Derivative]:
        args, tangents = [arg for arg, _ in pairs], [tangent for _, tangent in pairs]
        value = tape.copy(node, args)
        if node.dtype not in FLOATS or all(tangent is None for tangent in tangents):
            return value, None
        return value, _tangent(node, value, args, tangents, guarded)

    pairs = graph.fold(list(zip(inputs, seeds, strict=True)), visit)
    return [pairs[i][0] for i in graph.outputs], [pairs[i][1] for i in graph.outputs]


def _unslice(tape: Tape, node: Node, seed: Tracer, shape: tuple[int, ...]) -> Tracer:
    """Puts a slice back in its place, among zeros."""
    xp = tape.xp
    for axis, (start, step) in enumerate(node.attr):
        count = seed.shape[axis]
        if step < 0:
            seed, start, step = xp.flip(seed, axis=axis), start + (count - 1) * step, -step
        if step > 1:
            spaced = xp.stack([seed] + [xp.zeros_like(seed)] * (step - 1), axis=axis + 1)
            spaced = xp.reshape(spaced, replaced(seed.shape, axis, count * step))
            seed = xp.along(spaced, axis, slice(0, (count - 1) * step + 1))
        margins = (start, shape[axis] - start - seed.shape[axis])
        before, after = (tape.constant(0, seed.type, replaced(seed.shape, axis, size)) for size in margins)
        seed = xp.concat([before, seed, after], axis=axis)
    return seed


def _cotangent(node: Node, value: Tracer, args: list[Tracer], which: int, seed: Tracer) -> Derivative:
    """One argument's share of `seed`, before the axes that it was broadcast along are summed."""
    xp, arg = value.tape.xp, args[which]
    match node.op:
        case "reshape":
            return xp.reshape(seed, arg.shape)
        case "broadcast":
            return seed
        case "sum":
            return xp.broadcast_to(seed, arg.shape)
        case "permute":
            return xp.permute_dims(seed, [node.attr.index(axis) for axis in range(arg.ndim)])
        case "slice":
            return _unslice(value.tape, node, seed, arg.shape)
        case "concat":
            start = sum(earlier.shape[node.attr] for earlier in args[:which])
            return xp.along(seed, node.attr, slice(start, start + arg.shape[node.attr]))
        case "matmul":
            return xp.matmul(args[0].mT, seed, True) if which else xp.matmul(seed, args[1].mT, True)
    return _through(node, value, args, which, seed, True)


def pull_back(graph: Graph, inputs: Sequence[Tracer], seeds: Sequence[Derivative]) -> list[Derivative]:
    """The cotangents of the graph's inputs, given those of its outputs."""
    tape, xp = inputs[0].tape, inputs[0].tape.xp
    values = graph.fold(inputs, tape.copy)
    totals: list[Derivative] = [None] * len(values)
    for index, seed in zip(graph.outputs, seeds, strict=True):
        totals[index] = _plus(totals[index], seed)
    for index in reversed(range(len(values))):
        node, total = graph.nodes[index], totals[index]
        args = [values[arg] for arg in node.args]
        for which, arg in enumerate(args):
            if total is None or arg.type not in FLOATS:
                continue
            share = _cotangent(node, values[index], args, which, total)
            if share is not None:
                own = (1,) * (share.ndim - arg.ndim) + arg.shape
                share = xp.sum(share, axis=[i for i, size in enumerate(own) if size == 1], keepdims=True)
                share = tape.cast(xp.reshape(share, arg.shape), widened(arg.type))
                totals[node.args[which]] = _plus(totals[node.args[which]], share)
    return [totals[index] for index in graph.inputs]
