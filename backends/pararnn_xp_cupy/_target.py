"""CUDA C++ as a target. It is compiled without fusing, so a cell gives the same bits in every kernel."""

import math
import struct
from collections.abc import Iterable
from typing import Any

from pararnn_xp.plugin import Graph, Node, Target, Tracer

_TYPES = {"bool": "bool", "float16": "Half", "bfloat16": "BFloat", "float32": "float", "float64": "double"}
_INTEGERS = {"8": "char", "16": "short", "32": "int", "64": "long long"}

_EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_invert": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
    "abs": "fabs({0})",
    "round": "rint({0})",
    "subtract_from_product": "fma({0}, {1}, -{2})",
    "subtract_product": "fma(-{0}, {1}, {2})",
}
_FUNCTIONS = (  # Of CUDA's library, or of the prelude.
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp expm1 fast_reciprocal floor fma fmod hypot log "
    "log10 log1p log2 nextafter pow signbit sin sinh sqrt tan tanh trunc"
).split()
# Signed overflow is undefined in C++, so integers that may wrap are computed in an unsigned type, `U`.
_FOR_INTEGERS = {
    "add": "{U}({0}) + {U}({1})",
    "subtract": "{U}({0}) - {U}({1})",
    "multiply": "{U}({0}) * {U}({1})",
    "negative": "-{U}({0})",
    "abs": "{0} < 0 ? -{U}({0}) : {U}({0})",
    "shift_left": "{U}({0}) << {1}",
    "quotient": "{1} < 0 && {1} == -1 ? -{U}({0}) : {1} ? {0} / {1} : 0",
    "fmod": "{1} > 0 || ({1} && {1} != -1) ? {0} % {1} : 0",
}


def block(lines: Iterable[str], indent: int = 4) -> str:
    return ("\n" + " " * indent).join(lines)


def c_type(dtype: str) -> str:
    sign, _, bits = dtype.partition("int")
    return _TYPES.get(dtype) or f"{'unsigned' if sign else 'signed'} {_INTEGERS[bits]}"


def _literal(value: Any, dtype: str) -> str:
    if "float" not in dtype:
        return f"{int(value)}LL"
    if math.isfinite(value):
        return value.hex() + "f" * (dtype != "float64")
    return f"from_bits({struct.unpack('I', struct.pack('f', value))[0]}u)"


def _statement(node: Node, name: str, args: list[str], types: list[str]) -> str:
    if node.op == "const":
        expression = _literal(node.attr, node.dtype)
    elif node.op in _FUNCTIONS and "float" in types[0]:
        expression = f"{node.op}({', '.join(args)})"
    elif node.op == "bitwise_invert" and node.dtype == "bool":
        expression = f"!{args[0]}"
    else:
        template = ("float" not in types[0] and _FOR_INTEGERS.get(node.op)) or _EXPRESSIONS[node.op]
        unsigned = f"static_cast<{c_type('uint64' if '64' in node.dtype else 'uint32')}>"
        expression = template.format(*args, U=unsigned)
    return f"const auto {name} = static_cast<{c_type(node.dtype)}>({expression});"


def _sigmoid(xp: Any, x: Tracer) -> Tracer:
    """The exponential never overflows, so the lower tail is accurate, and a fast reciprocal is safe."""
    decay = xp.exp(-abs(x))
    upper = 1 / (1 + decay) if x.type == "float64" else x.tape.instruction("fast_reciprocal", 1 + decay)
    return xp.where(x < 0, decay * upper, upper)


TARGET = Target({"sigmoid": _sigmoid}, _statement)
_FUSIONS = {"add": ("fma", "fma"), "subtract": ("subtract_from_product", "subtract_product")}


def fused(graph: Graph, exact: int) -> Graph:
    """The graph with fused multiply-adds wherever they cannot change its first `exact` outputs."""
    nodes, needed = list(graph.nodes), set(graph.outputs[:exact])
    for index, node in reversed(list(enumerate(nodes))):
        if index in needed:
            needed.update(node.args)
        elif node.op in _FUSIONS and "float" in node.dtype:
            for side, arg in enumerate(node.args):
                if nodes[arg].op == "multiply":
                    args = (*nodes[arg].args, node.args[1 - side])
                    nodes[index] = node._replace(op=_FUSIONS[node.op][side], args=args)
    return Graph(nodes, graph.outputs)
