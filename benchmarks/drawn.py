"""Cells and shapes drawn at random, so that nothing is tuned to them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Case
from layers import dense_layer
from problems import Problem, Shape, built_in, cases, linear, recurrence, typed

import pararnn_xp as px

# The ranges of the batch, the length and the width.
SHAPES = {
    "usual": ((1, 32), (200, 20_000), (3, 400)),
    "one channel": ((1, 1), (5_000, 2_000_000), (1, 1)),
    "few channels": ((1, 3), (5_000, 500_000), (2, 12)),
    "one step": ((1, 3_000), (1, 1), (3, 400)),
    "a huge batch": ((10_000, 200_000), (2, 20), (1, 12)),
    "small": ((1, 8), (4, 200), (1, 40)),
}
MAX_NUMBERS = 4e6
FUNCTIONS = [
    lambda xp, x: xp.tanh(x),
    lambda xp, x: px.sigmoid(x),
    lambda xp, x: xp.sin(x),
    lambda xp, x: x / xp.sqrt(1 + x * x),
    lambda xp, x: xp.clip(x, -1, 1),
    lambda xp, x: xp.log1p(x * x),
]


def _shape(rng: np.random.Generator, kind: str, widths: tuple[int, int] | None = None) -> Shape:
    ranges = np.log([*SHAPES[kind][:2], widths or SHAPES[kind][2]])
    while True:
        shape = tuple(round(size) for size in np.exp(rng.uniform(*ranges.T)))
        if np.prod(shape) <= MAX_NUMBERS:
            return shape


def _made_up(shape: Shape, rng: np.random.Generator, long_memory: bool) -> tuple[Any, ...]:
    """A leaky cell with up to three numbers in a channel, each driven by a random function of the next."""
    slots = int(rng.integers(1, 4))
    functions = rng.choice(FUNCTIONS, slots)

    def step(state: Any, x: Any, p: Any) -> Any:
        xp, following = px.namespace(x), (*state[1:], state[0])
        parts = zip(state, following, functions, strict=True)
        return tuple(h + p["rate"] * (function(xp, p["gain"] * g + x) - h) for h, g, function in parts)

    p = {"rate": rng.uniform(*((0.001, 0.02) if long_memory else (0.2, 0.9)), shape[2])}
    p["gain"] = rng.uniform(-0.8, 0.8, shape[2])
    return step, (np.zeros(shape[::2], "float32"),) * slots, rng.standard_normal(shape, "float32"), p


def _recurrence(rng: np.random.Generator, kind: str) -> tuple[str, tuple[Any, ...]]:
    """A name, and the arguments of `recurrence`."""
    cell = str(rng.choice(["para_gru", "para_lstm", "made up", "made up", "gru", "lstm", "elman"]))
    dense, long_memory = cell in ("gru", "lstm", "elman"), rng.random() < 0.35
    shape = _shape(rng, kind, (2, 200) if dense and kind in ("usual", "one step", "small") else None)
    long_memory &= cell != "elman"
    step, h0, xs, p = (_made_up if cell == "made up" else partial(built_in, cell))(shape, rng, long_memory)
    name = f"{len(h0)} made-up slots" if cell == "made up" else f"`{cell}`"
    masks, twist = {}, rng.choice(["lengths", "resets", "time first", "time last", "", ""])
    if twist == "lengths":
        masks[twist] = rng.integers(shape[1] // 2, shape[1] + 1, shape[0])
    elif twist == "resets":
        masks[twist] = rng.random(shape[:2]) < 0.01
    elif twist:
        axes = (1, 0, 2) if twist == "time first" else (0, 2, 1)
        xs = np.ascontiguousarray(xs.transpose(axes)).transpose(axes)
    return ", ".join(filter(None, [f"{name} {shape}", "long memory" * long_memory, twist])), (step, h0, xs, p, masks)


def _draws(run: Any) -> Iterator[tuple[np.random.Generator, str]]:
    for draw in range(run.draws):
        yield np.random.default_rng([run.seed, draw]), list(SHAPES)[draw % len(SHAPES)]


def drawn_cells(run: Any) -> Iterator[Case]:
    for rng, kind in _draws(run):
        name, args = _recurrence(rng, kind)
        yield from cases(recurrence(name, *args), run.eager, backward=rng.random() < 0.4)


def drawn_scans(run: Any) -> Iterator[Case]:
    for rng, kind in _draws(run):
        structure = str(rng.choice(["diagonal", "diagonal", "constant", "complex", "block", "dense"]))
        batch, steps, width = _shape(rng, kind, (2, 12) if structure == "dense" else None)
        shape = (batch, steps, width + (structure == "block" and width % 2))
        problem: Problem = linear(px.parallel_scan, structure, shape, rng)
        yield from cases(problem, run.eager, backward=rng.random() < 0.4)


def drawn_layers(run: Any) -> Iterator[Case]:
    torches = [each for each in run.interfaces if each.name == "torch"]
    for rng, kind in _draws(run) if torches else ():
        batch, steps, width = _shape(rng, kind, (4, 300) if kind in ("usual", "one step", "small") else (4, 64))
        name, backward = str(rng.choice(["GRU", "LSTM", "RNN"])), rng.random() < 0.4
        yield dense_layer(name, (batch, min(steps, 20_000), width), torches, backward=backward)


def auto(run: Any) -> Iterator[Case]:
    """`auto` should take at most 1.25 times as long as the best method."""
    interface = run.interfaces[0]
    for rng, kind in _draws(run):
        name, (step, *args) = _recurrence(rng, kind)
        method_names = ["auto", "sequential", "shooting", *["newton"] * ("u" not in args[2])]
        ours, *others = (
            interface.forward(recurrence(name, step, *args, method=method).ours, typed(tuple(args), "float32"))
            for method in method_names
        )
        peers = {f"`{method}`": call for method, call in zip(method_names[1:], others, strict=True)}
        yield Case(name, {interface.name: ours}, peers, others[0], 1 / 1.25, device=interface.device)
