"""`scan` follows `lax.scan`, which is the oracle here, on NumPy, torch and JAX."""

import collections
import dataclasses
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

import pararnn_xp as px

pytestmark = pytest.mark.filterwarnings("error::pararnn_xp.NoKernelWarning")
CONVERT = {"numpy": np.array, "torch": torch.tensor, "jax": jnp.asarray}
RNG = np.random.default_rng(0)
Pair = collections.namedtuple("Pair", "a b")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    value: object
    count: object


def normal(*shape):
    return np.asarray(RNG.normal(size=shape), "float32")


def ints(*shape):
    return np.asarray(RNG.integers(-9, 9, shape), "int32")


def on(library, tree):
    return jax.tree.map(lambda x: CONVERT[library](x) if isinstance(x, np.ndarray) else x, tree)


def coupled(c, a):
    xp = px.namespace(a)
    b = xp.cos(xp.sum(xp.sin(a)) + xp.sum(xp.cos(c)))
    return xp.sin(c * b), b


def nested(c, x):
    pair = Pair(c["p"].a + x[0], c["p"].b * x[1]["k"])
    return {"p": pair, "none": None, "box": Box(c["box"].value / 2 + pair.a, c["box"].count + 1)}, [pair, None, (x[0],)]


def in_place(c, x):
    c += x
    c *= 0.5
    return c, c


# The step, init, xs, and further arguments.
CASES = {
    "a vector and a scalar": (coupled, normal(4), normal(5, 3)),
    "scalars": (lambda c, x: (c * 0.5 + x, c - x), normal(), normal(7)),
    "high ranks": (lambda c, x: (c * x[..., :1] + 1, c[1] + x[0, :, :1]), normal(2, 3, 4, 5), normal(6, 3, 4, 2)),
    "a transposed matrix": (lambda c, x: (c.T * 0.5 + x, c), normal(3, 3), normal(5, 3)),
    "a matrix product": (lambda c, x: (c @ x / 2, c[0]), normal(2, 3), normal(5, 3, 3)),
    "an outer product": (
        lambda c, x: (c / 2 + x[0][:, None] * x[1], c @ x[1]),
        normal(3, 2),
        (normal(5, 3), normal(5, 2)),
    ),
    "two populations": (lambda c, x: ((c[0] * x, c[1] + c[1] * x), c), (normal(70), normal(90)), normal(5)),
    "axes of one": (lambda c, x: (c + x, c * 2), normal(1, 4, 1), normal(5, 1)),
    "swapped": (lambda c, x: ((c[1], c[0] + x), c[0]), (normal(3), normal(3)), normal(5, 3)),
    "replaced": (lambda c, x: (x, c), normal(2, 3), normal(5, 2, 3)),
    "pytrees": (
        nested,
        {"p": Pair(normal(2), normal()), "none": None, "box": Box(normal(2), ints())},
        (normal(5, 2), {"k": normal(5)}),
    ),
    "integers": (lambda c, x: ((c * 3 + x) % 7, c // 2), ints(3), ints(6, 3)),
    "flags": (lambda c, x: ((c[0] ^ (x > 0), c[1] + x), ~c[0]), (np.array(False), normal()), normal(9)),
    "no inputs": (lambda c, x: (c * 1.5, c), normal(3), None, 4),
    "a length that agrees": (lambda c, x: (c + x, c), normal(), normal(4), 4),
    "no outputs": (lambda c, x: (c + x, None), normal(2), normal(4, 2)),
    "an empty output": (lambda c, x: (c + x, ()), normal(2), normal(4, 2)),
    "no carry": (lambda c, x: (None, x * 2), None, normal(4, 2)),
    "an empty carry": (lambda c, x: ((), x[0] + x[1]), (), (normal(4, 2), normal(4))),
    "nothing at all": (lambda c, x: (c, x), None, None, 3),
    "an empty array": (lambda c, x: (c + x, c), normal(0, 2), normal(4, 2)),
    "the inputs given out": (lambda c, x: (c, (x, x, c, c)), normal(2), normal(4, 3)),
    "zero steps": (coupled, normal(4), normal(0, 3)),
    "zero length": (lambda c, x: (c + 1, c), normal(2), None, 0),
    "one step": (coupled, normal(4), normal(1, 3)),
    "a float for init": (lambda c, x: (c + x, c * x), 0.5, normal(5)),
    "an int for a float": (lambda c, x: (c + x, c * x), 1, normal(5)),
    "numbers that follow each other": (lambda c, x: ((c[0] + x, c[1] + c[0]), c[1] * x), (0, 1.0), normal(5)),
    "a number that stays one": (lambda c, x: ((c[0] + 0.5, c[1] * c[0] + x), c[1]), (0.0, normal(2)), normal(5, 2)),
    "a number returned": (lambda c, x: ((0.0, c[0] + x), c[1]), (normal(), normal()), normal(5)),
    "in place": (in_place, normal(3), normal(5, 3)),
    "half precision": (lambda c, x: (c / 2 + x, c * x), ints(3).astype("float16"), ints(5, 3).astype("float16")),
    "complex": (lambda c, x: (c * 1j + x, c), normal(2).astype("complex64"), normal(5, 2)),
}


def same(found, want):
    assert jax.tree.structure(found) == jax.tree.structure(want)
    for got, expected in zip(jax.tree.leaves(found), jax.tree.leaves(want), strict=True):
        got = np.asarray(got.detach() if torch.is_tensor(got) else got)
        assert got.shape == expected.shape and got.dtype.kind == expected.dtype.kind
        assert got.dtype == expected.dtype or expected.weak_type  # Each library has its own type for a bare number.
        np.testing.assert_allclose(got, expected, rtol=2e-3 if got.itemsize == 2 else 2e-5, atol=1e-6)


def untraceable(step):
    def looped(carry, x):
        for leaf in jax.tree.leaves((carry, x), is_leaf=lambda value: hasattr(value, "shape")):
            if hasattr(leaf, "shape"):
                leaf.flatten()
        return step(carry, x)

    return looped


@pytest.mark.parametrize("form", [lambda step: step, px.Cell, untraceable], ids=["function", "cell", "loop"])
@pytest.mark.parametrize("library", CONVERT)
@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_lax_scan_does(case, library, form):
    step, *args = CASES[case]
    ours, given = form(step), on(library, args)
    for reverse in (False, True, True):
        with nullcontext([]) if reverse else px.explained() as calls:
            same(px.scan(ours, *given, reverse=reverse, unroll=2), lax.scan(step, *on("jax", args), reverse=reverse))
        if calls and form is not untraceable and case not in ("complex", "an empty array"):
            assert "plain loop" not in str(calls[0])
    jax.tree.map(np.testing.assert_array_equal, given, args)


MISTAKES = {
    "xs.1. has 3 steps, but xs.0. has 4": (lambda c, x: (c, x), normal(), (normal(4), normal(3))),
    "xs has 4 steps, but length has 5": (lambda c, x: (c, x), normal(), normal(4), 5),
    "length=": (lambda c, x: (c, x), normal(), None),
    "xs has no axes": (lambda c, x: (c, x), normal(), normal()),
    "pair .* returned one value": (lambda c, x: c + x, normal(), normal(4)),
    "pair .* returned 3 values": (lambda c, x: (c, c, c), normal(), normal(4)),
    "nested as in init.0., init.1., but the step returned carry": (
        lambda c, x: (x, x),
        (normal(), normal()),
        normal(4),
    ),
    r"shape of init from \(\) into \(2,\)": (lambda c, x: (c + x, x), 0.0, normal(4, 2)),
    "type of init from int32 into float": (lambda c, x: (c + x, x), ints(), normal(4)),
    "y must be an array or a number, not str": (lambda c, x: (c, "y"), normal(), normal(4)),
}


@pytest.mark.parametrize("form", [lambda step: step, untraceable], ids=["function", "loop"])
@pytest.mark.parametrize("library", CONVERT)
@pytest.mark.parametrize("message", MISTAKES)
def test_it_refuses_what_lax_scan_does(message, library, form):
    step, *args = MISTAKES[message]
    with pytest.raises((IndexError, TypeError, ValueError)):
        lax.scan(step, *on("jax", args))
    with pytest.raises(px.InputError, match=message):
        px.scan(form(step), *on(library, args))


def filtered(carry, x, p):
    xp, (h, count, total) = px.namespace(x), carry
    h = xp.tanh(h @ p + x * (count % 2))
    return (h, count + 1, total + xp.sum(h * h)), h[..., 0]


ARGS = normal(3, 2), normal(6, 3, 2), normal(2, 2)


def loss(scan):
    def function(h0, xs, p):
        (h, _, total), ys = scan((h0, 0, 0.0), xs, p)
        return total + (h * h).sum() + (ys * ys * ys).sum()

    return function


OURS = loss(lambda init, xs, p: px.scan(filtered, init, xs, params=p))
THEIRS = loss(lambda init, xs, p: lax.scan(lambda c, x: filtered(c, x, p), init, xs))
TRANSFORMS = {
    "compile": lambda t, f, args: (jax.jit(f) if t is jax else torch.compile(f, fullgraph=True, backend="aot_eager"))(
        *args
    ),
    "grad": lambda t, f, args: t.grad(f, (0, 1, 2))(*args),
    "jvp": lambda t, f, args: t.jvp(f, args, args),
    "hessian": lambda t, f, args: t.hessian(f, 2)(*args),
    "grad of grad": lambda t, f, args: t.grad(lambda *a: t.grad(f, 2)(*a).sum(), 1)(*args),
    "vmap of inputs": lambda t, f, args: t.vmap(f, (None, 2, None))(
        args[0], args[1][:, :, None] * args[1][:, :1, :, None], args[2]
    ),
    "vmap of params": lambda t, f, args: t.vmap(t.grad(f, 2), (None, None, 0))(
        *args[:2], args[2] * args[0][:, :1, None]
    ),
}


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform(name, library):
    found = TRANSFORMS[name](jax if library == "jax" else torch.func, OURS, on(library, ARGS))
    want = TRANSFORMS[name](jax, THEIRS, on("jax", ARGS))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=1e-3, atol=1e-4), found, want)


def test_a_compiled_scan_takes_any_length_and_has_a_gradient():
    compiled = torch.compile(OURS, fullgraph=True, backend="aot_eager")
    for steps in (6, 5, 4):
        args = ARGS[0], ARGS[1][:steps], ARGS[2]
        tensors = [torch.tensor(x, requires_grad=True) for x in args]
        with torch.compiler.set_stance("fail_on_recompile" if steps == 4 else "default"):
            found = torch.autograd.grad(compiled(*tensors), tensors)
        same(found, jax.grad(THEIRS, (0, 1, 2))(*args))


def random_step(rng):
    """A step on a few arrays with axes in any order, some of which it couples."""
    sizes = dict(zip("abc", rng.permutation([2, 3, 17]).tolist(), strict=True))
    names = ["".join(rng.permutation(list("abc"))[: rng.integers(4)]) for _ in range(5)]  # Carry, carry, x, p, y.
    picks, couples = rng.integers(4, size=(3, 2)), rng.random(3) < 0.25

    def fitted(xp, value, axes, to):
        value = xp.sum(value, axis=tuple(at for at, axis in enumerate(axes) if axis not in to)) / 4
        kept = [axis for axis in axes if axis in to]
        value = xp.permute_dims(value, tuple(kept.index(axis) for axis in to if axis in kept))
        return xp.reshape(value, tuple(sizes[axis] if axis in kept else 1 for axis in to))

    def step(carry, x, p):
        xp, values, results = px.namespace(x), [*carry[:2], x, p], []
        for to, (first, second), couple in zip([*names[:2], names[4]], picks, couples, strict=True):
            value = fitted(xp, values[first], names[first], to) * xp.cos(fitted(xp, values[second], names[second], to))
            value = xp.broadcast_to(value + carry[2] % 3 * 0.125, tuple(sizes[axis] for axis in to))
            results.append(xp.flip(value, axis=0) if couple and to else value)
        return (xp.sin(carry[0] / 2 + results[0]), carry[1] + results[1] / 8, carry[2] + 1), results[2]

    first, second, x, p = (tuple(sizes[axis] for axis in axes) for axes in names[:4])
    return step, (rng.normal(size=first), rng.normal(size=second), 0), rng.normal(size=(11, *x)), rng.normal(size=p)


@pytest.mark.parametrize("seed", range(40))
def test_lanes_on_random_axes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    step, init, xs, p = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, random_step(rng))
    options = {"reverse": seed % 2 == 0}
    if seed % 3 == 0:  # Several blocks of time.
        monkeypatch.setattr("pararnn_xp._runtime.scanning.BLOCK_BYTES", 64)
        monkeypatch.setattr("pararnn_xp._runtime.scanning.CHECKPOINT_BYTES", 64)

    def floats(scan):
        def function(first, second, xs, p):
            (first, second, _), ys = scan((first, second, 0), xs, p)
            return first, second, ys

        return function

    with jax.enable_x64(True):
        want, back = jax.vjp(
            floats(lambda c, xs, p: lax.scan(lambda *a: step(*a, p), c, xs, **options)), *init[:2], xs, p
        )
        seeds = tuple(rng.normal(size=each.shape) for each in want)
        wanted, options["method"] = back(seeds), ["auto", px.Shooting(chunk=3)][seed % 4 == 1]
        ours = floats(lambda c, xs, p: px.scan(step, c, xs, params=p, **options))
        found, back = jax.vjp(ours, *on("jax", (*init[:2], xs, p)))
        same((found, back(seeds)), (want, wanted))
    ((*carry, _), ys), pull_back = px.scan_vjp(step, init, xs, params=p, **options)
    d_init, *others = pull_back((*seeds[:2], None), seeds[2])
    same(((*carry, ys), (*d_init[:2], *others), ours(*init[:2], xs, p)), (want, wanted, want))
    tensors = [torch.tensor(x, requires_grad=True) for x in (*init[:2], xs, p)]
    total = sum((each * torch.tensor(seed)).sum() for each, seed in zip(ours(*tensors), seeds, strict=True))
    same(torch.autograd.grad(total, tensors, materialize_grads=True), wanted)
