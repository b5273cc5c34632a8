"""Work to time: our function, its arguments, and what a user would have written instead.

A shape is (batch, length, width). The peers are in JAX, whose compiled loop is the fastest that a user can write for
any cell, with JAX's own activations. Each is written in the ways that an expert would try, and the fastest counts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from harness import Call, Case, Peer, unchecked
from interfaces import Jax

import pararnn_xp as px

Shape = tuple[int, int, int]
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
# With fewer of both in the states, a framework's own time for a call counts, so the peer is in the same framework.
FEW_NUMBERS, FEW_STEPS = 2**17, 1000
GATES = {px.cells.para_gru: 3, px.cells.para_lstm: 3, px.cells.gru: 3, px.cells.lstm: 4}


@dataclass(eq=False)
class TimeFirst:
    """A peer whose result has time as its first axis. `arranged` gives its arguments from ours, before any timing."""

    function: Callable[..., Any]
    arranged: Callable[..., tuple[Any, ...]]
    for_gradients: bool = False  # Whether it differs from another peer in its backward pass alone.

    def __call__(self, *args: Any) -> Any:
        return swapped(self.function(*self.arranged(*args)))


def swapped(array: Any) -> Any:
    return array.swapaxes(0, 1)


class Problem(NamedTuple):
    name: str
    ours: Callable[..., Any]
    args: tuple[Any, ...]
    peers: Mapping[str, Callable[..., Any]]  # The first is also the oracle, in float64.
    loop: Callable[..., Any] | None = None  # The same in plain Python, for any library.
    scipy: Callable[..., Any] | None = None


def _first(state: Any) -> Any:
    return state[0] if isinstance(state, tuple) else state


def _advance(step: Any, h0: Any, h: Any, x: Any, p: Any, valid: Any, reset: Any) -> tuple[Any, Any]:
    """One step of a user's loop, with its masks, and what it stores."""
    xp = px.namespace(x)
    if reset is not None:
        h = jax.tree.map(partial(xp.where, reset[:, None]), h0, h)
    h = step(h, x, p)
    stored = xp.astype(_first(h), x.dtype)
    return h, stored if valid is None else xp.where(valid[:, None], stored, 0)


def _outputs(body: Any, h0: Any, rows: Any) -> Any:
    """Of `lax.scan`. On a CPU it is many times slower on bfloat16, which is therefore widened outside the loop."""
    if jax.default_backend() != "cpu" or all(row.dtype != jnp.bfloat16 for row in jax.tree.leaves(rows)):
        return jax.lax.scan(body, h0, rows)[1]
    rows = jax.tree.map(lambda row: row.astype("float32") if row.dtype == jnp.bfloat16 else row, rows)
    return jax.lax.scan(body, h0, rows)[1].astype(jnp.bfloat16)


def _scan(step: Any, recomputes: bool, h0: Any, rows: Any, p: Any) -> Any:
    def body(h: Any, row: Any) -> Any:
        return _advance(step, h0, h, jnp.concat(row[0], axis=-1), p, *row[1:])

    with patch.object(px.cells, "sigmoid", jax.nn.sigmoid), patch.object(px, "sigmoid", jax.nn.sigmoid):
        return _outputs(jax.checkpoint(body, prevent_cse=False) if recomputes else body, h0, rows)


def _rows(pieces: int, h0: Any, xs: Any, p: Any, masks: Mapping[str, Any]) -> tuple[Any, ...]:
    valid = jnp.arange(xs.shape[1])[:, None] < masks["lengths"] if "lengths" in masks else None
    return h0, (jnp.split(swapped(xs), pieces, -1), valid, masks["resets"].T if "resets" in masks else None), p


def lstm_by_gates(state: Any, x: Any, p: Any) -> Any:
    """`px.cells.lstm` with a product for each gate, so that XLA is left with no slice in its loop."""
    (h, c), parts = state, (jnp.split(each, 4, -1) for each in (x, p["u"]))
    i, f, g, o = (gate + h @ weights for gate, weights in zip(*parts, strict=True))
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def lax_scans(step: Any) -> dict[str, TimeFirst]:
    """A slice in its body makes XLA's loop several times slower. With one input for each gate, XLA removes them."""
    peers = {
        "`lax.scan`": TimeFirst(partial(_scan, step, True), partial(_rows, 1)),
        "`lax.scan`, storing": TimeFirst(partial(_scan, step, False), partial(_rows, 1), True),
    }
    if step in GATES:
        gated = lstm_by_gates if step is px.cells.lstm else step
        peers["`lax.scan`, by gates"] = TimeFirst(partial(_scan, gated, True), partial(_rows, GATES[step]))
    return peers


def python_loop(step: Any, h0: Any, xs: Any, p: Any, masks: Mapping[str, Any]) -> Any:
    h, states, xp = h0, [], px.namespace(xs)
    for t, x in enumerate(xp.unstack(xs, axis=1)):
        valid = t < masks["lengths"] if "lengths" in masks else None
        h, stored = _advance(step, h0, h, x, p, valid, masks["resets"][:, t] if "resets" in masks else None)
        states.append(stored)
    return xp.stack(states, axis=1)


def recurrence(name: str, step: Any, h0: Any, xs: Any, p: Any, masks: Any = None, method: str = "auto") -> Problem:
    """Its result is the first part of the state, at every step."""
    cell = px.Cell(step)

    def ours(h0: Any, xs: Any, p: Any, masks: Any) -> Any:
        return _first(px.solve(cell, h0, xs, p, method=method, **masks).states)

    return Problem(name, ours, (h0, xs, p, masks or {}), lax_scans(step), partial(python_loop, step))


def built_in(cell: str, shape: Shape, rng: np.random.Generator, long_memory: bool = False) -> tuple[Any, ...]:
    """A cell of `px.cells` and its arguments. With long memory, its gates keep a state for 20 to 1,000 steps."""
    batch, steps, width = shape
    gates = GATES.get(getattr(px.cells, cell), 1)
    xs, h0 = rng.standard_normal((batch, steps, gates * width), "float32"), np.zeros((batch, width), "float32")
    if cell != "elman":
        gate, sign = {"para_gru": (0, -1), "para_lstm": (0, 1)}.get(cell, (1, 1))
        xs[..., gate * width : (gate + 1) * width] += sign * np.linspace(*((3, 7) if long_memory else (0, 1)), width)
    names = {"para_gru": "a_z a_r a_n", "para_lstm": "a_f a_g a_o p_f p_o"}.get(cell, "").split()
    p = {name: rng.uniform(-0.5, 0.5, width) * (1.8 if long_memory else 1) for name in names}
    p = p or {"u": rng.uniform(-1, 1, (width, gates * width)) / np.sqrt(width)}
    return getattr(px.cells, cell), (h0, h0) if "lstm" in cell else h0, xs, p


def linear(solver: Callable[..., Any], structure: str, shape: Shape, rng: np.random.Generator) -> Problem:
    """`structure` is "diagonal", "constant", "complex", "block" (2 × 2) or "dense"."""
    (batch, steps, width), scipy_peer = shape, None
    b, k = rng.standard_normal(shape, "float32"), {"block": 2, "dense": width}.get(structure, 1)
    a = rng.random(shape, "float32") if k == 1 else rng.uniform(-1, 1, (batch, steps, width // k, k, k)) / k
    if structure == "complex":
        a, b = a * np.exp(1j * rng.random(shape)), b + 1j * rng.standard_normal(shape)
    if structure == "constant":
        a = np.array([0.9])
        scipy_peer = lambda a, b: scipy.signal.lfilter(np.ones_like(a), np.append(np.ones_like(a), -a), b, 1)  # noqa: E731

    def ours(a: Any, b: Any) -> Any:
        return solver(a if k == 1 else px.BlockDiagonal(a), b)

    def times(a: Any, h: Any) -> Any:
        return a * h if k == 1 else (a * h.reshape(*h.shape[:-1], width // k, 1, k)).sum(-1).reshape(h.shape)

    def compose(first: Any, second: Any) -> Any:
        product = second[0] * first[0] if k == 1 else (second[0][..., None] * first[0][..., None, :, :]).sum(-2)
        return product, times(second[0], first[1]) + second[1]

    def widened(x: Any) -> Any:
        return x.astype(jnp.promote_types(x.dtype, "float32"))

    def by_columns(a: Any, h: Any) -> Any:
        blocks = h.reshape(*h.shape[:-1], width // k, k)
        return sum(a[..., column] * blocks[..., column, None] for column in range(k)).reshape(h.shape)

    def scan(times: Any, a: Any, b: Any) -> Any:
        def step(h: Any, row: Any) -> Any:
            h = times(a if a.ndim == 1 else row[0], h) + row[1]
            return h, h.astype(row[1].dtype)

        return _outputs(step, widened(jnp.zeros_like(b[0])), (a if a.ndim > 1 else None, b))

    def tree(a: Any, b: Any) -> Any:
        a = jnp.broadcast_to(a, b.shape) if k == 1 else a
        return jax.lax.associative_scan(compose, (widened(a), widened(b)), axis=1)[1].astype(b.dtype)

    def loop(a: Any, b: Any) -> Any:
        states = [0 * b[:, 0]]
        for t in range(steps):
            states.append(times(a if a.ndim == 1 else a[:, t], states[-1]) + b[:, t])
        return px.namespace(b).stack(states[1:], axis=1)

    def time_first(a: Any, b: Any) -> Any:
        return swapped(a) if a.ndim > 1 else a, swapped(b)

    peers = {"`lax.scan`": TimeFirst(partial(scan, times), time_first), "`associative_scan`": tree}
    if k > 1:
        peers["`lax.scan`, by columns"] = TimeFirst(partial(scan, by_columns), time_first)
    return Problem(f"`{solver.__name__}`, {structure} {shape}", ours, (a, b), peers, loop, scipy_peer)


def typed(args: Any, dtype: str) -> Any:
    """The arguments in a type. In half precision, parameters and the first state stay in float32."""

    def convert(array: np.ndarray) -> np.ndarray:
        wide = "float64" if dtype == "float64" else "float32"
        if np.iscomplexobj(array):
            return array.astype(np.promote_types(wide, "complex64"), copy=False)
        if array.dtype.kind in "biu":
            return array
        return array.astype(dtype if array.ndim > 2 else wide, copy=False)

    return jax.tree.map(convert, args)


def label(name: str, dtype: str, backward: bool = False) -> str:
    return name + f", {dtype}" * (dtype != "float32") + ", gradient" * backward


def time_first_call(in_jax: Jax, peer: TimeFirst, args: Any, weights: Any) -> Call:
    """With `weights`, which are batch first, it gives gradients."""
    if weights is False:
        return Peer(in_jax.forward(peer.function, peer.arranged(*args)), swapped)
    return unchecked(in_jax.backward(peer.function, peer.arranged(*args), jnp.asarray(swapped(weights))))


def cases(
    problem: Problem, interfaces: Sequence[Any], dtype: str = "float32", backward: bool = False, goal: float | None = 1
) -> Iterator[Case]:
    """The problem through each interface that can run it, checked against its first peer in float64."""
    interfaces, device = [each for each in interfaces if each.gradients or not backward], interfaces[0].device
    args, in_jax, oracle = typed(problem.args, dtype), Jax(device), next(iter(problem.peers.values()))
    results, rng = jax.eval_shape(oracle, *args), np.random.default_rng(0)
    weights = backward and jax.tree.map(lambda x: rng.standard_normal(x.shape, "float32").astype(x.dtype), results)
    result = jax.tree.leaves(results)[0]

    def call(interface: Any, function: Any, args: Any = args) -> Any:
        return interface.backward(function, args, weights) if backward else interface.forward(function, args)

    name = label(problem.name, dtype, backward)
    common = (call(in_jax, oracle, typed(args, "float64")), goal, TOLERANCES[dtype], device)
    peers = {
        name: time_first_call(in_jax, peer, args, weights) if isinstance(peer, TimeFirst) else call(in_jax, peer)
        for name, peer in problem.peers.items()
        if backward or not getattr(peer, "for_gradients", False)
    }
    if problem.scipy and device == "cpu" and not backward and "16" not in dtype:
        peers["`lfilter`"] = partial(problem.scipy, *args)
    if result.size >= FEW_NUMBERS or result.shape[1] >= FEW_STEPS or not problem.loop:
        yield Case(name, {each.name: call(each, problem.ours) for each in interfaces}, peers, *common)
        return
    for each in interfaces:
        own = peers if isinstance(each, Jax) else {"a Python loop": call(each, problem.loop)}
        yield Case(name, {each.name: call(each, problem.ours)}, own, *common)
