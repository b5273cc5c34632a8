"""Losing the kernel is never silent: `NoKernelWarning`, `explain` and `explained`."""

import threading
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pararnn_xp as px

LOG = []


def sorts(h, x):
    total = h + x
    return np.sort(total)


def sizes(h, x):
    return h + x / h.size(-1)


def views(h, x):
    return (h + x).view(-1)


def calls_jax(h, x):
    return jnp.tanh(h + x)


def builds(h, x):
    return np.array([h[1], h[0]]) + x


def logs(h, x):
    LOG.append(1)
    return h + x


# Each step, with its library, what the message says, and how many lines into the step it points.
STEPS = {
    sorts: (np, "it calls numpy.sort", 2),
    sizes: (torch, "it uses `.size()`", 1),
    views: (torch, "it uses `.view`", 1),
    calls_jax: (jnp, "it calls a function of jax that takes only real arrays", 1),
    builds: (np, "`stack` would do", 1),
    logs: (np, "it changes `LOG`", 0),
}


@pytest.mark.parametrize("step", STEPS)
def test_the_cause_and_the_line_are_named_once(step):
    xp, words, offset = STEPS[step]
    line, h0, xs = step.__code__.co_firstlineno + offset, xp.ones(2), xp.ones((200, 2))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        px.solve(step, h0, xs[:20])  # Too small to care.
        assert not seen
        px.solve(step, h0, xs)
        px.solve(step, h0, xs)
    (warning,) = seen
    assert (warning.category, warning.filename, warning.lineno) == (px.NoKernelWarning, __file__, line)
    for text in (warning.message, px.explain(step, h0, xs)):
        assert words in str(text) and f"{__file__}, line {line}" in str(text)
    with pytest.warns(px.NoKernelWarning, match=words.replace("()", "..")):
        px.scan(lambda h, x: (step(h, x), None), h0, xs)


def test_a_limit_is_named():
    args = px.cells.elman, np.ones(800), np.ones((200, 800)), {"u": np.eye(800)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", px.NoKernelWarning)
        with pytest.raises(px.NoKernelWarning, match=r"640,000 weights are over the limit of 524,288 .*test_no_kernel"):
            px.solve(*args)
        px.solve(*args, backend="reference")  # It was not asked for one.
        px.solve(px.cells.elman, np.ones(8), np.ones((200, 8)), {"u": np.eye(8)})
    assert "over the limit of 524,288" in str(px.explain(*args))


def test_explained_collects_every_call_of_its_thread():
    cell, xs, layer = px.Cell(lambda h, x: (h * x, None)), np.ones((5, 3)), pytest.importorskip("pararnn_xp_torch").nn
    px.scan(cell, xs[0], xs)
    with px.explained() as outer:
        px.scan(cell, xs[0], xs)
        with px.explained() as inner:
            layer.ParaLSTM(3, 4, num_layers=2)(torch.ones(5, 2, 3))
        thread = threading.Thread(target=px.scan, args=(cell, xs[0], xs))
        thread.start()
        thread.join()
    px.scan(cell, xs[0], xs)
    assert [(each.backend, each.channels, each.slots) for each in outer] == [("numpy", 3, 1), *[("torch", 4, 2)] * 2]
    assert inner == outer[1:] and all(each.kernel for each in outer)


def test_auto_shoots_beside_a_counter_and_a_running_sum():
    def step(carry, x):
        h, count, total = carry
        h = np.tanh(h / 2 + x * (count % 2))
        return (h, count + 1, total + h * h), None

    xs = np.random.default_rng(0).normal(size=400_000)
    with px.explained() as calls:
        found = [px.scan(step, (0.0, 0, 0.0), xs, method=method)[0] for method in ("auto", "sequential")]
    assert [each.method.name for each in calls] == ["shooting", "sequential"]
    np.testing.assert_allclose(*found, rtol=1e-12)
