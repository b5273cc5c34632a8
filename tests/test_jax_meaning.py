"""What a step means in JAX: its gradient controls, mixed types, noise from the host, and strict promotion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pararnn_xp as px
from pararnn_xp.rbm import RBM

XS = np.linspace(-1, 1, 24).reshape(12, 2)


@jax.custom_vjp
def _clip(value):
    return value


_clip.defvjp(lambda value: (value, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


@jax.custom_jvp
def _round(value):
    return jnp.round(value)


_round.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@pytest.mark.parametrize("method", ["auto", "shooting", "newton", "quasi"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jaxs_gradient_controls(method, transform):
    def gradient(step, steps, part):
        def loss(xs):
            return getattr(px.solve(step, jnp.zeros(1), xs, method=method), part).sum()

        return transform(jax.grad(loss))(jnp.ones((steps, 1))).ravel().tolist()

    assert gradient(lambda h, x: _clip(h) + x, 5, "states") == [2, 2, 2, 2, 1]
    assert gradient(lambda h, x: _round(0.5 * h + x), 3, "final") == [0.25, 0.5, 1]
    assert gradient(lambda h, x: h + x - jax.lax.stop_gradient(0.5 * h), 3, "final") == [1, 1, 1]


def test_a_clipped_gradient_of_a_closed_over_weight_is_clipped_at_each_step():
    def loss(weight):
        return px.solve(lambda h, x: h + _clip(weight) * x, jnp.zeros(1), jnp.full((4, 1), 3.0)).final.sum()

    assert jax.grad(loss)(jnp.ones(1)) == 4


@pytest.mark.parametrize("method", ["auto", "shooting", "newton"])
def test_an_unused_nan_in_the_state_spoils_no_gradient(method):
    def first_part(value):
        step = lambda c, x: (0.5 * c[0], jnp.sqrt(-c[0]))  # noqa: E731
        return px.solve(step, (value, value), None, steps=3, method=method).final[0].sum()

    assert jax.grad(first_part)(jnp.ones(1)) == 0.125


def test_jaxs_own_custom_derivatives_are_iterated_on():
    solution = px.solve(lambda h, x: jax.nn.relu(0.5 * h + x), jnp.zeros(2), jnp.asarray(XS), method="newton")
    assert solution.iterations > 0 and not solution.fell_back


def test_a_counter_and_a_key_beside_floats():
    def step(state, x):
        count, key, h = state
        key, draw = jax.random.split(key[0])
        return count + 1, key[None], jnp.tanh(h + x + jax.random.normal(draw, (2,)))

    want = first = (jnp.zeros(1, int), jax.random.key(0)[None], jnp.zeros(2))
    for x in jnp.asarray(XS):
        want = step(want, x)
    count, _, h = jax.jit(lambda xs: px.solve(step, first, xs).final)(jnp.asarray(XS))
    assert count == 12
    np.testing.assert_allclose(h, want[2], atol=1e-6)


def test_jax_refuses_noise_from_the_host_but_not_a_cache():
    rng, cache = np.random.default_rng(0), {}
    with pytest.raises(px.TraceError, match="`rng`"):
        px.solve(lambda h, x: jnp.add(h * (rng.random(4) < 0.5), x), jnp.zeros(4), jnp.ones((9, 4)))
    final = px.solve(lambda h, x: jnp.add(h, cache.setdefault("gain", 2) * x), jnp.zeros(4), jnp.ones((9, 4))).final
    assert final.tolist() == [18] * 4


@pytest.mark.parametrize("method", ["auto", "shooting", "elk"])
def test_jax_may_be_set_to_refuse_implicit_promotion(method):
    def loss(p, step):
        return px.solve(step, jnp.zeros((3, 2)), xs, p, method=method, lengths=lengths).states.sum()

    xs, p, lengths = jnp.ones((3, 20, 2)), jnp.full((3, 2), 0.5), jnp.array([20, 3, 0])
    for step in (lambda h, x, p: px.sigmoid(p * h + x), lambda h, x, p: jnp.tanh(p * h + x)):
        want = jax.grad(loss)(p, step)
        jax.clear_caches()
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            np.testing.assert_allclose(jax.grad(loss)(p, step), want, rtol=1e-6)


def test_so_it_may_for_the_linear_solvers_and_the_rbm():
    def results():
        a, b = jnp.full(2, 0.5), jnp.ones((3, 20, 2))
        gradient = jax.grad(lambda a: px.parallel_scan(a, b, jnp.ones(2)).sum())(a)
        dense = px.forward_substitution(px.Dense(jnp.eye(2)), b)
        linear = px.linearize(lambda h, x, p: px.sigmoid(p * h + x), b[:, 0], b, b[:, 0], b)
        model = RBM(2, n_iter=1, random_state=0).fit(jnp.eye(4))
        return gradient, dense, linear.residuals, model.transform(jnp.eye(4)), model.score_samples(jnp.eye(4))

    want = results()
    jax.clear_caches()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.tree.map(np.testing.assert_array_equal, results(), want)
