"""The common transcendental functions as polynomials, which vectorise where the C library's do not.

Each is within three units in the last place, and is relatively accurate near zero too. None needs `fma` to be fused.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pararnn_xp.plugin import Tracer


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    ln2: tuple[float, float]  # The first part times any exponent is exact.


_FORMATS = {
    "float32": _Format("int32", 23, 127, 7, 4, 4, (0.693359375, math.log(2) - 0.693359375)),
    "float64": _Format("int64", 52, 1023, 13, 10, 8, (0.6931471803691238, 1.9082149292705877e-10)),
}
# Constants in parts, all but the last of which are short enough for exact products: 26 bits, and 33 for π/2.
_LOG2_E = (1.4426950216293335, 1.9259629911266175e-08)
_LOG10_E = (0.4342944771051407, 4.798111141615973e-09)
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_MAX_ANGLE = 2.0**20


def _fma(a: Any, b: Any, c: Any) -> Tracer:
    tape = next(value for value in (a, b, c) if isinstance(value, Tracer)).tape
    return tape.instruction("fma", a, b, c)


def _bits(x: Tracer, dtype: str) -> Tracer:
    return x.tape.add("bitcast", (x,), None, (), dtype)


def _clamped(x: Tracer, low: float, high: float) -> Tracer:
    """NaN stays NaN."""
    x = x.tape.xp.where(x > high, high, x)
    return x.tape.xp.where(x < low, low, x)


def _polynomial(x: Tracer, coefficients: list[Any]) -> Tracer:
    """By Estrin's scheme, whose chain of dependent operations is short. The lowest order comes first."""
    while len(coefficients) > 1:
        pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
        coefficients, x = [_fma(x, pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs], x * x
    return coefficients[0]


def _leading(x: Tracer, count: int) -> Tracer:
    """A float64's first `count` bits."""
    return _bits(_bits(x, "int64") & -(1 << (53 - count)), "float64")


def _nearest(x: Tracer, factor: float) -> tuple[Tracer, Tracer]:
    """The whole number nearest to `x * factor`: as a float, and in the low bits of an integer."""
    form = _FORMATS[x.type]
    rounder = 1.5 * 2.0**form.mantissa
    shifted = _fma(x, factor, rounder)
    return shifted - rounder, _bits(shifted, form.integer)


def _exp_series(r: Tracer) -> Tracer:
    """(exp(r) - 1 - r) / r²."""
    return _polynomial(r, [1 / math.factorial(n) for n in range(2, _FORMATS[r.type].exp_terms + 1)])


def _reduced(x: Tracer) -> tuple[Tracer, Tracer]:
    """`p` and `k` with exp(x) = (1 + p) 2^k. Only the low bits of the integer `k` count."""
    ln2 = _FORMATS[x.type].ln2
    k, bits = _nearest(x, 1 / math.log(2))
    r = _fma(k, -ln2[1], _fma(k, -ln2[0], x))
    return _fma(r * r, _exp_series(r), r), bits


def _two_to(k: Tracer, dtype: str) -> Tracer:
    form = _FORMATS[dtype]
    return _bits((k + form.bias) << form.mantissa, dtype)


def _scaled(x: Tracer, k: Tracer) -> Tracer:
    return x * _two_to(k >> 1, x.type) * _two_to(k - (k >> 1), x.type)  # In halves, to reach subnormals.


def _reach(dtype: str) -> float:
    """Past this size, a number's exponential is zero or infinite."""
    return (_FORMATS[dtype].bias + _FORMATS[dtype].mantissa + 2) * math.log(2)


def exp(xp: Any, x: Tracer) -> Tracer:
    p, k = _reduced(_clamped(x, -_reach(x.type), _reach(x.type)))
    return _scaled(1 + p, k)


def _long_exp(xp: Any, high: Tracer, low: Tracer) -> Tracer:
    """exp(high + low) in float64, with one rounding that counts."""
    ln2, reach = _FORMATS["float64"].ln2, _reach("float64")
    high, low = _clamped(high, -reach, reach), xp.where(abs(high) < reach, low, 0)
    k, bits = _nearest(high, 1 / math.log(2))
    high, low = _fma(k, -ln2[0], high), _fma(k, -ln2[1], low)
    r, rounded = high + low, 1 + high
    return _scaled(rounded + _fma(r * r, _exp_series(r), (1 - rounded) + high + low), bits)


def _small_expm1(x: Tracer) -> Tracer:
    p, k = _reduced(_clamped(x, -40, 40))
    scale = _two_to(k, x.type)
    return _fma(scale, p, scale - 1)


def expm1(xp: Any, x: Tracer) -> Tracer:
    return xp.where(x > 40, exp(xp, x), xp.copysign(_small_expm1(x), x))


def tanh(xp: Any, x: Tracer) -> Tracer:
    grown = _small_expm1(x + x)
    return xp.copysign(grown / (grown + 2), x)


def sigmoid(xp: Any, x: Tracer) -> Tracer:
    """Both sides of the fraction are scaled down, so that the exponential overflows only once the result is zero."""
    shift = _FORMATS[x.type].mantissa + 2
    p, k = _reduced(_clamped(-x, -40, _reach(x.type)))
    return 2.0**-shift / _fma(1 + p, _two_to(k - shift, x.type), 2.0**-shift)


def _frexp(xp: Any, x: Tracer) -> tuple[Tracer, Tracer]:
    """`f` and `k` with x = (1 + f) 2^k, and 1 + f between √½ and √2."""
    form, tape = _FORMATS[x.type], x.tape
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(xp.where(subnormal, x * 2.0**form.mantissa, x), form.integer)
    k = (bits - _bits(tape.constant(math.sqrt(0.5), x.type), form.integer)) >> form.mantissa
    f = _bits(bits - (k << form.mantissa), x.type) - 1
    return f, tape.cast(xp.where(subnormal, k - form.mantissa, k), x.type)


def _in_log_domain(xp: Any, x: Tracer, value: Tracer) -> Tracer:
    special = xp.where(x == 0, -math.inf, xp.where(x < 0, math.nan, x))
    return xp.where((x > 0) & (x < math.inf), value, special)


def log(xp: Any, x: Tracer) -> Tracer:
    form, (f, k) = _FORMATS[x.type], _frexp(xp, x)
    s = f / (2 + f)
    rest = s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(form.log_terms)])
    return _in_log_domain(xp, x, _fma(k, form.ln2[0], f + _fma(s, rest - f, k * form.ln2[1])))


def _wide_log(xp: Any, x: Tracer) -> Tracer:
    """A float32's logarithm to 39 bits, as a float64."""
    f, k = _frexp(xp, x)
    f, k = (x.tape.cast(part, "float64") for part in (f, _in_log_domain(xp, x, k)))
    s = f / (2 + f)
    return _fma(s, _polynomial(s * s, [2 / (2 * n + 1) for n in range(7)]), k * math.log(2))


def _long_log(xp: Any, x: Tracer) -> tuple[Tracer, Tracer]:
    """A float64's logarithm to 63 bits, as its first 26 and the rest.

    log(1 + f) = 2 atanh(s) + 2 atanh(d), where d is tiny, and s is so short that the first two terms are exact.
    """
    ln2, (f, k) = _FORMATS["float64"].ln2, _frexp(xp, x)
    third, short = _leading(f / _fma(f, 3, 6), 15), _leading(f, 26)
    s = 3 * third
    d = _fma(-s, f - short, _fma(-s, short, f - 2 * s)) / _fma(-s, f, 2 + f)
    square = s * s
    low = square * square * s * _polynomial(square, [2 / (2 * n + 5) for n in range(11)])
    high, low = k * ln2[0], low + _fma(d, _fma(d * d, 2 / 3, 2), k * ln2[1])
    for term in (2 * s, 18 * third * third * third):
        total = high + term
        high, low = total, low + ((high - total) + term)
    leading = _leading(high + low, 26)
    return _in_log_domain(xp, x, leading), (high - leading) + low


def _log_times(factor: tuple[float, float], xp: Any, x: Tracer) -> Tracer:
    """A logarithm to another base. It is rounded once, so that a power of the base gives a whole number."""
    if x.type == "float32":
        return x.tape.cast(_wide_log(xp, x) * sum(factor), "float32")
    high, low = _long_log(xp, x)
    return _fma(high, factor[0], _fma(high, factor[1], low * sum(factor)))


def log1p(xp: Any, x: Tracer) -> Tracer:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return xp.copysign(log(xp, rounded) + xp.where(xp.isfinite(lost), lost, 0), x)


def _positive_pow(xp: Any, x: Tracer, y: Tracer) -> Tracer:
    """The exponential magnifies the logarithm's error, so both are found in more than the working precision."""
    if x.type == "float32":
        power = _clamped(x.tape.cast(y, "float64") * _wide_log(xp, x), -_reach("float32"), _reach("float32"))
        k, bits = _nearest(power, 1 / math.log(2))
        series = _polynomial(_fma(k, -math.log(2), power), [1 / math.factorial(n) for n in range(9)])
        return x.tape.cast(series * _two_to(bits, "float64"), "float32")
    (high, low), short = _long_log(xp, x), _leading(y, 26)
    return _long_exp(xp, xp.where(xp.isinf(high), y, short) * high, _fma(y - short, high, y * low))


def pow(xp: Any, x: Tracer, y: Tracer) -> Tracer:
    size = _positive_pow(xp, abs(x), y)
    size = xp.where((y == 0) | (x == 1) | ((x == -1) & xp.isinf(y)), 1, size)
    whole = xp.floor(y) == y
    signed = xp.where(whole & (xp.floor(y / 2) != y / 2), xp.copysign(size, x), size)
    return xp.where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)


def _sine(name: str, xp: Any, x: Tracer) -> Tracer:
    """`sin`, or `cos`, which is a quarter turn ahead. Only the C library holds enough of π for a huge angle."""
    form, tape = _FORMATS[x.type], x.tape
    r = tape.cast(x, "float64")
    k, quarters = _nearest(r, 2 / math.pi)
    for part in _HALF_PI if x.type == "float64" else (_HALF_PI[0], sum(_HALF_PI[1:])):
        r = _fma(k, -part, r)
    r, quarters = tape.cast(r, x.type), tape.cast(quarters, form.integer) + int(name == "cos")
    odd, even = (
        _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + shift) for n in range(1, form.sine_terms + 1)])
        for shift in (1, 0)
    )
    value = xp.where(quarters & 1 == 0, xp.copysign(_fma(r * r * r, odd, r), r), _fma(r * r, even, 1))
    value = xp.where(quarters & 2 == 0, value, -value)
    return tape.add("rarely", (abs(x) > _MAX_ANGLE, x, value), name, (), x.type)


def _quotient(xp: Any, a: Tracer, b: Tracer) -> Tracer:
    """Integer division traps on the processor where NumPy gives zero, or wraps."""
    minus_one = (b < 0) & (b + 1 == 0)
    divided = a.tape.instruction("unchecked_quotient", a, xp.where((b == 0) | minus_one, 1, b))
    return xp.where(b == 0, 0, xp.where(minus_one, -a, divided))


def _fmod(xp: Any, a: Tracer, b: Tracer) -> Tracer | None:
    return None if "float" in a.type else xp.where(b == 0, 0, a - b * _quotient(xp, a, b))


EXPANSIONS: dict[str, Callable[..., Tracer | None]] = {
    "abs": lambda xp, x: None if "float" in x.type else xp.where(x < 0, -x, x),
    "cos": partial(_sine, "cos"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log10": partial(_log_times, _LOG10_E),
    "log1p": log1p,
    "log2": partial(_log_times, _LOG2_E),
    "pow": pow,
    "sigmoid": sigmoid,
    "sin": partial(_sine, "sin"),
    "tanh": tanh,
    "fmod": _fmod,
    "quotient": _quotient,
}
