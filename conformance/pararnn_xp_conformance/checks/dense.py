"""Attempts to fool shooting where it has no Jacobian, and the shapes that a dense kernel must handle."""

from typing import Any

import numpy as np

import pararnn_xp as px

from .._check import check
from .._oracle import on_arrays
from .._subject import Subject
from ._cells import column, problem
from .shapes import views

WIDTH = 20


def _beside_a_forgetful_cell(special: Any) -> Any:
    """The first unit follows `special`. The others are an Elman cell, which forgets in a few steps."""

    def step(h: Any, x: Any, p: Any) -> Any:
        xp = px.namespace(h)
        return xp.concat([special(h[..., :1], x), xp.tanh(h[..., 1:] @ p + x[0])], axis=-1)

    return step


def _solves(s: Subject, special: Any, first: float, *inputs: Any, patience: int = 6) -> px.Solution:
    steps = len(inputs[0])
    xs = (s.normal(steps, WIDTH - 1), *(np.asarray(x, "float32").reshape(-1, 1) for x in inputs))
    h0 = np.where(np.arange(WIDTH) == 0, first, 0).astype("float32")
    step, weights = _beside_a_forgetful_cell(special), s.uniform(WIDTH - 1, WIDTH - 1) / 3
    return s.solves(step, h0, xs, weights, method=px.Shooting(chunk=128, patience=patience))


@check("shooting")
def one_unit_counts(s: Subject) -> None:
    """Each chunk's mismatch is one rounding, and they add up."""
    solution = _solves(s, lambda h, x: x[1] * h + x[2], 1e7, np.ones(4096), np.arange(4096) % 128 == 5)
    s.expect("the end", solution.final[0], 10_000_032)


def _sawtooth(chunks: int, size: float) -> np.ndarray:
    """Adds `size` and takes it away again. That rounds a twin, which may then meet its unit."""
    return np.tile(column(128, 0, {1: size, 2: -size}), (chunks, 1))


@check("shooting")
def one_unit_counts_and_meets_its_twin(s: Subject) -> None:
    """A late chunk's first shift is large, and must not be taken to show that the unit forgets."""
    pulses = column(48 * 128, 0, {128 * chunk + 5: 4 if chunk < 24 else 4096 for chunk in range(48)})
    _solves(s, lambda h, x: h + x[1], 1e7, pulses + _sawtooth(48, 2**24), patience=48)


def _round_one(h: Any, x: Any) -> Any:
    """A gate on the distance from 1, and then an input."""
    return x[1] * (h - 1) + 1 + x[2]


@check("shooting", twin=("always", "at the last look"))
def one_unit_equals_its_twin(s: Subject, twin: str) -> None:
    """The second chunk ends with a gap of a few roundings, which must merge though the twin shows no noise then."""
    gates, coarsening = ({130: 2**-12}, 2) if twin == "always" else ({130: 2**-2, 255: 2**-9}, 0)
    inputs = column(384, 1, {4: 0, **gates, 260: 0}), column(384, 0), column(384, coarsening)
    solution = _solves(s, lambda h, x: _round_one(h + x[3] - x[3], x), 1 + 2**-10, *inputs)
    s.confirm(solution.iterations == 2, "two passes are enough")


@check("shooting")
def one_unit_was_noisy_a_while_ago(s: Subject) -> None:
    """Its twin is thrown far off early in the chunk, which must not go on excusing a gap."""
    _solves(s, _round_one, 1, column(256, 1, {128: 2**-2, 129: 2**10, 130: 2**-10}), column(256, 0, {100: 2**-9}))


@check("shooting")
def no_noise_excuses_a_large_gap(s: Subject) -> None:
    _solves(s, _round_one, 1, column(256, 1, {128: 2**-12, 130: 2**14}), column(256, 0, {100: 2**-10}))


@check("shooting")
def one_unit_branches_on_its_last_bit(s: Subject) -> None:
    """It forgets all but a rounding of its shift, and that decides a branch after the looks."""

    def special(h: Any, x: Any) -> Any:
        return px.namespace(h).where(h > x[3], 0 * h, _round_one(h, x))

    _solves(s, special, 1, column(256, 1, {130: 2**-13}), column(256, 0, {100: 2**-10}), column(256, 2, {250: 1}))


def _ring(s: Subject, pulses: np.ndarray, sawtooth: float = 0) -> None:
    """A large unit beside a ring, which passes its values round. The last step adds them up into the large one."""

    def step(h: Any, x: Any, p: Any) -> Any:
        return h @ p["ring"] + x[0] * p["first"] + p["large"] + x[1] * (h @ p["sum"]) + x[2]

    ring, total, units = np.zeros((WIDTH, WIDTH)), np.zeros((WIDTH, WIDTH)), np.eye(WIDTH)
    ring[1:, 1:], total[1:, 0] = np.roll(np.eye(WIDTH - 1), 1, 1), 1024 * (-1) ** np.arange(WIDTH - 1)
    params = {"ring": ring, "sum": total, "first": units[1], "large": 1e4 * units[0]}
    params, chunks = on_arrays(lambda array: array.astype("float32"), params), len(pulses) // 128
    xs = pulses, column(len(pulses), 0, {-1: 1}), _sawtooth(chunks, sawtooth)
    s.solves(step, np.ones(WIDTH, "float32"), xs, params, method=px.Shooting(chunk=128, patience=chunks))


@check("shooting")
def a_small_gap_travels_round_a_ring(s: Subject) -> None:
    """No unit has it at two looks in a row, and it is within the large unit's rounding."""
    _ring(s, column(1024, 0, {100: 2**-11}))


@check("shooting")
def a_ring_counts_in_small_steps_and_then_in_large(s: Subject) -> None:
    """Its gaps move, so each unit seems to forget, and yet they add up."""
    _ring(s, column(2048, 0, {time: 2**-23 if time < 1000 else 2**-10 for time in range(0, 2048, 7 * (WIDTH - 1))}))


@check("shooting")
def a_ring_counts_and_meets_its_twin(s: Subject) -> None:
    _ring(s, column(4096, 0, dict.fromkeys(range(0, 4096, 7 * (WIDTH - 1)), 2**-22)), sawtooth=2)


@check("shooting")
def one_unit_is_tiny(s: Subject) -> None:
    _solves(s, lambda h, x: x[1] * h + x[2], 0, np.full(2048, 0.99), 1e-20 * s.normal(2048))


@check("shooting", fall=("slowly", "at once"))
def one_unit_dies_away_and_regrows(s: Subject, fall: str) -> None:
    """It remembers a small change from chunk to chunk, and is at its smallest where reruns look for a merge."""
    gates = np.ones(128)
    if fall == "slowly":
        gates[34:64], gates[64:94] = 0.5, 2
    else:
        gates[63], gates[64] = 2.0**-40, 2.0**40
    pulses = np.tile(column(128, 0, {5: 2**-14}), (16, 1)) + _sawtooth(16, 2)
    _solves(s, lambda h, x: x[1] * h + x[2], 1, np.tile(gates, 16), pulses)


@check("shooting")
def two_tiny_units_trade_an_error(s: Subject) -> None:
    """They swap places between looks, so each is right at every other one."""

    def step(h: Any, x: Any, p: Any) -> Any:
        xp = px.namespace(h)
        pair = xp.where(x[1] > 0, xp.flip(h[..., :2], axis=-1), h[..., :2]) * x[2] + x[3]
        return xp.concat([pair, xp.tanh(h[..., 2:] @ p + x[0])], axis=-1)

    time = np.arange(2048)[:, None] % 256
    gates = np.where(time == 10, 2.0**-40, np.where(time == 250, 2.0**40, 1))
    xs = (s.normal(2048, WIDTH - 2), time % 8 == 4, gates, (time == 5) * np.array([0.25, 0]))
    h0, weights = np.ones(WIDTH, "float32"), s.uniform(WIDTH - 2, WIDTH - 2) / 3
    s.solves(step, h0, tuple(x.astype("float32") for x in xs), weights, method=px.Shooting(chunk=256))


@check("shooting")
def a_wide_cell_merges(s: Subject) -> None:
    """At any one look, some unit is near zero or equal to its twin."""
    params = {"u": s.uniform(128, 3 * 128) / 6}
    solution = s.solves(
        px.cells.gru, s.uniform(128), s.normal(2048, 3 * 128) / 2, params, method=px.Shooting(chunk=512)
    )
    s.confirm(solution.iterations <= 2 and not solution.fell_back, "a cell that forgets needs at most two passes")


@check("shooting")
def long_memory(s: Subject) -> None:
    step, h0, xs, params = problem(s, "lstm", 2048, batch=(1,))
    params["c"][18:36] += 2.5
    solution = s.solves(step, h0, xs, params, method=px.Shooting(chunk=128))
    s.confirm(
        solution.iterations > 2 and not solution.fell_back, "memory longer than a chunk costs passes, not the loop"
    )


@check(method=("sequential", "shooting"))
def weights_differ_across_the_batch(s: Subject, method: str) -> None:
    def step(h: Any, x: Any, p: Any) -> Any:
        xp = px.namespace(h)
        return xp.tanh(((p[0] * p[1]) @ xp.concat([h, x], axis=-1)[..., None])[..., 0])

    weights = (s.uniform(5, 33, 36) / 3, (s.normal(33, 36) > 0).astype("float32"))
    s.solves(step, s.uniform(5, 33), s.normal(5, 300, 3), weights, method=method)


@check()
def weights_are_quantised_in_the_step(s: Subject) -> None:
    def step(h: Any, x: Any, p: Any) -> Any:
        xp = px.namespace(h)
        return xp.tanh(h @ xp.astype(xp.astype(p, xp.int8), h.dtype) / 16 + x)

    s.solves(step, s.uniform(WIDTH), s.normal(50, WIDTH), s.uniform(WIDTH, WIDTH, low=-3, high=3), method="auto")


@check(dtype=("float64", "float16", "bfloat16"))
def data_types(s: Subject, dtype: str) -> None:
    step, h0, xs, params = problem(s, "normed", 200, "float64")
    s.solves(step, *on_arrays(lambda array: array.astype(dtype), (h0, xs, params)), method="auto")


@check()
def strides_and_sizes(s: Subject) -> None:
    step, h0, xs, params = problem(s, "normed", 33, batch=(7,))
    want = s.solves(step, h0, xs, params, method="auto").states
    for name, view in views(s, xs).items():
        s.expect(name, s.numpy(px.solve(step, s.arrays(h0), view, s.arrays(params)).states), want, 1e-6)
    s.expect("with no steps", s.call(lambda *args: px.solve(step, *args).final, h0, xs[:, :0], params), h0)
    s.expect("with no batch", s.call(lambda *args: px.solve(step, *args).states, h0[:0], xs[:0], params), want[:0])


@check(method=("shooting", "auto"))
def wider_than_a_kernel(s: Subject, method: str) -> None:
    s.solves(px.cells.elman, s.uniform(740), s.normal(40, 740), {"u": s.uniform(740, 740) / 30}, method=method)
