"""Timing and plotting, which the examples share. A copy of an example needs neither."""

import math
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import pararnn_xp as px


def timed(call):
    """What the call returns, and its time in ms."""
    start = time.perf_counter()
    return call(), 1e3 * (time.perf_counter() - start)


def best_times(calls, rounds=5):
    """The least time of each call, in ms. The calls take turns, so that a busy machine slows them alike."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():  # Twice, since the first compiles, or finds the caches cold.
            best[name] = min(best[name], timed(call)[1], timed(call)[1])
    return best


def race_scan(step, h0, xs, params, output=lambda states: states):
    """Times `solve` against the same step under `lax.scan`, both jitted, and says what `solve` ran on.

    The scan stores only the `output` of each state, and has time as its first axis, so that it does no spare work.
    It suits a step that slices nothing: a slice makes XLA's loop several times slower.
    """
    import jax
    import jax.numpy as jnp

    @jax.jit
    def ours(h0, xs, params):
        return output(px.solve(step, h0, xs, params).states)

    @jax.jit
    def theirs(h0, xs, params):
        return jax.lax.scan(lambda h, x: (h := step(h, x, params), output(h)), h0, xs)[1]

    time_first = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), xs)
    calls = {
        "solve": lambda: jax.block_until_ready(ours(h0, xs, params)),
        "scan": lambda: jax.block_until_ready(theirs(h0, time_first, params)),
    }
    times, plan = best_times(calls, rounds=8), px.explain(step, h0, xs, params)
    print(f"  forward: {times['solve']:.1f} ms, lax.scan {times['scan']:.1f} ms: {times['scan'] / times['solve']:.1f}×")
    print(f"  runs on: {plan.kernel or 'no kernel'} ({plan.method.name})")


def folder():
    """Where plots go: the folder named on the command line, or the current one."""
    return Path(sys.argv[1] if sys.argv[1:] else ".")


@contextmanager
def figure(path, *grid, size=(9, 3), **options):
    """Gives a grid of axes, and saves it as a small PNG file."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

    drawing = Figure(size, dpi=100, layout="constrained")
    yield drawing.subplots(*grid, **options)
    for axes in drawing.axes:
        axes.spines[["top", "right"]].set_visible(False)
    pixels, shape = FigureCanvasAgg(drawing).print_to_buffer()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGBA", shape, pixels).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )
    print(f"Wrote {path}")


def report_parity(path, trained_on, results):
    """`results` has each model's losses, and where it was right, (sequences, steps, 1). Returns the accuracies."""
    accuracies = {}
    with figure(path, 1, 2) as (left, right):
        for style, (name, (losses, correct)) in zip(("-", "--", "-"), results.items(), strict=False):
            correct = np.asarray(correct).mean((0, 2))
            accuracies[name], steps = correct.mean(), np.arange(1, len(correct) + 1)
            print(f"{name}: trained on {trained_on} steps, right at {accuracies[name]:.2%} of {len(correct):,}")
            left.semilogy(np.asarray(losses), style, linewidth=1)
            right.semilogx(steps, correct.cumsum() / steps, style, label=name)
        right.axvline(trained_on, color="0.6", linestyle=":", label="length in training")
        left.set(xlabel="update", ylabel="loss", title="Training")
        right.set(xlabel="length", ylabel="accuracy", title="Test", ylim=(0.4, 1.03))
        right.legend(frameon=False, loc="center right")
    return accuracies
