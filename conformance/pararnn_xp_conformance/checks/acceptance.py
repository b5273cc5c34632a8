"""Inputs aimed at one clause each of the acceptance rule, in `docs/methods.md`. `dense.py` has those for dense cells.

Most use gates that are powers of two, so that the loop is exact and no error can pass for its noise.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import pararnn_xp as px

from .. import _oracle
from .._check import check
from .._subject import Subject
from . import ITERATIVE, finely
from ._cells import affine, column

ROUNDING = _oracle.ROUNDING["float32"]
ONE = np.ones(1, "float32")


def _paired(h: Any, x: Any, p: Any) -> Any:
    """`affine` in each of two slots that swap places, which the clause for diagonal cells does not cover."""
    return affine(px.namespace(h).flip(h, axis=-1), x, p)


def _stands(s: Subject, step: Callable[..., Any], h0: np.ndarray, xs: Any, errors: dict[int, float]) -> bool:
    """Whether Newton accepts at once the loop's trajectory with these errors at these times."""
    guess = _oracle.loop(step, h0, xs)[0] + column(len(xs[0]), 0, errors)
    solution = s.solves(step, h0, xs, method="newton", guess=guess)
    return bool(solution.iterations == 1 and not solution.fell_back)


@check("newton")
def an_error_stands_only_within_the_noise(s: Subject) -> None:
    xs = column(8, 0.5), column(8, 0.5)
    s.confirm(_stands(s, affine, ONE, xs, {3: 8 * ROUNDING}), "an error of 8 roundings stands")
    s.confirm(not _stands(s, affine, ONE, xs, {3: 32 * ROUNDING}), "one of 32 does not")


@check("newton")
def no_noise_excuses_a_large_error(s: Subject) -> None:
    xs, ones = (column(8, 1, {2: 2**10}), column(8, 0, {2: 1 - 2**10})), np.ones(2, "float32")
    s.confirm(_stands(s, _paired, ones, xs, {4: 1024 * ROUNDING}), "amplified noise excuses 1,024 roundings")
    s.confirm(not _stands(s, _paired, ones, xs, {4: 4096 * ROUNDING}), "it does not excuse 4,096")


@check("newton")
def a_state_near_zero(s: Subject) -> None:
    error, zeros = {6: 4 * ROUNDING}, column(8, 0)
    s.confirm(_stands(s, affine, ONE, (column(8, 1, {5: 2**-10}), zeros), error), "it may keep its peak's noise")
    regrows = column(8, 1, {5: 2**-10, 7: 2**10})
    s.confirm(not _stands(s, affine, ONE, (regrows, zeros), error), "it may not if the last step amplifies that")


@check("newton")
def a_guess_at_which_the_jacobian_vanishes(s: Subject) -> None:
    """The error is tiny beside the peak, and yet the whole of the state."""

    def step(h: Any, x: Any, p: Any) -> Any:
        return (x[0] * h) * (x[0] * h)

    _stands(s, step, ONE, (column(4, 1, {2: 2**-15, 3: 2**30}),), {2: -(2**-30)})


@check("newton")
def a_guess_that_overflows_by_a_rounding(s: Subject) -> None:
    _stands(s, affine, ONE, (column(4, 1, {3: float(np.finfo("float32").max)}), column(4, 0)), {2: 2 * ROUNDING})


@check("newton")
def a_guess_that_misses_a_branch_by_a_rounding(s: Subject) -> None:
    def step(h: Any, x: Any, p: Any) -> Any:
        return px.namespace(h).where(h >= x[0], 0 * h, h)

    xs, guess = (column(8, 2, {4: 1}),), column(8, 1 - ROUNDING)
    s.solves(step, ONE, xs, method="newton", guess=guess)


@check(method=ITERATIVE)
def states_whose_squares_underflow(s: Subject, method: str) -> None:
    xs = s.uniform(400, 1, low=0.8, high=1), 1e-30 * s.normal(400, 1)
    solution = s.solves(affine, 0 * ONE, xs, method=finely(method))
    s.confirm(solution.iterations <= 3 and not solution.fell_back, "tiny states are allowed their own rounding")


@check("shooting")
def chaos_is_seen_in_one_pass(s: Subject) -> None:
    def henon(h: Any, x: Any, p: Any) -> Any:
        return px.namespace(h).stack([1 - 1.4 * h[..., 0] * h[..., 0] + h[..., 1], 0.3 * h[..., 0]], axis=-1)

    method = px.Shooting(chunk=64)
    solution = s.call(lambda h0: px.solve(henon, h0, None, steps=1024, method=method), np.zeros(2, "float32"))
    s.confirm(solution.iterations == 1 and solution.fell_back, "the loop takes over after one pass")


@check("shooting")
def amplified_rounding_goes_to_the_loop(s: Subject) -> None:
    def falls_back(gates: np.ndarray, **options: Any) -> bool:
        return bool(s.solves(affine, ONE, (gates, 1 - gates), method=px.Shooting(chunk=128), **options).fell_back)

    amplifying = column(512, 0.25, dict.fromkeys(range(352, 384), 2 ** (1 / 8)))
    s.confirm(falls_back(amplifying), "a gain of 16 goes to the loop")
    s.confirm(falls_back(amplifying, guess=column(512, 2**20)), "the peak of a wild guess does not hide it")
    s.confirm(not falls_back(column(512, 0.25, {383: 4})), "a gain that leaves little noise does not")
    s.confirm(not falls_back(column(512, 1)), "nor does much noise without a gain")


# ---- Merging. A rerun first looks for the run before it after 64 steps.


def _reruns(s: Subject, step: Callable[..., Any], h0: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    s.solves(step, h0, (a, b), method=px.Shooting(chunk=128))


@check("shooting")
def a_counter_never_merges(s: Subject) -> None:
    _reruns(s, affine, 1e7 * ONE, column(12 * 128, 1), np.tile(column(128, 0, {100: 1}), (12, 1)))


@check("shooting")
def no_noise_excuses_a_large_gap(s: Subject) -> None:
    """The second chunk shrinks its shift to one rounding, and then amplifies that to 8,192."""
    gates = column(256, 1, {130: 2**-14, 131: 2**12})
    _reruns(s, _paired, np.ones(2, "float32"), gates, 1 - gates + column(256, 0, {100: 2**-9}))


@check("shooting")
def noise_that_overflows_excuses_nothing(s: Subject) -> None:
    _reruns(s, affine, 0 * ONE, column(256, 1, {130: 2.0**65, 131: 2.0**-67, 250: 2.0**50}), column(256, 0, {100: 1}))
