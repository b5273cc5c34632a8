"""The backend under test, as a check sees it: NumPy arrays go in, and NumPy arrays come out."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

import pararnn_xp as px
from pararnn_xp.plugin import load_backend

from . import _oracle
from ._check import Check, Failure, Skip
from ._libraries import library
from ._oracle import ROUNDING, leaves, on_arrays, tree_map

FINITE_DIFFERENCES = 1e-7  # Their own error, relative to a derivative's terms.


def error_ratio(got: np.ndarray, want: np.ndarray, allowed: Any) -> np.ndarray:
    """Each error over what is allowed. NaN must meet NaN, and an infinity itself."""
    got = got.astype("float32") if got.dtype.name == "bfloat16" else got
    with np.errstate(all="ignore"):
        ratio = np.nan_to_num(abs(got - want.astype(np.result_type(want, float))) / allowed, nan=np.inf, posinf=np.inf)
    return np.where((got == want) | ((got != got) & (want != want)), 0, ratio)


class Subject:
    """`name` is a backend's, and perhaps after a colon a device (`torch:cuda`) or a library (`reference:cupy`)."""

    def __init__(self, name: str, check: Check, seed: int = 0, full: bool = False) -> None:
        self.backend, _, variant = name.partition(":")
        self.capabilities = load_backend(self.backend).capabilities
        own = self.capabilities.library
        self.library_name = own or variant or "numpy"
        self.library = library(self.library_name, (variant or None) if own else None)
        self.check, self.full = check, full
        # A check's inputs follow from its name and the seed, so they are the same on every backend.
        self.rng = np.random.default_rng([seed, zlib.crc32(check.name.partition("[")[0].encode())])
        self.worst = 0.0
        self.seen: list[tuple[str, np.ndarray, Any]] = []  # For comparing backends with each other.

    def run(self) -> None:
        """Raises `Skip`, `Failure`, or whatever the backend raises."""
        self.require_applicable()
        with self.library.context(), px.use_backend(self.backend):
            self.check.function(self, **self.check.variant)

    def require_applicable(self) -> None:
        self.require(*self.check.needs)
        if self.check.full and not self.full:
            raise Skip("it is large, and runs with --full")

    def require(self, *needs: str) -> None:
        has = self.capabilities
        for need in needs:
            if need not in (*has.dtypes, *has.methods, *has.transforms, *["gradients"] * has.gradients):
                raise Skip(f"the backend does not declare {need}")
            if need == "bfloat16":
                try:
                    import_module("ml_dtypes")
                except ImportError:
                    raise Skip("NumPy needs ml_dtypes for bfloat16") from None
            if need == "float16" and self.library_name == "array_api_strict":
                raise Skip("the standard has no float16")

    # ---- Inputs and outputs

    def uniform(self, *shape: int, low: float = -0.5, high: float = 0.5, dtype: str = "float32") -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(dtype)

    def normal(self, *shape: int, dtype: str = "float32") -> np.ndarray:
        return self.rng.standard_normal(shape).astype(dtype)

    def arrays(self, tree: Any) -> Any:
        return on_arrays(self.library.array, tree)

    def numpy(self, tree: Any) -> Any:
        return tree_map(self.library.numpy, tree)

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self.numpy(function(*self.arrays(args), **self.arrays(options)))

    # ---- Expectations

    def expect(self, label: str, got: Any, want: Any, allowed: Any = 0.0) -> None:
        """`got` is within `allowed` of `want`, element by element, on this backend and on every other."""
        self.expect_own(label, got, want, allowed)
        self.agree(label, np.asarray(got), 2 * np.asarray(allowed))

    def expect_own(self, label: str, got: Any, want: Any, allowed: Any = 0.0) -> None:
        """The same, for a result that may rightly differ between libraries."""
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape:
            raise Failure(f"{label} has the shape {got.shape}, not {want.shape}")
        ratio = error_ratio(got, want, allowed)
        worst = float(ratio.max(initial=0))
        self.worst = max(self.worst, worst)
        if worst > 1:
            at = tuple(map(int, np.unravel_index(ratio.argmax(), ratio.shape)))
            raise Failure(f"{label} at {at} is {got[at]}, not {want[at]}: {worst:.3g} times the error allowed")

    def agree(self, label: str, got: np.ndarray, allowed: Any) -> None:
        """Every other backend in the run must come within `allowed` of `got`."""
        self.seen.append((label, got, allowed))

    def confirm(self, condition: Any, claim: str) -> None:
        if not condition:
            raise Failure(f"it is not so that {claim}")

    @contextmanager
    def raises(self, kind: type[Exception], *words: str) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.confirm(all(word in str(error) for word in words), f"the message {str(error)!r} names {words}")
        else:
            raise Failure(f"no {kind.__name__} was raised")

    def expect_states(self, label: str, got: np.ndarray, want: np.ndarray, allowed: np.ndarray) -> None:
        """Half-precision states are rounded once more, as they are stored."""
        stored = ROUNDING[got.dtype.name] * np.nan_to_num(abs(want)) + 2**-25 if got.itemsize == 2 else 0
        self.expect(label, got, want, allowed[..., None, :] + stored)

    def solves(
        self, step: Callable[..., Any], *args: Any, method: Any, guess: Any = None, **options: Any
    ) -> px.Solution:
        """`solve` meets the contract."""
        solution = self.call(lambda *a, **k: px.solve(step, *a, method=method, **k), *args, guess=guess, **options)
        states, final, allowed = _oracle.contract(step, *args, **options)
        for part, each in enumerate(zip(*map(leaves, (solution.states, states, allowed)), strict=True)):
            self.expect_states(f"states[{part}]", *each)
        for part, (got, want, error) in enumerate(zip(*map(leaves, (solution.final, final, allowed)), strict=True)):
            self.expect(f"final[{part}]", got, np.broadcast_to(want, error.shape), error)
        self.confirm(solution.converged, "the solution is marked as converged")
        return solution

    def gradients(
        self, function: Callable[..., Sequence[Any]], args: Sequence[np.ndarray], cotangents: Sequence[Any]
    ) -> Any:
        return self.numpy(list(self.library.vjp(function, self.arrays(list(args)), self.arrays(list(cotangents)))))

    def differentiates(
        self, function: Any, oracle: Callable[..., Any], pull: Any = None, /, **args: np.ndarray
    ) -> None:
        """The gradients of `function`, in float64, match differences of `oracle` along random directions.

        `pull` may stand in for `gradients`.
        """
        values = list(args.values())
        weights = [self.normal(*result.shape, dtype="float64") for result in leaves(oracle(*values))]
        found = (pull or self.gradients)(lambda *args: leaves(function(*args)), values, weights)
        for at, (name, gradient) in enumerate(zip(args, found, strict=True)):
            direction = self.normal(*gradient.shape, dtype="float64")

            def loss(size: float, at: int = at, direction: np.ndarray = direction) -> float:
                results = leaves(oracle(*values[:at], values[at] + size * direction, *values[at + 1 :]))
                return sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))

            terms = gradient * direction
            allowed = FINITE_DIFFERENCES * (1 + np.nan_to_num(abs(terms), posinf=0).sum())
            self.expect(f"the gradient of {name}", terms.sum(), _oracle.slope(loss), allowed)
            self.agree(f"the whole gradient of {name}", gradient, 1e-10 * (1 + abs(gradient).max(initial=0)))

    def solves_with_gradients(self, step: Callable[..., Any], *args: Any, method: Any, **options: Any) -> None:
        """The gradients of `states` and `final` in every float64 array of `h0`, `xs` and `params`."""
        named: dict[str, np.ndarray] = {}
        for group, tree in zip(("h0", "xs", "params"), args, strict=False):
            named |= {
                f"{group}[{at}]": x for at, x in enumerate(leaves(tree)) if getattr(x, "dtype", None) == "float64"
            }

        def rebuilt(values: Sequence[Any], convert: Callable[[Any], Any]) -> Any:
            given = iter(values)
            return on_arrays(lambda x: next(given) if x.dtype == "float64" else convert(x), args)

        converted = self.arrays(options)
        self.differentiates(
            lambda *values: px.solve(step, *rebuilt(values, self.library.array), method=method, **converted)[:2],
            lambda *values: _oracle.loop(step, *rebuilt(values, np.asarray), **options),
            **named,
        )
