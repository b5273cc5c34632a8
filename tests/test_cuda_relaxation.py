"""The CUDA kernel that shoots a dense cell in one launch, run on the CPU. The conformance suite tries to fool it."""

import numpy as np
import pytest
from cuda_on_cpu import LAUNCHES, emulating
from pararnn_xp_conformance.checks._cells import problem

import pararnn_xp as px


def solves(s, *args, method, **options):
    LAUNCHES.clear()
    solution = s.solves(*args, method=method, **options)
    assert list(LAUNCHES) == ["relaxation"]
    return solution


@pytest.mark.parametrize("steps", [512, 513, 1999])
def test_auto_settles_a_forgetful_cell_in_a_few_passes(steps):
    with emulating() as s:
        solution = solves(s, *problem(s, "gru", steps, batch=(1,)), method="auto")
    assert not solution.fell_back and 2 <= solution.iterations <= 3


def test_an_exact_guess_needs_one_pass_and_a_wild_one_does_no_harm():
    with emulating() as s:
        args = problem(s, "gru", 600, batch=(2,))
        exact = px.solve(*args, method="sequential").states
        assert solves(s, *args, method=px.Shooting(chunk=80), guess=exact).iterations == 1
        wild = np.where(s.normal(*exact.shape) > 0, np.nan, 1e30).astype("float32")
        solves(s, *args, method=px.Shooting(chunk=80), guess=wild)


def test_a_stall_ends_in_the_loop_for_its_own_sequence():
    with emulating() as s:
        step, h0, xs, params = problem(s, "gru", 800, batch=(2,))
        params["c"] = np.stack([params["c"]] * 2)
        params["c"][0, 18:36] += 9  # The first sequence never forgets.
        solution = solves(s, step, h0, xs, params, method=px.Shooting(chunk=100, patience=1))
        loop = px.solve(step, h0, xs, params, method="sequential")
    assert solution.fell_back and solution.iterations == 2 and np.array_equal(solution.states[0], loop.states[0])


@pytest.mark.parametrize("memory", [0, 2])
def test_gradients_are_summed_over_every_part_of_every_chunk(memory):
    """Reruns stop at different marks, and each part's totals must come from its last run."""
    with emulating("torch") as s:
        step, h0, xs, params = problem(s, "gru", 610, "float64", batch=(1,))
        params["c"][18:36] += memory
        s.solves_with_gradients(step, h0, xs, params, method=px.Shooting(chunk=150))
    assert LAUNCHES[-1] == "relaxation"
