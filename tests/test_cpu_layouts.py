"""The CPU driver on arrays laid out at random. No arithmetic is fused, so it must match NumPy's loop to the bit."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch
from support import loop

import pararnn_xp as px

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")


def before_a_guard_page(size):
    """Bytes at whose end an overread would crash."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    return memory[pages - size : pages]


def scattered(rng, values, flips=True):
    """The same values with their axes in any order, some apart and some backwards."""
    order, spacing = rng.permutation(values.ndim), int(rng.choice([1, 1, 2, 3, 4, 5]))
    flat = before_a_guard_page(((values.size - 1) * spacing + 1) * values.itemsize).view(values.dtype)[::spacing]
    array = flat.reshape(np.take(values.shape, order)).transpose(np.argsort(order))
    array = np.flip(array, tuple(np.flatnonzero(rng.random(values.ndim) < 0.2 * flips)))
    array[...] = values
    return array


def drawn_shape(rng):
    return [int(rng.choice(sizes)) for sizes in ([1, 2, 5, 16, 37], [1, 3, 16, 70, 300], [1, 2, 3, 7, 16, 17, 40])]


def gated(h, x, p):
    return px.namespace(h).where(x[2], x[0] * h + x[1], p)


@pytest.mark.parametrize("seed", range(6))
def test_any_layout(seed):
    rng, cell = np.random.default_rng(seed), px.Cell(gated)
    dtype, wide = [("float16", "float32"), ("float32", "float32"), ("float64", "float64")][seed % 3]
    for _ in range(25):
        batch, steps, width = shape = drawn_shape(rng)
        gates = rng.uniform(-1, 1, [size if rng.random() < 0.8 or size == steps else 1 for size in shape])
        xs = gates.astype(dtype), rng.normal(size=shape).astype(dtype), rng.random((batch, steps, 1)) < 0.9
        h0, p = rng.normal(size=(batch, width)).astype(wide), rng.normal(size=width).astype(wide)
        h, states, reverse = h0, np.empty(shape, dtype), bool(rng.integers(2))
        for t in range(steps)[:: -1 if reverse else 1]:
            states[:, t] = h = gated(h, [x[:, t] for x in xs], p)
        args = scattered(rng, h0), tuple(scattered(rng, x) for x in xs), scattered(rng, p)
        solution = px.solve(cell, *args, reverse=reverse, method="sequential")
        np.testing.assert_array_equal(solution.states, states, str(shape))
        np.testing.assert_array_equal(solution.final, h, str(shape))


@pytest.mark.parametrize("slots", [2, 3, 4, 5])
def test_slots_that_lie_side_by_side(slots):
    rng = np.random.default_rng(slots)
    for _ in range(6):
        batch, steps, channels = drawn_shape(rng)
        a = rng.uniform(-1, 1, (batch, steps, channels, slots, slots)) / slots
        b = scattered(rng, rng.normal(size=(batch, steps, channels * slots)))
        h, states = np.zeros((batch, channels, slots, 1)), np.empty(b.shape)
        for t in range(steps):
            h = a[:, t] @ h + b[:, t].reshape(h.shape)
            states[:, t] = h.reshape(batch, -1)
        np.testing.assert_allclose(px.forward_substitution(px.BlockDiagonal(a), b), states, atol=1e-13)


@pytest.mark.parametrize("method", ["sequential", px.Shooting(chunk=16)])
def test_gradients_read_the_first_state_in_any_layout(method):
    def step(h, x, p):
        return p * h * h + x

    rng, cell = np.random.default_rng(0), px.Cell(step)
    for _ in range(15):
        shape = drawn_shape(rng)
        values = [rng.uniform(-0.3, 0.3, each) for each in (shape[::2], shape, shape[2:], shape)]
        *args, weights = (torch.from_numpy(scattered(rng, each, flips=False)).requires_grad_() for each in values)
        results = px.solve(cell, *args, method=method).states, loop(step, *args, stack=torch.stack)
        torch.testing.assert_close(*(torch.autograd.grad(states, args, weights) for states in results))
