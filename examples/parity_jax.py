"""Trains ParaGRU on running parity, as an Equinox layer and as a Flax one, and tests it on far longer sequences.

    python examples/parity_jax.py [folder for the plot]

Parity needs a state that flips. A linear recurrence with gates in (0, 1) can only fade, so it cannot learn it. One is
trained too, to show that.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from common import folder, report_parity
from flax import nnx

import pararnn_xp as px

WIDTH = 32


def initial_weights(key, inputs, width):
    projection, *recurrent = jax.random.split(key, 4)
    weights = {"w": jax.nn.initializers.lecun_uniform()(projection, (inputs, 3 * width)), "b": jnp.zeros(3 * width)}
    return weights | {f"a_{gate}": jax.random.uniform(recurrent[i], (width,)) - 0.5 for i, gate in enumerate("zrn")}


class EquinoxParaGRU(eqx.Module):
    weights: dict

    def __init__(self, inputs, width, *, key):
        self.weights = initial_weights(key, inputs, width)

    def __call__(self, xs):
        return px.solve(px.cells.para_gru, jnp.zeros_like(self.weights["a_z"]), xs, self.weights).states


class FlaxParaGRU(nnx.Module):
    def __init__(self, inputs, width, *, rngs):
        self.weights = nnx.Param(initial_weights(rngs.params(), inputs, width))

    def __call__(self, xs):
        weights = self.weights.get_value()
        return px.solve(px.cells.para_gru, jnp.zeros_like(weights["a_z"]), xs, weights).states


class GatedLinear(eqx.Module):
    """The baseline: `h = a h + (1 - a) b`, where `a` and `b` depend on the input alone."""

    weights: jax.Array
    bias: jax.Array

    def __init__(self, inputs, width, *, key):
        self.weights, self.bias = jax.random.normal(key, (inputs, 2 * width)), jnp.zeros(2 * width)

    def __call__(self, xs):
        gate, value = jnp.split(xs @ self.weights + self.bias, 2, axis=-1)
        return px.parallel_scan(px.sigmoid(gate), px.sigmoid(-gate) * value)


def examples(key, count, length):
    """Bits (count, length, 1), and the parity of each prefix."""
    bits = jax.random.randint(key, (count, length, 1), 0, 2)
    return bits, bits.cumsum(1) % 2


def logits(model, bits):
    layer, head, bias = model
    return layer(2.0 * bits - 1) @ head + bias


def train(layer, key, updates, length):
    """Both libraries' modules are pytrees, so one loop trains either."""
    keys = jax.random.split(key, updates + 1)
    model = layer, jax.random.normal(keys[0], (WIDTH, 1)) / WIDTH, jnp.zeros(1)
    optimizer = optax.adam(0.05)

    def loss(model, bits, parity):
        return optax.sigmoid_binary_cross_entropy(logits(model, bits), parity).mean()

    def update(carry, key):
        model, state = carry
        value, gradient = jax.value_and_grad(loss)(model, *examples(key, 32, length))
        change, state = optimizer.update(gradient, state)
        return (optax.apply_updates(model, change), state), value

    (model, _), losses = jax.lax.scan(update, (model, optimizer.init(model)), keys[1:])
    return model, losses


def main(out, seed=0, updates=600, train_length=16, test_length=20_000):
    layer_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    layers = {
        "Equinox": EquinoxParaGRU(1, WIDTH, key=layer_key),
        "Flax": FlaxParaGRU(1, WIDTH, rngs=nnx.Rngs(seed)),
        "linear": GatedLinear(1, WIDTH, key=layer_key),
    }
    bits, parity = examples(test_key, 8, test_length)
    results = {}
    for name, layer in layers.items():
        model, losses = train(layer, train_key, updates, train_length)
        results[name] = losses, (jax.jit(logits)(model, bits) > 0) == parity

    return report_parity(out / "parity_jax.png", train_length, results)


if __name__ == "__main__":
    main(folder())
