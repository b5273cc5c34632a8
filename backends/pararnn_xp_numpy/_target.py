"""LLVM IR as a target. Every value is a vector of `LANES` lanes, so nothing rests on a vectoriser.

No operation is fused or reordered, so a cell gives the same bits in every kernel that holds it.
"""

import re
import struct

from pararnn_xp.plugin import ITEMSIZE, Node, Target

from . import _halves
from ._functions import EXPANSIONS

LANES = 16

_ELEMENTS = {"bool": "i1", "float16": "i16", "bfloat16": "i16", "float32": "float", "float64": "double"}
_SUFFIXES = {"float": "f32", "double": "f64"}
_MASK = f"<{LANES} x i1>"

# Each entry is for floats, signed integers and unsigned integers (with booleans).
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "unchecked_quotient": ("", "sdiv", "udiv"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "greater": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "greater_equal": ("fcmp oge", "icmp sge", "icmp uge"),
}
_INTRINSICS = {name: name for name in ("ceil", "copysign", "floor", "sqrt", "trunc")}
_INTRINSICS |= {"abs": "fabs", "fma": "fmuladd", "round": "roundeven"}
_C_LIBRARY = "acos acosh asin asinh atan atan2 atanh cosh fmod hypot nextafter sinh tan".split()  # Called lane by lane.


def element(dtype: str) -> str:
    return _ELEMENTS.get(dtype) or f"i{8 * ITEMSIZE[dtype]}"


def vector(dtype: str) -> str:
    return f"<{LANES} x {element(dtype)}>"


def mangled(dtype: str) -> str:
    return f"v{LANES}{_SUFFIXES.get(element(dtype), element(dtype))}"


def _kind(dtype: str) -> int:
    return 0 if "float" in dtype else 1 if dtype.startswith("int") else 2


def _splat(dtype: str, value: float) -> str:
    if "float" not in dtype:
        return f"splat ({element(dtype)} {int(value)})"
    if dtype in _halves.TYPES:
        return f"splat (i16 {_halves.bits(value, dtype)})"
    if dtype == "float32":  # It is written as the double that it rounds to.
        value = struct.unpack("f", struct.pack("f", value))[0]
    return f"splat ({element(dtype)} 0x{struct.pack('>d', value).hex()})" if value else "zeroinitializer"


def _cast(out: str, x: str, source: str, to: str) -> str:
    typed = f"{vector(source)} {x}"
    if source != to and source in _halves.TYPES:
        return _halves.widen(out, x, source, LANES)
    if source != to and to in _halves.TYPES:
        return _halves.narrow(out, x, to, LANES)
    if to == "bool":
        return f"{out} = {_INSTRUCTIONS['not_equal'][_kind(source)]} {typed}, zeroinitializer"
    if "float" in source and "float" not in to:  # Saturating, since a value out of range would be poison.
        return f"{out} = call {vector(to)} @llvm.fpto{'?su'[_kind(to)]}i.sat.{mangled(to)}.{mangled(source)}({typed})"
    if "float" not in source and "float" in to:
        instruction = "?su"[_kind(source)] + "itofp"
    elif element(source) == element(to):
        instruction = "bitcast"
    elif source == "bool" or ITEMSIZE[source] < ITEMSIZE[to]:
        instruction = ("fpext", "sext", "zext")[_kind(source)]
    else:
        instruction = ("fptrunc", "trunc", "trunc")[_kind(source)]
    return f"{out} = {instruction} {typed} to {vector(to)}"


def _statement(node: Node, out: str, args: list[str], types: list[str]) -> str:
    op, result = node.op, vector(node.dtype)
    if op == "const":
        return f"{out} = bitcast {result} {_splat(node.dtype, node.attr)} to {result}"
    kind, own = _kind(types[0]), vector(types[0])
    typed = ", ".join(f"{vector(dtype)} {arg}" for arg, dtype in zip(args, types, strict=True))
    if op == "cast":
        return _cast(out, args[0], types[0], node.dtype)
    if op == "bitcast":
        return f"{out} = bitcast {typed} to {result}"
    if op == "where":
        return f"{out} = select {typed}"
    if op == "negative":
        return f"{out} = sub {own} zeroinitializer, {args[0]}" if kind else f"{out} = fneg {typed}"
    if op == "bitwise_invert":
        return f"{out} = xor {typed}, splat ({element(node.dtype)} -1)"
    if op == "signbit":
        bits = vector(f"int{8 * ITEMSIZE[types[0]]}")
        return f"{out}.b = bitcast {typed} to {bits}\n{out} = icmp slt {bits} {out}.b, zeroinitializer"
    if op in _INSTRUCTIONS:
        return f"{out} = {_INSTRUCTIONS[op][kind]} {own} {', '.join(args)}"
    if op in _INTRINSICS:
        return f"{out} = call {result} @llvm.{_INTRINSICS[op]}.{mangled(node.dtype)}({typed})"
    if op != "rarely" and op not in _C_LIBRARY:
        raise KeyError(op)
    name = f"rarely.{node.attr}" if op == "rarely" else f"each.{op}"
    return f"{out} = call {result} @{name}{'f' * (node.dtype == 'float32')}(i64 %live, {typed})"


TARGET = Target(EXPANSIONS, _statement)


def _lane_by_lane(name: str, result: str, arity: int) -> str:
    """A function of the C library, on the lanes that are in use."""
    scalar = result.split()[-1][:-1]
    each = range(arity)
    return f"""
declare {scalar} @{name}({", ".join(scalar for _ in each)})
define internal {result} @each.{name}(i64 %live, {", ".join(f"{result} %x{i}" for i in each)}) noinline #0 {{
entry:
  {" ".join(f"%m{i} = alloca {result} store {result} %x{i}, ptr %m{i}" for i in each)}
  br label %lane
lane:
  %i = phi i64 [0, %entry], [%next, %lane]
  {" ".join(f"%p{i} = getelementptr {scalar}, ptr %m{i}, i64 %i %a{i} = load {scalar}, ptr %p{i}" for i in each)}
  %y = call {scalar} @{name}({", ".join(f"{scalar} %a{i}" for i in each)})
  store {scalar} %y, ptr %p0
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %live
  br i1 %more, label %lane, label %done
done:
  %all = load {result}, ptr %m0
  ret {result} %all
}}"""


def _rarely(name: str, result: str) -> str:
    """A function of the C library where the mask is true, and `usual` elsewhere. It is seldom called."""
    return f"""
define internal {result} @rarely.{name}(i64 %live, {_MASK} %mask, {result} %x, {result} %usual) alwaysinline #0 {{
  %any = call i1 @llvm.vector.reduce.or.{mangled("bool")}({_MASK} %mask)
  br i1 %any, label %slow, label %fast
slow:
  %y = call {result} @each.{name}(i64 %live, {result} %x) cold
  %mixed = select {_MASK} %mask, {result} %y, {result} %usual
  ret {result} %mixed
fast:
  ret {result} %usual
}}"""


def module(functions: str, lanes: int = LANES) -> str:
    """Adds what the functions call, and their attributes, `#0`; and may narrow every vector to fewer `lanes`."""
    rare = dict.fromkeys(re.findall(r"call (<[^>]+>) @rarely\.(\w+)", functions))
    functions += "".join(_rarely(name, result) for result, name in rare)
    calls = dict.fromkeys(re.findall(r"call (<[^>]+>) @each\.(\w+)\((.*)\)", functions))
    helpers = {name: _lane_by_lane(name, result, args.count(",")) for result, name, args in calls}
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
    text = "\n".join([functions, *helpers.values(), attributes])
    return text.replace(f"<{LANES} x ", f"<{lanes} x ").replace(f".v{LANES}", f".v{lanes}")
