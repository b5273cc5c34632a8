"""What is particular to JAX. The conformance suite has the rest."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from pararnn_xp_jax import _primitive

import pararnn_xp as px


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def leaves(steps=6):
    rng = np.random.default_rng(0)
    return tuple(jnp.asarray(rng.uniform(-0.5, 0.5, shape)) for shape in [(2, 3), (2, steps, 2), (3,), (2, 9)])


def gru(h, x, p):
    return px.cells.para_gru(h, x, {"a_z": p[0], "a_r": 2 * p[0], "a_n": p[0], "w": p[1]})


def untraceable(h, x, p):
    return jnp.sin(gru(h, x, p))


def solved(step=gru, method="sequential"):
    return lambda h0, xs, *p: px.solve(step, h0, xs, p, method=method).states


def looped(step=gru):
    return lambda h0, xs, *p: jax.lax.scan(lambda h, x: (step(h, x, p),) * 2, h0, xs.swapaxes(0, 1))[1].swapaxes(0, 1)


def value_and_gradients(function, args):
    return jax.jit(jax.value_and_grad(lambda args: (function(*args) ** 2).sum()))(args)


def assert_close(got, want, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), got, want)


@pytest.mark.parametrize(
    ("step", "method"), [(gru, "sequential"), (gru, "newton"), (gru, px.Shooting(2)), (untraceable, "newton")]
)
def test_check_grads_to_second_order(x64, step, method):
    def function(h0, xs, *p):
        return px.solve(step, h0, xs, p, method=method, reverse=True, lengths=jnp.array([4, 6]))[:2]

    check_grads(jax.jit(function), leaves(), order=2)


def test_without_64_bit_mode_eagerly_and_with_jit_disabled():
    args = leaves()
    assert solved()(*args).dtype == jnp.float32
    want = value_and_gradients(looped(), args)
    assert_close(jax.value_and_grad(lambda args: (solved()(*args) ** 2).sum())(args), want)
    with jax.disable_jit():
        assert_close(value_and_gradients(solved(), args), want)


def test_inside_scan_vmap_and_remat():
    def layered(function):
        def deep(h0, xs, a, w):
            layer = jax.checkpoint(lambda xs, scale: (function(h0, xs, a * scale, w)[..., :2], None))
            return jax.vmap(lambda xs: jax.lax.scan(layer, xs, jnp.arange(3.0))[0])(jnp.stack([xs, -xs]))

        return deep

    assert_close(value_and_gradients(layered(solved()), leaves()), value_and_gradients(layered(looped()), leaves()))


def test_a_solution_leaves_jit_and_vmap():
    h0, xs, *p = leaves()
    solution = jax.jit(jax.vmap(lambda h0, xs: px.solve(gru, h0, xs, p, method="newton")))(h0, xs)
    assert solution.converged.tolist() == [True, True] and solution.iterations.min() > 1


@pytest.mark.parametrize(("step", "method"), [(gru, "auto"), (untraceable, "newton"), (untraceable, "shooting")])
def test_the_compiled_program_does_not_grow_with_the_length(step, method):
    def lines(steps):
        h0, xs, *p = leaves()
        return (
            jax.jit(solved(step, method=method))
            .lower(h0, jax.ShapeDtypeStruct((2, steps, 2), xs.dtype), *p)
            .as_text()
            .count("\n")
        )

    # Whether the chunks leave steps over changes the program, so the short lengths are of both kinds.
    assert lines(10_000_019) <= 1.02 * max(lines(1013), lines(1499))


@pytest.mark.parametrize("method", ["sequential", "newton", px.Shooting(4)])
def test_on_a_device_without_kernels(monkeypatch, method):
    monkeypatch.setattr(_primitive, "kernel_call", lambda *_: None)
    function, args = solved(method=method), leaves(19)
    assert "callback" not in jax.jit(function).lower(*args).as_text()
    assert_close(value_and_gradients(function, args), value_and_gradients(looped(), args))


def module_and_call(library):
    if library == "equinox":
        return equinox.nn.GRUCell(2, 3, key=jax.random.key(0)), lambda cell, h, x: jax.vmap(cell)(x, h)
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind the newest JAX.
    return nnx.GRUCell(2, 3, rngs=nnx.Rngs(0)), lambda cell, h, x: cell(h, x)[0]


@pytest.mark.parametrize("library", ["equinox", "flax"])
@pytest.mark.parametrize("method", ["auto", "newton"])
def test_modules_as_the_step(method, library):
    (h0, xs, *_), (module, call) = leaves(), module_and_call(library)
    flat, structure = jax.tree.flatten(module)

    def using(solver):
        return lambda *weights: solver(lambda h, x, p: call(structure.unflatten(weights), h, x))(h0, xs)

    got = value_and_gradients(using(lambda step: solved(step, method=method)), flat)
    assert_close(got, value_and_gradients(using(looped), flat))


def test_a_cell_keeps_no_tracer():
    h0, xs, a, _ = leaves()
    cell = px.Cell(lambda h, x, p: jnp.exp(a) * h + px.namespace(h).arange(3.0))
    assert_close(jax.jit(solved(cell))(h0, xs), solved(cell)(h0, xs))
    with pytest.raises(px.TraceError, match="params"):
        jax.grad(lambda a: solved(px.Cell(lambda h, x, p: a * h))(h0, xs).sum())(a)


def test_two_hundred_unsynchronised_calls():
    step, value = jax.jit(lambda b: px.parallel_scan(0.0, b + 1)), jnp.zeros((3000, 64))
    for _ in range(200):
        value = step(value)
    assert (value == 200).all()


def test_a_tiny_job_is_left_to_xla():
    for steps, on_kernels in [(6, False), (6000, True)]:
        function, (h0, xs, *p) = solved(method="auto"), (args := leaves(steps))
        assert ("callback" in jax.jit(function).lower(*args).as_text()) == on_kernels
        assert bool(px.explain(gru, h0, xs, p).kernel) == on_kernels
        assert_close(value_and_gradients(function, args), value_and_gradients(looped(), args), 1e-4)


def scratch_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_states_that_nothing_reads_are_not_stored():
    def pair(state, x, p):
        return state[1] / 2 + x, state[0] / 3

    def solution(xs):
        return px.solve(pair, (xs[0], xs[0]), xs)

    xs = jnp.asarray(np.random.default_rng(0).normal(size=(4096, 32)), "float32")
    for pick in (lambda each: each.states[1], lambda each: each.final):
        assert scratch_bytes(lambda xs, pick=pick: pick(solution(xs)), xs) < xs.nbytes / 10
        assert_close(jax.jit(lambda xs, pick=pick: pick(solution(xs)))(xs), pick(solution(xs)))


def test_a_dense_gradient_holds_the_weights_once_for_the_whole_batch():
    def loss(u):
        return px.solve(px.cells.elman, jnp.ones(100), jnp.ones((500, 2, 100)), {"u": u}).states.sum()

    u = jnp.eye(100)
    assert scratch_bytes(jax.grad(loss), u) < 500 * u.nbytes / 5
