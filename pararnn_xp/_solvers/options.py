"""The values of `method=`."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any, ClassVar

from .._errors import InputError

_COUNTS, _BOUNDS = ("max_iters", "patience", "window", "chunk"), {"damping": 1, "tol": inf, "penalty": inf}


class _Checked:
    """An option means the same, and is checked alike, in every method that has it."""

    def __post_init__(self: Any) -> None:
        for name in self.__match_args__:
            value, problem = getattr(self, name), f"{type(self).__name__}'s {name} must be"
            if value is None and name in ("window", "chunk"):
                continue
            if name in _COUNTS and not (isinstance(value, Integral) and int(value) >= 1):
                raise InputError(f"{problem} a positive integer, not {value!r}.")
            if name in _BOUNDS and not (isinstance(value, Real) and 0 <= float(value) < _BOUNDS[name]):
                raise InputError(f"{problem} in [0, {_BOUNDS[name]}), not {value!r}.")
            if name in ("diagonal", "trial") and not isinstance(value, bool):
                raise InputError(f"{problem} True or False, not {value!r}.")


@dataclass(frozen=True)
class Auto:
    """The fastest method for the cell, the shape and the device."""

    name: ClassVar[str] = "auto"


@dataclass(frozen=True)
class Sequential:
    """The loop, compiled."""

    name: ClassVar[str] = "sequential"


@dataclass(frozen=True)
class Newton(_Checked):
    """Newton's method on the whole trajectory, each step a parallel scan.

    max_iters: the most updates, after which the loop finishes the job.
    damping: the fraction of each update that is withheld.
    tol: also accept an error of this size, relative to the largest state. This gives up the contract.
    finish: if false, return the last iterate, with `converged` false, in place of running the loop.
    patience: how many updates may fail to make progress.
    window: the most steps whose Jacobians are held at once. By default, as many as keep memory bounded.
    """

    name: ClassVar[str] = "newton"
    max_iters: int = 50
    damping: float = 0.0
    tol: float = 0.0
    finish: bool = True
    patience: int = 8
    window: int | None = None


@dataclass(frozen=True)
class Quasi(_Checked):
    """Newton's method with only the diagonal of each Jacobian. The result is checked with the whole Jacobian.

    max_iters: the most updates, after which the check or the loop finishes the job.
    patience: how many updates in a row may fail to make progress.
    window: the most steps whose Jacobians are held at once. By default, as many as keep memory bounded.
    """

    name: ClassVar[str] = "quasi"
    max_iters: int = 200
    patience: int = 12
    window: int | None = None


@dataclass(frozen=True)
class Elk(_Checked):
    """Newton's method in a trust region, each update a Kalman filter run as a scan. The result is checked as Newton's.

    max_iters: the most updates, after which the check or the loop finishes the job.
    penalty: the weight on an update's size, for each unit of relative residual. Zero gives Newton's updates.
    diagonal: whether the filter uses only the diagonal of each Jacobian, as `Quasi` does.
    patience: how many updates in a row may fail to make progress.
    window: the most steps whose Jacobians are held at once. By default, as many as keep memory bounded.
    """

    name: ClassVar[str] = "elk"
    max_iters: int = 200
    penalty: float = 0.1
    diagonal: bool = False
    patience: int = 12
    window: int | None = None


@dataclass(frozen=True)
class Shooting(_Checked):
    """Runs chunks of time at once, and applies Newton's method to their starts.

    chunk: the steps in a chunk. By default the backend chooses.
    max_iters: the most passes over the chunks, after which the loop finishes the job.
    patience: how many passes may fail to make progress.
    trial: whether to see first, on a few steps, that the cell forgets, and to run the loop at once if it does not.
    """

    name: ClassVar[str] = "shooting"
    chunk: int | None = None
    max_iters: int = 64
    patience: int = 6
    trial: bool = False


Method = Auto | Sequential | Newton | Quasi | Elk | Shooting
BY_NAME: dict[str, Method] = {
    method.name: method for method in (Auto(), Sequential(), Newton(), Quasi(), Elk(), Shooting())
}


def as_method(method: str | Method) -> Method:
    if isinstance(method, str) and method in BY_NAME:
        return BY_NAME[method]
    if isinstance(method, (Auto, Sequential, Newton, Quasi, Elk, Shooting)):
        return method
    raise InputError(f"method must be one of {', '.join(BY_NAME)}, or an options object, not {method!r}.")
