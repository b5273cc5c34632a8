"""Every feature through every interface, forward and backward, in each type."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Case
from interfaces import Torch
from layers import dense_layer, diagonal_layer, rbm, recurrent_layer
from pararnn_xp_torch.nn import ParaGRU, ParaLSTM
from problems import TOLERANCES, Problem, built_in, cases, linear, recurrence

import pararnn_xp as px

DTYPES = ["float32", *(dtype for dtype in TOLERANCES if dtype != "float32")]
CELLS = {"para_gru": (4, 4096, 48), "para_lstm": (4, 4096, 48), "gru": (2, 8192, 24)}


def linear_solvers(run: Any) -> Iterator[Case]:
    shapes = {"dense": (4, 8192, 8)}
    for structure in ("diagonal", "constant", "complex", "block", "dense"):
        for solver in (px.forward_substitution, px.parallel_scan):
            problem = linear(solver, structure, shapes.get(structure, (4, 4096, 48)), run.rng())
            for dtype, backward in product(DTYPES[: 2 if structure == "complex" else 4], (False, True)):
                yield from cases(problem, run.interfaces, dtype, backward)


def _linearizing(cell: str, rng: np.random.Generator) -> Problem:
    shape = (2, 4096, 24) if cell == "gru" else CELLS[cell]
    step, h0, xs, p = built_in(cell, shape, rng)
    states, traced = jax.tree.map(lambda _: rng.uniform(-1, 1, shape), h0), px.Cell(step)

    def ours(h0: Any, xs: Any, p: Any, states: Any) -> Any:
        linear = px.linearize(traced, h0, xs, p, states)
        return getattr(linear.jacobians, "a", linear.jacobians), linear.residuals

    def peer(h0: Any, xs: Any, p: Any, states: Any) -> Any:
        """It is told the structure, so it needs one tangent for each number in a channel."""
        before = jax.tree.map(lambda h, s: jnp.concat([h[:, None], s[:, :-1]], axis=1).astype(h.dtype), h0, states)
        after, tangent = jax.linearize(lambda h: step(h, xs, p), before)
        if cell == "gru":
            return jax.vmap(jax.vmap(jax.jacfwd(lambda h, x: step(h, x, p))))(before, xs), states - after
        if cell == "para_gru":
            return tangent(jnp.ones_like(before)), states - after
        ones = jnp.ones_like(before[0])
        jacobians = jnp.stack([jnp.stack(tangent(seed), -1) for seed in [(ones, 0 * ones), (0 * ones, ones)]], -1)
        return jacobians, (jnp.stack(states, -1) - jnp.stack(after, -1)).reshape(*shape[:2], -1)

    return Problem(f"`linearize`, `{cell}` {shape}", ours, (h0, xs, p, states), {"`jax.jvp`": peer})


def linearize(run: Any) -> Iterator[Case]:
    for cell in CELLS:
        for dtype, backward in product(DTYPES, (False, True)):
            yield from cases(_linearizing(cell, run.rng()), run.interfaces, dtype, backward)


def methods(run: Any) -> Iterator[Case]:
    """Only `auto` has a goal. A method that is asked for by name does its own work, whether or not that pays."""
    for (cell, shape), method in product(CELLS.items(), ("auto", "sequential", "shooting", "newton", "quasi", "elk")):
        shape = (2, 512, 24) if cell == "gru" and method in ("newton", "quasi", "elk") else shape
        problem = recurrence(f"`{method}`, `{cell}` {shape}", *built_in(cell, shape, run.rng()), method=method)
        for dtype, backward in product(DTYPES if cell == "para_gru" or method == "auto" else DTYPES[:1], (False, True)):
            yield from cases(
                problem._replace(loop=None), run.interfaces, dtype, backward, 1 if method == "auto" else None
            )


def untraceable(run: Any) -> Iterator[Case]:
    """A step that is called as it is, beside the same calls in the caller's own loop."""

    def step(h: Any, x: Any, p: Any) -> Any:
        xp = px.namespace(h)
        return xp.tanh(xp.sort(h, axis=-1) @ p["u"] + x)

    problem = recurrence("A step with `sort` (4, 512, 40)", step, *built_in("elman", (4, 512, 40), run.rng())[1:])
    for backward in (False, True):
        yield from cases(problem, run.eager, backward=backward)


def layers(run: Any) -> Iterator[Case]:
    torches = [each for each in run.interfaces if isinstance(each, Torch)]
    for dtype, backward in product(DTYPES, (False, True)) if torches else ():
        for kind in (ParaGRU, ParaLSTM):
            yield diagonal_layer(kind, (8, 512, 96), torches, dtype, backward)
        for name in ("GRU", "LSTM", "RNN"):
            yield dense_layer(name, (4, 2048, 40), torches, dtype, backward)
    for dtype in DTYPES[:2]:
        for backward in (False, True) if torches else ():
            yield recurrent_layer((4, 512, 40), torches[:1], dtype, backward)
        yield rbm(64, [each for each in run.interfaces if each.name != "compiled"], dtype)
