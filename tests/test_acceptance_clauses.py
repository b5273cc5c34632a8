"""Each clause of the acceptance rules has a conformance check that fails once the clause is edited out."""

import pytest
from support import python

# For each module of `pararnn_xp._solvers`: a clause's text, what takes its place, and the check that must then fail.
EDITS = {
    "acceptance": [
        ("16.0, 2.5", "64.0, 2.5", "acceptance.an_error_stands_only_within_the_noise"),
        ("16.0, 2.5", "16.0, 250.0", "numerics.exponential_gates[shooting]"),
        ("link.start) + before.offset", "link.start)", "numerics.counters[shooting]"),
        ("_negligible(error, before, slack, tol) & ", "", "methods.contract[shooting-pairs]"),
        (" & _negligible(_carried(link, error), whole, slack, tol)", "", "acceptance.a_state_near_zero"),
        ("xp.minimum(at.peak, deviation / (4096 * rounding))", "0", "acceptance.a_state_near_zero"),
        ("deviation / (4096 * rounding)", "at.peak", "acceptance.a_guess_at_which_the_jacobian_vanishes"),
        ("MAX_ROUNDINGS * at.peak", "1e30", "acceptance.no_noise_excuses_a_large_error"),
        ("xp.isfinite(deviation) & ", "", "acceptance.a_guess_that_overflows_by_a_rounding"),
        ("deviation == 0", "deviation < 0", "acceptance.states_whose_squares_underflow[shooting]"),
        ("<= CHAOS * xp.max(whole.peak)", "<= 1e38", "acceptance.chaos_is_seen_in_one_pass"),
        ("whole.gain > LUCKY_GAIN", "whole.gain > 1e30", "acceptance.amplified_rounding_goes_to_the_loop"),
        ("whole.gain > LUCKY_GAIN", "whole.gain > 0", "acceptance.amplified_rounding_goes_to_the_loop"),
        ("LUCKY_ROUNDINGS * whole.peak", "0", "acceptance.amplified_rounding_goes_to_the_loop"),
        ("forgets & lost", "lost", "acceptance.a_counter_never_merges"),
        ("forgets & lost", "forgets", "acceptance.no_noise_excuses_a_large_gap"),
        ("MAX_ROUNDINGS * rerun.peak", "1e30", "acceptance.no_noise_excuses_a_large_gap"),
        (" & xp.isfinite(_deviation(rerun))", "", "acceptance.noise_that_overflows_excuses_nothing"),
        ("abs(earlier.end))", "earlier.peak)", "acceptance.amplified_rounding_goes_to_the_loop"),
        (" if program.is_continuous else 0.0", "", "acceptance.a_guess_that_misses_a_branch_by_a_rounding"),
    ],
    "shooting": [("0.0 if first else ", "", "numerics.counters[shooting]")],
    "noise_probe": [
        ("= 8, 4", "= 8000, 4", "dense.one_unit_is_tiny"),
        ("= 8, 4", "= 0, 4", "dense.one_unit_equals_its_twin[at the last look]"),
        ("= 8, 4", "= 8, 400", "numerics.extreme_scales[dense shooting]"),
        ("= 8, 4", "= 8, 0", "dense.one_unit_equals_its_twin[always]"),
        ("FADING = 0.9", "FADING = 1.0", "dense.one_unit_was_noisy_a_while_ago"),
        ("FADING = 0.9", "FADING = 0.0", "dense.one_unit_equals_its_twin[at the last look]"),
        ("abs(following / own)", "xp.ones_like(own)", "dense.one_unit_dies_away_and_regrows[at once]"),
        ("following + following * (2 * rounding)", "twin", "dense.one_unit_equals_its_twin[at the last look]"),
        ("xp.where(meets, 1, met)", "met + 1", "dense.a_ring_counts_in_small_steps_and_then_in_large"),
        ("LARGE_SHIFT = 256", "LARGE_SHIFT = 0", "dense.a_ring_counts_and_meets_its_twin"),
        ("changed & ", "", "dense.one_unit_counts_and_meets_its_twin"),
        (" & (forgets | (shift == 0))", "", "dense.one_unit_counts"),
        (" if continuous else equal", "", "dense.one_unit_branches_on_its_last_bit"),
        (" & (distance <= CHAOS)", "", "dense.no_noise_excuses_a_large_gap"),
    ],
}

SCRIPT = """
import sys
from importlib.machinery import SourceFileLoader

module, clause, replacement, check = sys.argv[1:]
get_code = SourceFileLoader.get_code

def edited(loader, name):
    if name != f"pararnn_xp._solvers.{module}":
        return get_code(loader, name)
    before, after = loader.get_source(name).split(clause)
    return compile(before + replacement + after, loader.path, "exec")

SourceFileLoader.get_code = edited
import pararnn_xp_conformance
print(pararnn_xp_conformance.run(["reference"], [check]).outcomes[check]["reference"].reason)
"""


@pytest.mark.parametrize("edit", [(module, *edit) for module in EDITS for edit in EDITS[module]], ids=" | ".join)
def test_a_check_fails_without_the_clause(edit):
    assert python("-c", SCRIPT, *edit).stdout.startswith("Failure")
