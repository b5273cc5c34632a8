"""Half-precision numbers, which kernels hold as 16-bit integers, to and from float32, in LLVM IR."""

import platform
import struct

from ._jit import host

TYPES = ("float16", "bfloat16")


def bits(value: float, dtype: str) -> int:
    """Of a constant, which the type holds exactly."""
    return int.from_bytes(struct.pack(">e" if dtype == "float16" else ">f", value)[:2])


def _converts_float16() -> bool:
    """On other processors LLVM would call a helper that this process lacks."""
    return "+f16c" in host()[1] or platform.machine().lower() in ("aarch64", "arm64")


# In these, W is a vector of 32-bit words, F of floats, H of 16-bit words, N of the processor's halves, and B of flags.
_WIDEN = {
    "bfloat16": """{o}.w = zext {H} {x} to {W}
{o}.s = shl {W} {o}.w, splat (i32 16)
{o} = bitcast {W} {o}.s to {F}""",
    "native": """{o}.n = bitcast {H} {x} to {N}
{o} = fpext {N} {o}.n to {F}""",
    # The exponent is moved to float32's bias. A subnormal number is its integer times 2⁻²⁴.
    "float16": """{o}.w = zext {H} {x} to {W}
{o}.size = and {W} {o}.w, splat (i32 32767)
{o}.sign = xor {W} {o}.w, {o}.size
{o}.top = shl {W} {o}.sign, splat (i32 16)
{o}.moved = shl {W} {o}.size, splat (i32 13)
{o}.special = icmp uge {W} {o}.size, splat (i32 31744)
{o}.bias = select {B} {o}.special, {W} splat (i32 1879048192), {W} splat (i32 939524096)
{o}.normal = add {W} {o}.moved, {o}.bias
{o}.count = sitofp {W} {o}.size to {F}
{o}.scaled = fmul {F} {o}.count, splat (float 0x3E70000000000000)
{o}.subnormal = bitcast {F} {o}.scaled to {W}
{o}.small = icmp ult {W} {o}.size, splat (i32 1024)
{o}.unsigned = select {B} {o}.small, {W} {o}.subnormal, {W} {o}.normal
{o}.all = or {W} {o}.unsigned, {o}.top
{o} = bitcast {W} {o}.all to {F}""",
}
# Each rounds to the nearest, and on a tie to the even one.
_NARROW = {
    "bfloat16": """{o}.w = bitcast {F} {x} to {W}
{o}.high = lshr {W} {o}.w, splat (i32 16)
{o}.odd = and {W} {o}.high, splat (i32 1)
{o}.up = add {W} {o}.w, splat (i32 32767)
{o}.even = add {W} {o}.up, {o}.odd
{o}.rounded = lshr {W} {o}.even, splat (i32 16)
{o}.t = trunc {W} {o}.rounded to {H}
{o}.nan = fcmp uno {F} {x}, {x}
{o} = select {B} {o}.nan, {H} splat (i16 32704), {H} {o}.t""",
    "native": """{o}.n = fptrunc {F} {x} to {N}
{o} = bitcast {N} {o}.n to {H}""",
    # Adding ½ to a number that will be subnormal rounds it, and leaves its bits at the bottom.
    "float16": """{o}.w = bitcast {F} {x} to {W}
{o}.size = and {W} {o}.w, splat (i32 2147483647)
{o}.top = xor {W} {o}.w, {o}.size
{o}.sign = lshr {W} {o}.top, splat (i32 16)
{o}.high = lshr {W} {o}.size, splat (i32 13)
{o}.odd = and {W} {o}.high, splat (i32 1)
{o}.up = add {W} {o}.size, splat (i32 -939520001)
{o}.even = add {W} {o}.up, {o}.odd
{o}.normal = lshr {W} {o}.even, splat (i32 13)
{o}.f = bitcast {W} {o}.size to {F}
{o}.sum = fadd {F} {o}.f, splat (float 0.5)
{o}.bits = bitcast {F} {o}.sum to {W}
{o}.subnormal = sub {W} {o}.bits, splat (i32 1056964608)
{o}.small = icmp ult {W} {o}.size, splat (i32 947912704)
{o}.finite = select {B} {o}.small, {W} {o}.subnormal, {W} {o}.normal
{o}.nan = fcmp uno {F} {x}, {x}
{o}.special = select {B} {o}.nan, {W} splat (i32 32256), {W} splat (i32 31744)
{o}.large = icmp uge {W} {o}.size, splat (i32 1199570944)
{o}.unsigned = select {B} {o}.large, {W} {o}.special, {W} {o}.finite
{o}.all = or {W} {o}.unsigned, {o}.sign
{o} = trunc {W} {o}.all to {H}""",
}


def _printed(templates: dict[str, str], out: str, x: str, dtype: str, lanes: int) -> str:
    elements = {"W": "i32", "F": "float", "H": "i16", "N": "half", "B": "i1"}
    template = templates["native" if dtype == "float16" and _converts_float16() else dtype]
    return template.format(o=out, x=x, **{name: f"<{lanes} x {element}>" for name, element in elements.items()})


def widen(out: str, x: str, dtype: str, lanes: int) -> str:
    return _printed(_WIDEN, out, x, dtype, lanes)


def narrow(out: str, x: str, dtype: str, lanes: int) -> str:
    return _printed(_NARROW, out, x, dtype, lanes)
