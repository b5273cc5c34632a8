"""The project's goals on a GPU, through torch. Goals in milliseconds hold for an H100."""

from collections.abc import Iterator
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

import torch
from harness import Case, Row, measure, unchecked
from interfaces import Torch
from layers import dense_layer, diagonal_layer, trained_layers
from pararnn_xp_torch.nn import ParaGRU, ParaLSTM
from problems import built_in, cases, linear, recurrence, typed

import pararnn_xp as px

SHAPES = [(8, 512, 1024), (8, 2048, 1024), (8, 2048, 256), (32, 2048, 2048), (1, 65536, 256), (1, 1048576, 64)]
# The fused kernels of the ParaRNN authors (October 2025), in ms on an H100. They cannot be installed as a package.
PUBLISHED = {
    "para_gru": [0.598, 0.670, 0.178, 5.266, 0.407, 3.139],
    "para_lstm": [0.609, 1.363, 0.355, 10.727, 1.391, 11.052],
    ParaGRU: [2.82, 8.47, 1.95, 82.3, 7.25, 54.9],
    ParaLSTM: [3.14, 10.45, 2.54, 91.4, 9.55, 53.9],
}
PUBLISHED_MEGABYTES = {ParaGRU: 1508, ParaLSTM: 1828}  # At the second shape.
AUTHORS = "ParaRNN's kernels"
# A dense layer's kind, shape and gain; its goal forward, in ms; and its least speed-up over cuDNN with a gradient.
DENSE = [
    ("GRU", (16, 1024, 32), 1, 0.056, 2),
    ("GRU", (16, 10000, 32), 1, 0.24, 10),
    ("GRU", (16, 10000, 128), 1, 1.9, 2),
    ("GRU", (1, 1000000, 32), 1, 0.99, 10),
    ("LSTM", (64, 1024, 64), 1, 0.33, 2),
    ("LSTM", (1, 65535, 32), 1, 0.18, 10),
    ("GRU", (1, 65535, 32), 10, 29, None),
    ("LSTM", (16, 1024, 1024), 1, None, 1 / 1.25),
]


def _mean(name: str, rows: list[Row], goal: float) -> Row:
    ours, theirs = (
        geometric_mean(times) for times in zip(*((r.ours["torch"], r.peer_time) for r in rows), strict=True)
    )
    return Row(f"{name}, geometric mean", {"torch": ours}, goal, "the same peers", theirs)


def gpu_channelwise(run: Any) -> Iterator[Row]:
    """`para_gru` and `para_lstm`, forward, beside the ParaRNN authors' kernels; and bfloat16 beside float32."""
    interface = Torch(run.device)

    def timed(cell: str, shape: Any, long_memory: bool, dtype: str = "float32") -> Row:
        name = f"`{cell}` {shape}" + ", long memory" * long_memory + ", bfloat16" * (dtype == "bfloat16")
        args = built_in(cell, shape, run.rng(), long_memory)
        problem, loop = (recurrence(name, *args, method=method) for method in ("auto", "sequential"))
        ours = interface.forward(problem.ours, typed(problem.args, dtype))
        want = interface.forward(loop.ours, typed(typed(loop.args, dtype), "float64"))
        tolerance = 1e-5 if dtype == "float32" else 1e-2
        return measure(Case(name, {"torch": ours}, {}, want, None, tolerance, run.device), run.rounds)

    for cell in ("para_gru", "para_lstm"):
        for long_memory, each, mean in [(False, 3, 5), (True, 1, 2.5)]:
            rows = [
                timed(cell, shape, long_memory)._replace(goal=each, peer=AUTHORS, peer_time=published)
                for shape, published in zip(SHAPES, PUBLISHED[cell], strict=True)
            ]
            yield from [*rows, _mean(f"`{cell}`" + ", long memory" * long_memory, rows, mean)]
            for at in () if long_memory else (1, 3, 4, 5):  # The shapes that are bound by memory.
                half = timed(cell, SHAPES[at], False, "bfloat16")
                yield half._replace(goal=1.6, peer="float32", peer_time=rows[at].ours["torch"])


def gpu_layers(run: Any) -> Iterator[Row]:
    """`ParaGRU` and `ParaLSTM` with their gradients and TF32, beside those kernels and pararnn-torch."""
    torch.backends.cuda.matmul.allow_tf32 = True
    for kind in (ParaGRU, ParaLSTM):
        rows = []
        for shape, published in zip(SHAPES, PUBLISHED[kind], strict=True):
            case = diagonal_layer(kind, shape, [Torch(run.device)], backward=True)
            row = measure(case._replace(goal=2, tolerance=1e-2), run.rounds)
            rows.append(
                row if row.peer and row.peer_time < published else row._replace(peer=AUTHORS, peer_time=published)
            )
        yield from [*rows, _mean(f"`{kind.__name__}`", rows, 4)]
        yield Row(f"{rows[1].name}: MB", {"torch": rows[1].megabytes}, PUBLISHED_MEGABYTES[kind] / 2)
    torch.backends.cuda.matmul.allow_tf32 = False


def gpu_linear(run: Any) -> Iterator[Case]:
    """The diagonal scan, beside `associative_scan` and accelerated-scan."""
    interface = Torch(run.device)
    for shape in SHAPES:
        problem = linear(px.parallel_scan, "diagonal", shape, run.rng())
        for backward in (False, True):
            (case,) = cases(problem._replace(loop=None), [interface], backward=backward, goal=2)
            yield case._replace(peers={"`associative_scan`": case.peers["`associative_scan`"]})
            if find_spec("accelerated_scan"):
                from accelerated_scan.scalar import scan

                a, b = (array.mT.copy() for array in problem.args)  # In its own layout.
                peer = interface.backward(scan, (a, b), b) if backward else interface.forward(scan, (a, b))
                goal = 2 if shape == SHAPES[-1] else 1 / 1.1
                yield case._replace(peers={"accelerated-scan": unchecked(peer)}, goal=goal)


def gpu_dense(run: Any) -> Iterator[Case]:
    """`GRU` and `LSTM`, beside cuDNN."""
    torch.backends.cudnn.allow_tf32 = False
    for kind, shape, gain, milliseconds, speedup in DENSE:
        case = dense_layer(kind, shape, [Torch(run.device)], gain=gain)._replace(goal=1 / 1.25)
        if gain > 1:  # No two implementations agree in chaos.
            case = case._replace(name=f"{case.name}, chaotic", want=None)
        yield from [case, *[case._replace(peers={}, goal=milliseconds)] * bool(milliseconds)]
        if speedup:
            yield dense_layer(kind, shape, [Torch(run.device)], backward=True)._replace(goal=speedup)
    yield from (case._replace(goal=50) for case in trained_layers(run.models, Torch(run.device)))
