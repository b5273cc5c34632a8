"""What each of the estimators' settings may be."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._errors import InputError
from .._solvers.options import as_method

Allowed = tuple[str, Callable[[Any], Any]]


def _whole(least: int) -> Allowed:
    return f"a whole number, at least {least}", lambda value: isinstance(value, Integral) and int(value) >= least


def _number(text: str, test: Callable[[float], bool]) -> Allowed:
    return f"a number {text}", lambda value: isinstance(value, Real) and test(float(value))


def _one_of(*choices: Any) -> Allowed:
    text = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
    return text, lambda value: (value is None or np.isscalar(value)) and value in choices


def _is_seed(value: Any) -> bool:
    if isinstance(value, Integral):
        return int(value) >= 0
    return value is None or isinstance(value, (np.random.RandomState, np.random.Generator))


ALLOWED: dict[str, Allowed] = {
    "n_components": _whole(1),
    "learning_rate": _number("above 0", lambda value: 0 < value < math.inf),
    "batch_size": _whole(1),
    "n_iter": _whole(0),
    "momentum": _number("in [0, 1)", lambda value: 0 <= value < 1),
    "gibbs_steps": _whole(1),
    "persistent": _one_of(True, False),
    "penalty": _one_of(None, "l1", "l2"),
    "alpha": _number("that is not negative", lambda value: 0 <= value < math.inf),
    "l1_step": _one_of("proximal", "sign"),
    "fit_bias": _one_of(True, False),
    "method": ("one of solve's methods", as_method),
    "random_state": ("None, a whole number from 0, or one of NumPy's generators", _is_seed),
    "verbose": ("a bool or a whole number", lambda value: isinstance(value, (Integral, np.bool_))),
}


def check_count(name: str, value: Any) -> None:
    _check(name, value, _whole(1))


def _check(name: str, value: Any, allowed: Allowed) -> None:
    text, test = allowed
    if not test(value):
        raise InputError(f"{name} must be {text}, not {value!r}.")


def check_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name in ALLOWED:  # A subclass may have others.
            _check(name, value, ALLOWED[name])
    decay, limit = settings["learning_rate"] * settings["alpha"], 2 * (1 + settings["momentum"])
    if settings["penalty"] == "l2" and decay >= limit:
        raise InputError(
            f"The L2 penalty would make the weights grow without bound: learning_rate * alpha is {decay:g}, "
            f"and must be under 2 * (1 + momentum), which is {limit:g}."
        )


def generator(random_state: Any) -> np.random.Generator:
    """A model's own generator. As in scikit-learn, None stands for NumPy's global one."""
    if isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state.integers(2**31))
    if isinstance(random_state, Integral):
        return np.random.default_rng(int(random_state))
    return np.random.default_rng((random_state or np.random).randint(2**31 - 1))
