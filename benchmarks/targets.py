"""The project's goals on a CPU."""

import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
from harness import Case, Row, peak_megabytes, release_memory, unchecked
from interfaces import Numpy, Torch, on
from layers import dense_layer, rbm, trained_layers
from pararnn_xp_numpy import _launch
from problems import built_in, cases, linear, recurrence, typed

import pararnn_xp as px

LONG = [(1, 65536, 32), (1, 65536, 64)]


def cpu_channelwise(run: Any) -> Iterator[Case]:
    for backward, goal in [(False, 6), (True, 10)]:
        for shape in [(8, 2048, 256), (2, 65536, 32)]:
            problem = recurrence(f"`para_gru` {shape}", *built_in("para_gru", shape, run.rng()))
            yield from cases(problem, on("cpu"), backward=backward, goal=goal)


def cpu_linear(run: Any) -> Iterator[Case]:
    """Each moves 100 MB."""
    copied = np.ones(3 * 2**22, "float32")
    for shape in [(8, 2048, 512), (1, 2**17, 64), (4, 21000, 100), (1, 2**20, 8), (1, 2**23, 1)]:
        (case,) = cases(linear(px.parallel_scan, "diagonal", shape, run.rng()), [Numpy()], goal=0.85)
        yield case._replace(peers={"copying as much": unchecked(copied.copy)})


def cpu_dense(run: Any) -> Iterator[Case]:
    for kind, shape in product(("LSTM", "GRU"), [*LONG, (16, 1000, 48), (1, 300, 128), (64, 50, 256)]):
        forward, backward = 4 if shape in LONG else 1.5 if shape[2] <= 64 else 1, 2 if shape[2] <= 128 else 1
        yield dense_layer(kind, shape, [Torch("cpu")])._replace(goal=forward)
        yield dense_layer(kind, shape, [Torch("cpu")], backward=True)._replace(goal=backward)
    yield from (case._replace(goal=4) for case in trained_layers(run.models, Torch("cpu")))
    for batch, goal in {10: 3, 64: 1.6, 256: 1.25}.items():
        yield rbm(batch, [Numpy()])._replace(goal=goal)


def never_converging(run: Any) -> Iterator[Case]:
    rng, interface, one = run.rng(), run.interfaces[0], np.ones((1, 1))
    bits = (rng.random((1, 2**20, 1)) < 0.5).astype("float32")
    cells = {
        "a latch": (lambda h, x, p: px.namespace(h).tanh(3 * (1 - 2 * x) * h), one, bits, {}),
        "chaos": (lambda h, x, p: px.namespace(h).sin(3 * h + x), one, bits / 10, {}),
        "a chaotic dense cell": (px.cells.elman, one.repeat(32, 1), bits[:, : 2**17], {"u": rng.normal(size=(32, 32))}),
    }
    for name, args in cells.items():
        problems = [recurrence(name, *args, method=method) for method in ("auto", "sequential")]
        ours, loop = (interface.forward(each.ours, typed(each.args, "float32")) for each in problems)
        yield Case(f"`auto` on {name}", {interface.name: ours}, {"`sequential`": loop}, loop, 1 / 1.3, 0, run.device)


def _from_cold(call: Any, flush: np.ndarray) -> float:
    """Or the shorter run alone would find its inputs in the cache, and its results' pages mapped already."""
    flush += 1
    release_memory()
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def growth(run: Any) -> Iterator[Row]:
    """At ten times the length, at most eleven times the time and the memory."""
    flush, interface = np.zeros(2**24), run.interfaces[0]
    for method in ("auto", "sequential", "shooting", "newton", "quasi", "elk"):
        dense = (1, 65536, 32) if method in ("auto", "sequential", "shooting") else (1, 8192, 12)
        for cell, (batch, steps, width) in {"para_gru": (2, 65536, 32), "gru": dense}.items():
            arguments = [built_in(cell, (batch, length, width), run.rng()) for length in (steps, 10 * steps)]
            problems = [recurrence("", *args, method=method) for args in arguments]
            short, long = (interface.forward(each.ours, typed(each.args, "float32")) for each in problems)
            loop = recurrence("", *arguments[1], method="sequential")
            assert abs(long() - interface.forward(loop.ours, typed(loop.args, "float32"))()).max() < 1e-5
            times = np.min([[_from_cold(call, flush) for call in (short, long)] for _ in range(3)], axis=0)
            sizes = [peak_megabytes(call, run.device) for call in (short, long)]
            for what, unit, (before, after) in [("time", "ms", times), ("memory", "MB", sizes)]:
                if before:
                    name = f"`{method}`, `{cell}` {batch, steps, width}: {what} grows from {before:.3g} {unit} by"
                    yield Row(name, {"Factor": after / before}, 11)


def _shooting_overhead(step: Any, run: Any) -> float:
    """The kernels are called, but for no lanes. The solve's arrays keep their values, so it takes the same branches."""
    make, made = _launch._bounds, []

    def noted(*values: int) -> Any:
        made.extend(bounds := make(*values))
        return bounds

    args = typed(built_in("para_gru", (1, 1100, 5), run.rng())[1:], "float32")
    call = partial(px.solve, px.Cell(step), *args, method=px.Shooting(chunk=512))
    with mock.patch.object(_launch, "_bounds", noted):
        assert all(call().iterations == 2 for _ in range(3))
    for bound in made:
        bound.value = 0
    return min(timeit.repeat(call, number=1000, repeat=9))  # A thousand times in seconds is once in milliseconds.


def overheads(run: Any) -> Iterator[Case | Row]:
    step, *args = built_in("para_gru", (1, 4, 4), run.rng())
    interface, args = run.interfaces[0], typed(args, "float32")
    for name, cell, goal in [("a `Cell`", px.Cell(step), 0.012), ("a function", step, 0.16)]:
        call = interface.forward(partial(px.solve, cell), args)
        yield Case(f"A tiny call with {name}", {interface.name: call}, {}, None, goal)

    if run.device == "cpu":
        call = Torch("cpu").forward(partial(px.solve, px.Cell(step)), args)
        yield Case("A tiny call with a `Cell`, on tensors", {"torch": call}, {}, None, 0.02)
        yield Row("Python's time in a shooting solve of two passes", {"NumPy": _shooting_overhead(step, run)}, 0.04)

    def timed(code: str, setup: str = "import numpy as np", repeats: int = 1) -> dict[str, float]:
        script = f"import os, time; {setup}; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
        return {
            "NumPy": min(1e3 * float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(repeats))
        }

    yield Row("`import pararnn_xp`, after NumPy", timed("import pararnn_xp", repeats=5), 100)
    with tempfile.TemporaryDirectory() as folder:
        setup = f"os.environ['PARARNN_XP_CACHE'] = {folder!r}; import numpy as np, pararnn_xp as px"
        first = "px.solve(lambda h, x, p: px.sigmoid(h) * np.{}(h + x), np.zeros(64), np.ones((99, 64)))".format
        yield Row("The first call on a machine", timed(first("tanh"), setup), 3000)
        yield Row("The first call of a new cell", timed(first("exp"), setup), 3000)
        yield Row("The same, in a later process", timed(first("exp"), setup), 1000)
