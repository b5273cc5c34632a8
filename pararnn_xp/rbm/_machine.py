"""What both estimators share: checking, the loop over epochs, and saving."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm import tqdm

from .._arrays import Array, Shape, is_array
from .._errors import InputError
from .._runtime.registry import working_with
from . import _archive
from ._data import as_floats, batches, check_range, detached, input_errors, log_odds
from ._place import Place, Uniform, to_numpy
from ._settings import check_settings, generator
from ._units import Layers
from ._update import Rule

MONITORED = 512  # The most cases that the training error is measured on. All of them would add 40% to an epoch.


class Machine(BaseEstimator, ABC):
    _kind: ClassVar[str]  # Its name in a saved file.
    _axes: ClassVar[tuple[str, ...]]  # Of the data.
    _learned: ClassVar[tuple[str, ...]] = ("components_", "intercept_hidden_", "intercept_visible_")

    components_: Array
    intercept_hidden_: Array
    intercept_visible_: Array

    @abstractmethod
    def _gradients(self, batch: Array, uniform: Uniform) -> Sequence[Array]:
        """Estimates of the mean log-likelihood's gradient, in the order of `_learned`."""

    @abstractmethod
    def _error(self, batch: Array) -> Array:
        """The squared error of the reconstruction, summed over the cases."""

    def _shapes(self, hidden: int, visible: int) -> dict[str, Shape]:
        """Every fitted array but the velocities."""
        return {"components_": (hidden, visible), "intercept_hidden_": (hidden,), "intercept_visible_": (visible,)}

    # ---- Training

    def fit(self, X: Any, y: Any = None, *, X_val: Any = None) -> Self:
        """Trains a new model for `n_iter` shuffled epochs. `history_` follows the error on `X` and on `X_val`."""
        with working_with(X):
            return self._train(X, X_val, resume=False, whole=True)

    def partial_fit(self, X: Any, y: Any = None, *, X_val: Any = None) -> Self:
        """Goes on training, with one pass over `X` in the order given."""
        with working_with(X):
            return self._train(X, X_val, resume=self.__sklearn_is_fitted__(), whole=False)

    def _train(self, X: Any, X_val: Any, resume: bool, whole: bool) -> Self:
        check_settings(self.get_params())
        data = detached(self._read(X, "X"))
        place = Place.of(data)
        held_out = None if X_val is None else detached(self._read(X_val, "X_val"))
        if held_out is not None and held_out.shape[-1] != data.shape[-1]:
            raise InputError(f"X_val has {held_out.shape[-1]} features, but X has {data.shape[-1]}.")
        self._check_features(X, data, reset=not resume)
        if not resume:
            self._start(data)
        elif self.n_components != self._n_features_out:
            raise InputError(f"n_components is {self.n_components}, but the model has {self._n_features_out}.")
        if held_out is not None:
            self._check_features(X_val, held_out, reset=False)
        self._move(place)

        uniform, count = place.uniform(self.random_state_), data.shape[0]
        monitored = self.random_state_.permutation(count)[:MONITORED] if count > MONITORED else None
        epochs = range(self.n_iter if whole else 1)
        bar = tqdm(epochs, desc=type(self).__name__, unit="epoch") if self.verbose and whole else None
        for _ in epochs if bar is None else bar:
            for batch in batches(data, self.batch_size, self.random_state_.permutation(count) if whole else None):
                self._update(self._gradients(batch, uniform))
            errors = {"train": self._mean_error(data, monitored)}
            if not math.isfinite(errors["train"]):
                raise InputError(f"Training overflowed. Lower learning_rate, which is {self.learning_rate}.")
            if held_out is not None:
                errors["validation"] = self._mean_error(held_out)
            for name, error in errors.items():
                self.history_[name].append(error)
            if bar is not None:
                bar.set_postfix(errors, refresh=False)
        return self

    def _start(self, data: Array) -> None:
        self.random_state_ = generator(self.random_state)
        shapes = self._shapes(self.n_components, data.shape[-1])
        self.__dict__.update({name: np.zeros(shape) for name, shape in shapes.items()})
        self.components_ = self.random_state_.normal(0, 0.01, shapes["components_"])
        if self.fit_bias:  # Or the weights would first have to learn which features are rare.
            self.intercept_visible_ = log_odds(data)
        self._velocities = {name: np.zeros(shapes[name]) for name in self._learned}
        self.history_: dict[str, list[float]] = {"train": [], "validation": []}

    def _move(self, place: Place) -> None:
        self.__dict__.update({name: place.put(getattr(self, name)) for name in self._shapes(0, 0)})
        self._velocities = {name: place.put(velocity) for name, velocity in self._velocities.items()}

    def _update(self, gradients: Sequence[Array]) -> None:
        # As Python floats, since NumPy's float64 would widen float32 arrays.
        plain = Rule(float(self.learning_rate), float(self.momentum))
        penalised = Rule(plain.learning_rate, plain.momentum, self.penalty, float(self.alpha), self.l1_step)
        for name, gradient in zip(self._learned, gradients, strict=True):
            is_bias = gradient.ndim == 1
            if self.fit_bias or not is_bias:
                rule = plain if is_bias else penalised
                value, self._velocities[name] = rule.step(getattr(self, name), self._velocities[name], gradient)
                setattr(self, name, value)

    def _mean_error(self, data: Array, rows: np.ndarray | None = None) -> float:
        total = sum(self._error(batch) for batch in batches(data, max(self.batch_size, 128), rows))
        return float(total) / (data.shape[0] if rows is None else len(rows)) / math.prod(data.shape[1:-1])

    # ---- Arguments

    def _read(self, X: Any, name: str) -> Array:
        data = self._as_floats(X, name)
        check_range(data, name)
        return data

    def _as_floats(self, X: Any, name: str) -> Array:
        return as_floats(X, name, self._axes)

    def _check_features(self, X: Any, data: Array, reset: bool) -> None:
        """Records or checks the number of features, and a data frame's names for them."""
        with input_errors():
            validate_data(self, X if data.ndim == 2 else data[0, ...], reset=reset, skip_check_array=True)

    @contextmanager
    def _checked(self, X: Any) -> Iterator[Array]:
        """The data for a fitted model, in the context for computing on it."""
        check_is_fitted(self)
        with working_with(X):
            data = self._read(X, "X")
            self._check_features(X, data, reset=False)
            yield data

    def _layers(self, data: Array) -> Layers:
        """The parameters, wherever the data is."""
        put = Place.of(data).put
        return Layers(put(self.components_), put(self.intercept_hidden_), put(self.intercept_visible_))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    @property
    def _n_features_out(self) -> int:
        return self.components_.shape[0]

    # ---- Saving

    def save(self, path: _archive.Path) -> None:
        """Writes the model, with all that `partial_fit` needs to go on, as a versioned `.npz` file."""
        check_is_fitted(self)
        settings = self.get_params()
        if not isinstance(self.random_state, Integral):
            settings["random_state"] = None
        if "method" in settings:
            settings["method"] = getattr(settings["method"], "name", settings["method"])
        header = {
            "settings": settings,
            "history": self.history_,
            "generator": self.random_state_.bit_generator.state,
            "features": list(getattr(self, "feature_names_in_", [])),
        }
        arrays = {name: to_numpy(getattr(self, name)) for name in self._shapes(0, 0)}
        arrays |= {f"{name}velocity": to_numpy(velocity) for name, velocity in self._velocities.items()}
        _archive.write(path, self._kind, header, arrays)

    @classmethod
    def load(cls, path: _archive.Path, *, like: Array | None = None) -> Self:
        """Opens a saved model: in NumPy, or in the library, device and precision of the array `like`."""
        if like is not None and not is_array(like):
            raise InputError(f"like must be an array, not {type(like).__name__}.")
        header, arrays = _archive.read(path, cls._kind)
        try:
            model = cls(**header["settings"])
            model._restore(header, arrays)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error!r}") from None
        with working_with(like):
            model._move(Place.of(model.components_ if like is None else like))
        return model

    def _restore(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        hidden, self.n_features_in_ = arrays["components_"].shape
        shapes = self._shapes(hidden, self.n_features_in_)
        for name in self._learned:
            if not arrays[name].shape == arrays[f"{name}velocity"].shape == shapes[name]:
                raise ValueError(f"{name} or its velocity does not have the shape {shapes[name]}")
        self.__dict__.update({name: arrays[name] for name in shapes})
        self._velocities = {name: arrays[f"{name}velocity"] for name in self._learned}
        self.history_, self.random_state_ = header["history"], np.random.default_rng()
        self.random_state_.bit_generator.state = header["generator"]
        if header["features"]:
            self.feature_names_in_ = np.asarray(header["features"], dtype=object)
