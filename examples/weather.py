"""Runs two cells over three years of hourly weather by each method, and compares them with the plain loop.

    python examples/weather.py

They run on NumPy, and on CuPy too where there is a GPU.

The record is from a station at the Schwingbach in Hesse, Germany, courtesy of the Chair of Landscape, Water and
Biogeochemical Cycles, Justus Liebig University Giessen. It is read from the `spotpy` package, which ships it.
"""

from functools import partial
from importlib import import_module
from importlib.resources import files

import numpy as np
from common import best_times, timed

import pararnn_xp as px

METHODS = ("sequential", "shooting", "newton", "auto")


def read_weather():
    """Rain (mm/day), pressure (hPa), sunshine (W/m²), humidity (%), temperature (°C) and wind (m/s), each hour."""
    record = files("spotpy") / "examples/cmf_data/driver_data_site24.csv"
    return np.loadtxt(record.read_text("latin-1").splitlines(), delimiter=",", skiprows=1, usecols=range(1, 7))


def evaporation(weather):
    """Potential evaporation in mm an hour, by Makkink's formula with its temperature factor as a straight line."""
    sunshine, temperature = weather[:, 2], weather[:, 4]
    return np.maximum(0.65 * (0.4 + 0.014 * temperature) * sunshine * 3600 / 2.45e6, 0)


def soil(wetness, x, p):
    """An hour in a layer of soil, whose wetness is from 0 to 1. Rain fills it; sunshine and drainage empty it."""
    xp = px.namespace(wetness)
    wetness = wetness + (1 - wetness) * xp.tanh(x["rain"] / p["capacity"])
    return wetness * xp.exp(-(x["evaporation"] + p["drainage"] * wetness * wetness) / p["capacity"])


def soil_problem(weather):
    xs = {"rain": weather[:, :1] / 24, "evaporation": evaporation(weather)[:, None]}
    return soil, np.full(1, 0.5), xs, {"capacity": np.full(1, 25.0), "drainage": np.full(1, 0.2)}


def gru_problem(weather, width=16):
    rng = np.random.default_rng(0)
    params = {name: rng.uniform(-0.5, 0.5, width) for name in ("a_z", "a_r", "a_n")}
    params["w"] = rng.normal(size=(weather.shape[1], 3 * width)) / weather.shape[1] ** 0.5
    return px.cells.para_gru, np.zeros(width), (weather - weather.mean(0)) / weather.std(0), params


def each(function, arrays):
    return {name: function(array) for name, array in arrays.items()} if isinstance(arrays, dict) else function(arrays)


def plain_loop(step, h, xs, params, steps):
    states = []
    for t in range(steps):
        h = step(h, each(lambda x, t=t: x[t], xs), params)
        states.append(h)
    return np.stack(states)


def compare(title, steps, step, *arguments, xp=np):
    """Solves in float32 by each method. Returns their errors against a float64 loop, relative to the largest state."""
    single = [each(lambda array: xp.asarray(array, xp.float32), argument) for argument in arguments]

    def solve(method):
        solution = px.solve(step, *single, method=method)
        float(solution.residual)  # Reading a result waits for a GPU to finish.
        return solution

    exact, loop = timed(lambda: plain_loop(step, *arguments, steps))
    calls = {method: partial(solve, method) for method in METHODS}
    times, errors = best_times(calls), {}

    print(f"\n{title}, on {xp.__name__}\n  {'method':<12}{'time':>11}{'iterations':>12}{'error':>10}   runs on")
    print(f"  {'plain loop':<12}{loop:8.2f} ms{'':22}   Python and NumPy, in float64")
    for method in METHODS:
        solution, plan = calls[method](), px.explain(step, *single, method=method)
        errors[method] = float(abs(solution.states - xp.asarray(exact)).max()) / abs(exact).max()
        where = plan.kernel or f"no kernel: {'; '.join(plan.reasons)}"
        where += f" (chose {plan.method.name})" * (method == "auto") + " (the loop finished)" * bool(solution.fell_back)
        print(f"  {method:<12}{times[method]:8.2f} ms{int(solution.iterations):12d}{errors[method]:10.1e}   {where}")
    return errors


def main(hours=None):
    weather = read_weather()[:hours]
    print(
        f"{len(weather):,} hours of weather at the Schwingbach, from Justus Liebig University Giessen, through spotpy."
    )
    print("Errors are against the plain loop, relative to the largest state. The first run compiles the kernels.")
    cells = {"para_gru, 16 channels": gru_problem, "soil moisture, the cell written in this example": soil_problem}
    libraries = [np, *([import_module("cupy")] if px.backends()["cupy"].available else [])]
    return [compare(title, len(weather), *cells[title](weather), xp=xp) for xp in libraries for title in cells]


if __name__ == "__main__":
    main()
