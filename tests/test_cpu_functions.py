"""The CPU kernels' elementary functions, in units in the last place, against NumPy in a wider type and mpmath."""

import itertools

import numpy as np
import pytest

import pararnn_xp as px

mpmath = pytest.importorskip("mpmath")
pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, on overflow and outside a domain.
]

# The most error allowed, in units in the last place.
OURS = {"exp": 1.5, "expm1": 2.5, "log": 1.5, "log1p": 2, "log2": 0.51, "log10": 0.51, "sigmoid": 3, "tanh": 3}
OURS |= {"sin": 2.5, "cos": 2.5, "sqrt": 0.5}
C_LIBRARY = dict.fromkeys(["acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan"], 3)
LIMITS = OURS | C_LIBRARY


def on_kernel(name, *arrays):
    def step(h, x, p):
        return (px.sigmoid if name == "sigmoid" else getattr(px.namespace(h), name))(*x)

    xs = [array[:, None, None] for array in arrays]  # One step of as many sequences.
    arguments = step, np.zeros(1, arrays[0].dtype), xs
    assert px.explain(*arguments, backend="numpy").kernel
    return px.solve(*arguments, backend="numpy").final[:, 0]


def by_numpy(name, *arrays):
    if name == "sigmoid":
        return np.exp(np.minimum(*arrays, 0)) / (1 + np.exp(-abs(*arrays)))
    return getattr(np, name)(*arrays)


def by_mpmath(name, *numbers):
    unusual = {"log2": lambda x: mpmath.log(x, 2), "pow": mpmath.power}
    return (unusual.get(name) or getattr(mpmath, name))(*map(mpmath.mpf, numbers))


def errors(name, *arrays):
    """In units in the last place. Where the result is not finite, it must be NumPy's."""
    got, dtype = on_kernel(name, *arrays), arrays[0].dtype
    wide = by_numpy(name, *(array.astype(np.float64 if dtype == np.float32 else np.longdouble) for array in arrays))
    rounded = wide.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    unit = np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max / 1.5))
    found = np.where(finite, abs(got - wide) / unit, 0)
    if np.finfo(wide.dtype).eps == np.finfo(dtype).eps:  # With no wider type, mpmath judges those that differ most.
        worst = [at for at in np.argsort(found)[-2000:] if found[at] != 0]
        found = np.zeros_like(found)
        with mpmath.workprec(120):
            for at in worst:
                found[at] = abs(by_mpmath(name, *(array[at] for array in arrays)) - got[at]) / unit[at]
    return found


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3]
    sizes += [1 / info.eps, 1 / info.eps + 1, 2 / info.eps, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in map(dtype, sizes))], dtype)


def around(centres, dtype, reach=8):
    """The numbers nearest to each centre, and their negatives."""
    integer = f"i{np.dtype(dtype).itemsize}"
    near = (np.array(centres, dtype).view(integer)[:, None] + np.arange(-reach, reach + 1, dtype=integer)).view(dtype)
    return np.concatenate([near, -near]).ravel()


def any_numbers(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype) * dtype(1)


def samples(dtype, count=40_000):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    seams = [1, 0.5**0.5, 2**0.5, 20, 40, 2**20, info.tiny, *np.log(2) * np.arange(0.5, 9, 0.5)]
    limits = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], float))
    spread = [rng.uniform(-size, size, count) for size in (1e-3, 1, 4, 45, 1.1 * limits[0], 2e6)]
    parts = [any_numbers(rng, dtype, count), *spread, around([*seams, *abs(limits)], dtype), special_values(dtype)]
    return np.concatenate(parts).astype(dtype)


def assert_within(limit, name, *arrays):
    found = errors(name, *arrays)
    at = found.argmax()  # A NaN, if there is one.
    assert found[at] <= limit + 1e-3, f"{name}{tuple(array[at] for array in arrays)} is {found[at]:.2f} units off"


@pytest.mark.parametrize("name", LIMITS)
def test_accuracy(name, dtype):
    assert_within(LIMITS[name], name, samples(dtype))


@pytest.mark.parametrize("name", LIMITS)
def test_zeros_infinities_and_nan_give_what_numpy_does(name, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    got, wanted = on_kernel(name, x), by_numpy(name, x.astype(float)).astype(dtype)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_relatively_accurate_at_their_zeros(name, dtype):
    quarters = np.arange(1, 700_000, dtype=np.longdouble)
    x = (quarters * 2 * np.arctan(np.longdouble(1))).astype(dtype)
    assert_within(LIMITS[name], name, x)
    hardest = x[np.argsort(abs(by_numpy(name, x.astype(float))))[:100]]
    with mpmath.workprec(200):
        wanted = np.array([float(by_mpmath(name, float(each))) for each in hardest], dtype)
    np.testing.assert_array_max_ulp(on_kernel(name, hardest), wanted, 2)


def test_a_huge_angle_changes_no_other_lane(dtype):
    x = np.random.default_rng(0).uniform(-9, 9, 1000).astype(dtype)
    mixed = np.where(np.arange(1000) % 7, x, dtype(1e30))
    np.testing.assert_array_equal(on_kernel("sin", mixed)[mixed == x], on_kernel("sin", x)[mixed == x])


def test_logarithms_of_powers_of_the_base_are_whole(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    np.testing.assert_array_equal(on_kernel("log2", np.ldexp(dtype(1), twos)), twos)
    np.testing.assert_array_equal(on_kernel("log10", np.array([float(f"1e{n}") for n in tens], dtype)), tens)


def test_pow_is_accurate_up_to_overflow(dtype):
    rng, count = np.random.default_rng(0), 50_000
    bases = [abs(any_numbers(rng, dtype, count)), rng.uniform(0.5, 2, count), 1 + rng.uniform(-1e-5, 1e-5, count)]
    x = np.concatenate(bases).astype(dtype)
    logs = 1.1 * np.log(np.finfo(dtype).max) * rng.uniform(-1, 1, x.size)
    assert_within(1.5, "pow", x, (logs / np.log(x)).astype(dtype))
    assert_within(0.8, "pow", rng.uniform(0, 10, count).astype(dtype), rng.uniform(-5, 5, count).astype(dtype))
    assert_within(0.8, "pow", rng.uniform(-10, 0, count).astype(dtype), rng.integers(-9, 9, count).astype(dtype))


def test_pow_is_exact_where_it_can_be(dtype):
    cases = [(x, y, x**y) for x in range(-300, 301) for y in range(54) if abs(x**y) <= 1 / np.finfo(dtype).eps]
    x, y, wanted = np.array([*cases, *((n * n, 0.5, n) for n in range(4000))], dtype).T
    np.testing.assert_array_equal(on_kernel("pow", x, y), wanted)


@pytest.mark.parametrize(("name", "limit"), [("pow", 1.5), ("atan2", 2), ("hypot", 1), ("nextafter", None)])
def test_every_pair_of_special_values(name, limit, dtype):
    x, y = np.array(list(itertools.product(special_values(dtype), repeat=2))).T
    got, wanted = on_kernel(name, x, y), by_numpy(name, x, y)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))
    if limit:
        assert_within(limit, name, x, y)
    else:
        np.testing.assert_array_equal(got, wanted)
