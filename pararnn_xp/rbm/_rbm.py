from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from .._activations import sigmoid
from .._arrays import Array, Shape, is_array, namespace
from ._data import batches
from ._machine import Machine
from ._place import Place, Uniform
from ._settings import check_count, generator
from ._units import Layers, contrast, sample, squared_error


class RBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Machine):
    """A restricted Boltzmann machine with binary units. With its defaults it stands in for `BernoulliRBM`.

    Data is (samples, features), in [0, 1]: any backend's array, a SciPy sparse array, or what NumPy can convert.
    Results are in the data's library, on its device and in its precision.

    n_components: the number of hidden units.
    learning_rate, momentum: `velocity = momentum * velocity + gradient`, then `w += learning_rate * velocity`.
    batch_size: the rows in an update, and the number of persistent chains.
    n_iter: the epochs of `fit`.
    gibbs_steps: the k of CD-k.
    persistent: whether chains go on from the last update (PCD), or start at the batch (CD).
    penalty, alpha: None, "l1" or "l2", and its strength. Biases are not penalised.
    l1_step: "proximal" gives exact zeros. "sign" subtracts `alpha * sign(w)` from the gradient.
    fit_bias: if false, the biases stay as they are: zero, in a new model.
    random_state: a seed, which makes a fit repeatable on one backend and device.
    verbose: whether `fit` shows a progress bar.

    Fitted: `components_` (hidden, features), `intercept_hidden_`, `intercept_visible_`, the chains' `h_samples_`,
    and `history_`, whose "train" and "validation" list each epoch's mean squared error of a reconstructed row.
    """

    _kind = "RBM"
    _axes = ("samples", "features")

    h_samples_: Array

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = 0.1,
        batch_size: int = 10,
        n_iter: int = 10,
        momentum: float = 0.0,
        gibbs_steps: int = 1,
        persistent: bool = True,
        penalty: str | None = None,
        alpha: float = 1e-4,
        l1_step: str = "proximal",
        fit_bias: bool = True,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.momentum = momentum
        self.gibbs_steps = gibbs_steps
        self.persistent = persistent
        self.penalty = penalty
        self.alpha = alpha
        self.l1_step = l1_step
        self.fit_bias = fit_bias
        self.random_state = random_state
        self.verbose = verbose

    def transform(self, X: Any) -> Array:
        """The hidden means, `P(h = 1 | v)`."""
        with self._checked(X) as data:
            return sigmoid(self._layers(data).hidden_field(data))

    def reconstruct(self, X: Any) -> Array:
        """The visible means given the hidden means. Nothing is sampled."""
        with self._checked(X) as data:
            return self._layers(data).reconstruct(data)

    def gibbs(self, v: Any, steps: int = 1) -> Array:
        """A boolean sample of the visible units, `steps` of Gibbs sampling on from `v`, which may be a bare row."""
        check_count("steps", steps)
        if is_array(v) and v.ndim == 1:
            return self.gibbs(v[None, :], steps)[0, :]
        with self._checked(v) as data:
            layers, uniform = self._layers(data), Place.of(data).uniform(self.random_state_)
            return sample(layers.chain(sample(layers.hidden(data), uniform), steps, uniform), uniform) > 0

    def free_energy(self, X: Any) -> Array:
        """`-log Σ_h exp(-E(v, h))` for each row."""
        with self._checked(X) as data:
            return self._layers(data).free_energy(data)

    def score_samples(self, X: Any, *, flips: int | None = None) -> Array:
        """Each row's log pseudo-likelihood, `Σ_i log P(v_i | the other units)`.

        It is exact, at the cost of flipping every feature. `flips=k` estimates it from k random ones in each row.
        """
        if flips is not None:
            check_count("flips", flips)
        with self._checked(X) as data:
            layers, place, features = self._layers(data), Place.of(data), data.shape[1]
            rng, terms, scores = generator(self.random_state), flips or features, []
            for rows in batches(data, 128):
                units = rng.integers(features, size=(rows.shape[0], flips)) if flips else np.arange(features)[None]
                scores.append(layers.pseudo_likelihood(rows, place.indices(units)))
            return place.xp.concat(scores) * (features / int(terms))

    def _gradients(self, batch: Array, uniform: Uniform) -> Sequence[Array]:
        layers = Layers(self.components_, self.intercept_hidden_, self.intercept_visible_)
        if self.persistent:
            model, rows = sample(layers.chain(self.h_samples_, self.gibbs_steps, uniform), uniform), batch.shape[0]
            both = layers.hidden(namespace(batch).concat([batch, model]))  # One pass over the weights.
            hidden, model_hidden = both[:rows, :], both[rows:, :]
            self.h_samples_ = sample(model_hidden, uniform)
        else:
            hidden = layers.hidden(batch)
            model = sample(layers.chain(sample(hidden, uniform), self.gibbs_steps, uniform), uniform)
            model_hidden = layers.hidden(model)
        return contrast((batch, hidden), (model, model_hidden))

    def _error(self, batch: Array) -> Array:
        layers = self._layers(batch)
        return squared_error(batch, layers.visible(layers.hidden(batch)))

    def _shapes(self, hidden: int, visible: int) -> dict[str, Shape]:
        return super()._shapes(hidden, visible) | {"h_samples_": (self.batch_size, hidden)}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
