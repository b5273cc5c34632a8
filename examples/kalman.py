"""Fits a trend and a yearly cycle to the weekly CO₂ record from Mauna Loa, which has gaps, by maximum likelihood.

python examples/kalman.py
"""

import timeit

import numpy as np
import statsmodels.api as sm
from scipy.linalg import block_diag
from scipy.optimize import minimize

import pararnn_xp as px

WEEKS, HARMONICS = 52.1775, 2


def rotation(angle):
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


# The state is a level, its slope, and a pair for each harmonic of the year.
TRANSITION = block_diag([[1, 1], [0, 1]], *(rotation(2 * np.pi * k / WEEKS) for k in range(1, HARMONICS + 1)))
DESIGN = np.array([1.0, 0.0] * (1 + HARMONICS))
START = np.array([315.0] + [0.0] * (1 + 2 * HARMONICS)), 10 * np.eye(len(DESIGN))
NAMES = ("measurement", "level", "slope", "season")
GUESS = np.log([0.1, 0.01, 1e-5, 1e-4])


@px.Cell
def kalman(carry, y, log_variances):
    mean, cov = carry
    noise, level, slope, season = np.exp(log_variances)
    seen = ~np.isnan(y)
    error = np.where(seen, y - DESIGN @ mean, 0.0)
    variance = DESIGN @ cov @ DESIGN + noise
    gain = np.where(seen, cov @ DESIGN / variance, 0.0)
    mean, cov = mean + gain * error, cov - np.outer(gain, gain) * variance
    drift = np.diag(np.stack([level, slope] + [season] * (2 * HARMONICS)))
    likelihood = np.where(seen, -(np.log(2 * np.pi * variance) + error**2 / variance) / 2, 0.0)
    return (TRANSITION @ mean, TRANSITION @ cov @ TRANSITION.T + drift), likelihood


def loss_and_gradient(log_variances, co2):
    (_, likelihoods), pull_back = px.scan_vjp(kalman, START, co2, params=log_variances)
    return -likelihoods.sum(), pull_back(None, -1.0)[2]


def in_statsmodels(co2):
    seasons = [{"period": WEEKS, "harmonics": HARMONICS}]
    model = sm.tsa.UnobservedComponents(co2.to_numpy(), "lltrend", freq_seasonal=seasons)
    model.ssm.initialize_known(*START)
    model.loglikelihood_burn = model.ssm.tolerance = 0  # It would skip the first steps, and stop updating `cov`.
    return model


def main():
    co2 = sm.datasets.co2.load_pandas().data["co2"]
    print(f"{len(co2):,} weeks, of which {co2.isna().sum()} are missing")
    print("runs on:", *(call.kernel for call in explanations(co2)))
    fit, model = minimize(loss_and_gradient, GUESS, args=(co2,), jac=True, method="L-BFGS-B"), in_statsmodels(co2)
    theirs = model.fit(np.exp(GUESS), method="nm", maxiter=2000, disp=False)
    print(f"log-likelihood {-fit.fun:.3f} after {fit.nfev} evaluations; statsmodels reaches {theirs.llf:.3f}")
    for name, ours, other in zip(NAMES, np.exp(fit.x), theirs.params, strict=True):
        print(f"  variance of the {name:12} {ours:.3g} against {other:.3g}")
    calls = (lambda: loss_and_gradient(fit.x, co2), lambda: model.score(theirs.params))
    ours, other = (1e3 * min(timeit.repeat(call, number=1, repeat=9)) for call in calls)
    print(f"a gradient takes {ours:.2f} ms, against {other:.1f} ms in statsmodels")
    return fit, theirs


def explanations(co2):
    with px.explained() as calls:
        px.scan(kalman, START, co2, params=GUESS)
    return calls


if __name__ == "__main__":
    main()
