"""Dataclasses and registered pytrees as the state, the inputs and the params."""

import dataclasses
import random

import equinox
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import _pytree

import pararnn_xp as px


@dataclasses.dataclass(frozen=True)
class Plain:
    a: object
    b: object


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object
    b: object


@flax.struct.dataclass
class Struct:
    a: object
    b: object
    label: str = flax.struct.field(pytree_node=False, default="static")


class Module(equinox.Module):
    a: object
    b: object


class ForJax:
    def __init__(self, a, b):
        self.a, self.b = a, b


class ForTorch(ForJax):
    pass


jax.tree_util.register_pytree_node(ForJax, lambda x: ((x.a, x.b), None), lambda _, parts: ForJax(*parts))
_pytree.register_pytree_node(ForTorch, lambda x: ([x.a, x.b], None), lambda parts, _: ForTorch(*parts))

RNG = np.random.default_rng(0)
ARRAYS = [RNG.uniform(-0.5, 0.5, shape).astype("float32") for shape in [(3,), (3,), (2, 9, 3), (2, 9, 3), (3,), (3,)]]


def step(h, x, p):
    return type(h)(h.b * p.a + x.a, px.namespace(h.a).tanh(h.a + x.b) * p.b)


def problem(kind, convert=np.asarray):
    arrays = list(map(convert, ARRAYS))
    return kind(*arrays[:2]), kind(*arrays[2:4]), kind(*arrays[4:])


def looped():
    (h, xs, p), states = problem(Plain), []
    for t in range(9):
        states.append((h := step(h, Plain(xs.a[:, t], xs.b[:, t]), p)).b)
    return np.stack(states, 1)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("kind", [Plain, Slotted, Struct, Module, ForJax, ForTorch])
def test_each_kind_of_node_gets_a_kernel(kind, convert):
    args, cell = problem(kind, convert), px.Cell(step)
    assert px.explain(step, *args).channels == 3
    for each in (step, cell, cell):
        states, final, _ = px.solve(each, *args)
        assert type(states) is type(final) is kind
        np.testing.assert_allclose(states.b, looped(), atol=1e-6)


def test_under_the_compilers():
    compiled = torch.compile(lambda *args: px.solve(step, *args).states.b, fullgraph=True, backend="eager")
    np.testing.assert_allclose(compiled(*problem(Plain, torch.tensor)), looped(), atol=1e-6)
    jitted = jax.jit(lambda *args: px.solve(step, *args).states.b)
    np.testing.assert_allclose(jitted(*problem(Struct, jnp.asarray)), looped(), atol=1e-6)


def test_a_dataclass_is_not_constructed_again():
    @dataclasses.dataclass
    class Rate:
        value: object

        def __post_init__(self):
            self.value = self.value / 2

    cell = px.Cell(lambda h, x, p: h * p.value + x)
    assert px.solve(cell, np.ones(1), np.zeros((2, 1)), Rate(np.ones(1))).final == 0.25


def test_a_nodes_methods_are_watched_for_draws():
    @dataclasses.dataclass
    class Noisy:
        h: object

        def coin(self):
            return float(random.random() < 0.01)

    random.seed(0)
    with pytest.raises(px.TraceError, match="random"):
        px.solve(lambda s, x: Noisy(s.h + x + s.coin()), Noisy(np.ones(1)), np.zeros((3000, 1)))


def test_a_step_sees_a_dict_in_the_order_that_it_was_given():
    def first(h, x, p):
        return h + x * next(iter(p.values()))

    assert px.solve(first, jnp.zeros(1), jnp.ones((1, 1)), {"z": jnp.ones(1), "a": jnp.zeros(1)}).final == 1


def test_errors_name_the_field():
    h0, xs, params = problem(Plain)
    with pytest.raises(px.InputError, match=r"xs\.b has 4 steps, but xs\.a has 9"):
        px.solve(step, h0, Plain(xs.a, xs.b[:, :4]), params)
    with pytest.raises(px.InputError, match=r"nested as in h0\.a, h0\.b"):
        px.solve(lambda h, x, p: {"a": h.a, "b": h.b}, h0, xs, params)
