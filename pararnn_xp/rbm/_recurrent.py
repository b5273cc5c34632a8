"""The recurrent temporal RBM of Sutskever, Hinton and Taylor (2008), on the solver."""

from collections.abc import Sequence
from typing import Any

from .._activations import sigmoid
from .._api.cell import Cell
from .._api.solve import solve
from .._arrays import Array, Shape, namespace
from .._solvers.options import Method
from ._machine import Machine
from ._place import Place, Uniform
from ._settings import check_count, generator
from ._units import Layers, contrast, sample, squared_error


@Cell
def _forward(state: Array, drive: Array, transposed: Array) -> Array:
    return sigmoid(drive + state @ transposed)


@Cell
def _adjoint(later: Array, x: tuple[Array, Array], recurrent: Array) -> Array:
    """The gradient of a frame's hidden field: its own RBM's part, and what reaches it from later frames."""
    own, state = x
    return own + state * (1 - state) * (later @ recurrent)


def _frames(sequences: Array) -> Array:
    return namespace(sequences).reshape(sequences, (-1, sequences.shape[-1]))


class RecurrentTemporalRBM(Machine):
    """A model of sequences of binary frames, (sequences, time, features).

    Its hidden means follow `r_t = σ(W v_t + U r_{t-1} + b)` from `r = 0`. Given the past, frame t is
    drawn from the RBM whose hidden bias is `U r_{t-1} + b`.

    The settings are `RBM`'s. `batch_size` counts sequences, gradients and errors are means over frames, and the
    penalty covers W and U. Each frame has its own RBM, so no chain persists: each starts at the frame before.
    `method` goes to `solve`.

    Fitted: `components_` (W), `recurrent_` (U), `intercept_hidden_` (b), `intercept_visible_` and `history_`.
    """

    _kind = "RecurrentTemporalRBM"
    _axes = ("sequences", "time", "features")
    _learned = (*Machine._learned, "recurrent_")

    recurrent_: Array

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = 0.01,
        batch_size: int = 10,
        n_iter: int = 10,
        momentum: float = 0.9,
        gibbs_steps: int = 5,
        penalty: str | None = None,
        alpha: float = 1e-4,
        l1_step: str = "proximal",
        fit_bias: bool = True,
        method: str | Method = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.momentum = momentum
        self.gibbs_steps = gibbs_steps
        self.penalty = penalty
        self.alpha = alpha
        self.l1_step = l1_step
        self.fit_bias = fit_bias
        self.method = method
        self.random_state = random_state
        self.verbose = verbose

    def transform(self, X: Any) -> Array:
        """The hidden means `r_t`, (sequences, time, hidden)."""
        with self._checked(X) as data:
            return self._states(data)

    def reconstruct(self, X: Any) -> Array:
        """Each frame's visible means, given its hidden means."""
        with self._checked(X) as data:
            return self._reconstruct(data)

    def predict(self, X: Any, *, chains: int = 20) -> Array:
        """At each time, the expected next frame: the mean of Gibbs chains that start at the present one."""
        check_count("chains", chains)
        with self._checked(X) as data:
            layers = self._following(_frames(self._states(data)))
            uniform = Place.of(data).uniform(generator(self.random_state))
            hidden = layers.hidden(_frames(data))
            total = sum(layers.chain(sample(hidden, uniform), self.gibbs_steps, uniform) for _ in range(chains))
            return namespace(data).reshape(total / int(chains), data.shape)

    def _states(self, data: Array) -> Array:
        place = Place.of(data)
        drive = place.xp.reshape(self._layers(data).hidden_field(_frames(data)), (*data.shape[:-1], -1))
        start = place.zeros(drive.shape[-1])
        return solve(_forward, start, drive, place.put(self.recurrent_).T, method=self.method).states

    def _following(self, states: Array) -> Layers:
        """The RBMs of the frames that follow these states."""
        layers = self._layers(states)
        return layers._replace(hidden_bias=layers.hidden_bias + states @ Place.of(states).put(self.recurrent_).T)

    def _reconstruct(self, data: Array) -> Array:
        means = sigmoid(self._layers(data).visible_field(_frames(self._states(data))))
        return namespace(data).reshape(means, data.shape)

    def _gradients(self, batch: Array, uniform: Uniform) -> Sequence[Array]:
        place, states = Place.of(batch), self._states(batch)
        xp, start = place.xp, place.zeros(states.shape[-1])
        previous = _frames(xp.concat([xp.zeros_like(states[:, :1, :]), states[:, :-1, :]], axis=1))
        layers = self._following(previous)
        # A short chain from the frame itself would stay there, and teach U little. `predict` starts as these do.
        origin = layers.hidden(_frames(xp.concat([batch[:, :1, :], batch[:, :-1, :]], axis=1)))
        visible = sample(layers.chain(sample(origin, uniform), self.gibbs_steps, uniform), uniform)
        hidden = layers.hidden(visible)

        own = states - xp.reshape(hidden, states.shape)
        total = _frames(solve(_adjoint, start, (own, states), self.recurrent_, method=self.method, reverse=True).states)
        # `total + hidden` is the hidden means plus what later frames add, which enters W and b just as they do.
        shared = contrast((_frames(batch), total + hidden), (visible, hidden))
        return (*shared, total.T @ previous / total.shape[0])

    def _error(self, batch: Array) -> Array:
        return squared_error(batch, self._reconstruct(batch))

    def _shapes(self, hidden: int, visible: int) -> dict[str, Shape]:
        return super()._shapes(hidden, visible) | {"recurrent_": (hidden, hidden)}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags
