"""Models of one series, as a textbook writes them in NumPy, and the plain Numba loops that are their peers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
import scipy.signal
from harness import Case, unchecked

import pararnn_xp as px

LENGTHS = (5000, 10**6)


def kalman(carry, y, p):
    (mean, cov, total), (transition, design, noise) = carry, p
    spread = cov @ design
    error, variance = y - design @ mean, design @ spread + 1.0
    gain = spread / variance
    mean = transition @ (mean + gain * error)
    cov = transition @ (cov - np.outer(gain, spread)) @ transition.T + noise
    return (mean, cov, total - (np.log(variance) + error**2 / variance) / 2), None


@numba.njit
def kalman_loop(init, ys, p):
    (transition, design, noise), n = p, len(init[0])
    mean, cov, total, spread, half = init[0].copy(), init[1].copy(), init[2], np.empty(n), np.empty((n, n))
    updated = np.empty(n)
    for error in ys:
        variance = 1.0
        for i in range(n):
            spread[i] = 0.0
            for j in range(n):
                spread[i] += cov[i, j] * design[j]
            error, variance = error - design[i] * mean[i], variance + design[i] * spread[i]
        for i in range(n):
            gain = spread[i] / variance
            updated[i] = mean[i] + gain * error
            for j in range(n):
                cov[i, j] -= gain * spread[j]
        for i in range(n):
            mean[i] = 0.0
            for j in range(n):
                mean[i] += transition[i, j] * updated[j]
                term = 0.0
                for k in range(n):
                    term += transition[i, k] * cov[k, j]
                half[i, j] = term
        for i in range(n):
            for j in range(n):
                term = noise[i, j]
                for k in range(n):
                    term += half[i, k] * transition[j, k]
                cov[i, j] = term
        total -= (np.log(variance) + error**2 / variance) / 2
    return (mean, cov, total), None


def garch(carry, r, p):
    variance, total = carry
    return (p[0] + p[1] * r**2 + p[2] * variance, total - (np.log(variance) + r**2 / variance) / 2), None


@numba.njit
def garch_loop(init, returns, p):
    variance, total = init
    for r in returns:
        variance, total = p[0] + p[1] * r**2 + p[2] * variance, total - (np.log(variance) + r**2 / variance) / 2
    return (variance, total), None


def holt_winters(carry, y, p):
    level, trend, seasons = carry
    error = y - (level + trend + seasons[0])
    seasons = np.concatenate([seasons[1:], seasons[:1] + p[2] * error])
    return (level + trend + p[0] * error, trend + p[1] * error, seasons), error


@numba.njit
def holt_winters_loop(init, ys, p):
    level, trend, seasons, errors, at = init[0], init[1], init[2].copy(), np.empty_like(ys), 0
    for t, y in enumerate(ys):
        errors[t] = error = y - (level + trend + seasons[at])
        seasons[at] += p[2] * error
        level, trend, at = level + trend + p[0] * error, trend + p[1] * error, 0 if at + 1 == len(seasons) else at + 1
    return (level, trend, np.roll(seasons, -at)), errors


def hmm(carry, likelihoods, transitions):
    joint = carry[0] @ transitions * likelihoods
    return (joint / joint.sum(), carry[1] + np.log(joint.sum())), None


@numba.njit
def hmm_loop(init, likelihoods, transitions):
    belief, total, joint = init[0].copy(), init[1], np.empty_like(init[0])
    for row in likelihoods:
        size = 0.0
        for j in range(len(row)):
            term = 0.0
            for i in range(len(row)):
                term += belief[i] * transitions[i, j]
            joint[j] = term * row[j]
            size += joint[j]
        for j in range(len(row)):
            belief[j] = joint[j] / size
        total += np.log(size)
    return (belief, total), None


def biquads(delays, x, sections):
    following = []
    for (b0, b1, b2, _, a1, a2), (first, second) in zip(sections, delays, strict=True):
        y = b0 * x + first
        following.append(np.stack([b1 * x - a1 * y + second, b2 * x - a2 * y]))
        x = y
    return np.stack(following), x


def sosfilt(delays, xs, sections):
    return scipy.signal.sosfilt(sections, xs, zi=delays)[::-1]


def lorenz(state, _, p):
    x, y, z = state.T
    return state + 1e-4 * np.stack([p[0] * (y - x), x * (p[1] - z) - y, x * y - p[2] * z], axis=-1), None


@numba.njit
def lorenz_loop(init, steps, p):
    """With the systems innermost and apart, so that the loop vectorises."""
    xs, ys, zs, (sigma, rho, beta) = init[:, 0].copy(), init[:, 1].copy(), init[:, 2].copy(), p
    for _ in range(steps):
        for i in range(len(xs)):
            x, y, z = xs[i], ys[i], zs[i]
            xs[i], ys[i] = x + 1e-4 * (sigma * (y - x)), y + 1e-4 * (x * (rho - z) - y)
            zs[i] = z + 1e-4 * (x * y - beta * z)
    return np.stack((xs, ys, zs), 1), None


def _models(rng: Any, steps: int) -> Iterator[tuple[Any, ...]]:
    """A name, the step, its peer, init, xs and params."""
    series = rng.normal(size=steps)
    for n in (2, 4, 12):
        p = 0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=n), np.eye(n) / 10
        ys = series[: max(5000, steps // 10)] if n > 4 else series
        yield f"Kalman, {n} states", kalman, kalman_loop, (np.zeros(n), np.eye(n), 0.0), ys, p
    yield "GARCH", garch, garch_loop, (1.0, 0.0), series, np.array([0.05, 0.1, 0.85])
    yield (
        "Holt-Winters, period 12",
        holt_winters,
        holt_winters_loop,
        (0.0, 0.0, np.zeros(12)),
        series,
        rng.random(3) / 20,
    )
    transitions = rng.dirichlet(np.ones(8), 8)
    yield "HMM, 8 states", hmm, hmm_loop, (transitions[0], 0.0), rng.random((steps, 8)), transitions
    yield "Four biquads", biquads, sosfilt, np.zeros((4, 2)), series, scipy.signal.butter(8, 0.2, output="sos")
    if steps == LENGTHS[0]:
        yield (
            "10,000 Lorenz systems",
            lorenz,
            lorenz_loop,
            rng.normal(size=(10_000, 3)),
            10_000,
            np.array([10, 28, 8 / 3]),
        )


def cpu_series(run: Any) -> Iterator[Case]:
    """A gradient's peer is our own forward pass, which it should take at most five times as long as."""
    for name, step, loop, init, xs, p in (model for steps in LENGTHS for model in _models(run.rng(), steps)):
        args = (px.Cell(step), init, *((None, xs) if isinstance(xs, int) else (xs,)))
        ours, peer = partial(px.scan, *args, params=p), partial(loop, init, xs, p)
        name += f", {xs if isinstance(xs, int) else len(xs):,} steps"
        yield Case(name, {"NumPy": ours}, {"SciPy" if loop is sosfilt else "Numba": peer}, peer, 0.8, 1e-8)

        def gradient(args=args, p=p):
            (carry, ys), pull_back = px.scan_vjp(*args, params=p)
            return pull_back(carry, ys)

        yield Case(f"{name}, gradient", {"NumPy": gradient}, {"forward": unchecked(ours)}, None, 0.2)
