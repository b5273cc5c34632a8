"""The RBM as an estimator. Its mathematics is checked on every backend by the conformance suite's `rbm` checks."""

import json
import pickle
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pararnn_xp as px
from pararnn_xp.rbm import RBM, RecurrentTemporalRBM

DIGITS, LABELS = load_digits(return_X_y=True)
BITS = (DIGITS > 8).astype(float)
X = BITS[:53]
LEARNED = ("components_", "intercept_hidden_", "intercept_visible_")


def small(**settings):
    return RBM(**{"n_components": 8, "n_iter": 2, "random_state": 0} | settings)


def peer_with_the_weights_of(model):
    peer = BernoulliRBM(random_state=0)
    vars(peer).update({name: getattr(model, name) for name in LEARNED})
    return peer


class SquashedRBM(RBM):
    def _as_floats(self, X, name):
        data = super()._as_floats(X, name).copy()
        values = data.data if sparse.issparse(data) else data
        finite = np.isfinite(values)  # The rest is for the estimator to refuse.
        values[finite] = np.tanh(abs(values[finite]))
        return data


@parametrize_with_checks(
    [SquashedRBM(4, n_iter=2), SquashedRBM(4, n_iter=2, persistent=False, momentum=0.5, penalty="l1")]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


# ---- Standing in for BernoulliRBM


def test_defaults_are_the_peers():
    assert BernoulliRBM().get_params().items() <= RBM().get_params().items()


def test_the_same_weights_give_the_peers_results():
    model = small().fit(X)
    peer = peer_with_the_weights_of(model)
    np.testing.assert_allclose(model.transform(X), peer.transform(X), rtol=1e-12)
    repeated = np.tile(X[:2], (20_000, 1))
    exact = model.score_samples(X[:2])
    for estimates in (peer.score_samples(repeated), model.score_samples(repeated, flips=3)):
        pairs = estimates.reshape(-1, 2)
        assert (abs(pairs.mean(0) - exact) < 5 * pairs.std(0) / len(pairs) ** 0.5).all()


def test_the_pseudo_likelihood_of_many_rows_and_units():
    model, data = small(n_components=50).fit(X), BITS[:150]
    flipped = model.free_energy(abs(data[:, None] - np.eye(64)).reshape(-1, 64)).reshape(150, 64)
    want = -np.logaddexp(0, model.free_energy(data)[:, None] - flipped).sum(1)
    np.testing.assert_allclose(model.score_samples(data), want, rtol=1e-11)


def test_it_learns_as_well_as_the_peer():
    settings = {"n_components": 32, "n_iter": 5, "learning_rate": 0.05, "random_state": 0}
    ours, theirs = RBM(**settings).fit(BITS), BernoulliRBM(**settings).fit(BITS)
    score = ours.score_samples(BITS).mean()
    vars(ours).update({name: getattr(theirs, name) for name in LEARNED})
    assert score > 1.05 * ours.score_samples(BITS).mean()


def test_its_features_classify_as_well_as_the_peers():
    def accuracy(kind):
        steps = MinMaxScaler(clip=True), kind(32, n_iter=5, random_state=0), LogisticRegression(max_iter=500)
        return make_pipeline(*steps).fit(DIGITS[:1200], LABELS[:1200]).score(DIGITS[1200:], LABELS[1200:])

    assert accuracy(RBM) > accuracy(BernoulliRBM) - 0.02


# ---- Training


def test_longer_chains_approach_the_exact_gradient():
    rng = np.random.default_rng(0)
    w = 4 * rng.choice([-1.0, 1.0], (3, 4))
    b, c = -w.sum(1) / 2, -w.sum(0) / 2  # Deep modes, which one step does not leave.
    v, h = (np.array(list(product((0, 1), repeat=units))) for units in (4, 3))
    joint = np.exp(h @ w @ v.T + (h @ b)[:, None] + v @ c)
    exact = np.outer(joint[:, 5] @ h / joint[:, 5].sum(), v[5]) - h.T @ joint @ v / joint.sum()

    def error(steps):
        data = np.tile(v[5], (20_000, 1))
        model = RBM(3, n_iter=0, learning_rate=1, batch_size=len(data), gibbs_steps=steps, persistent=False)
        vars(model.set_params(random_state=0).fit(data)).update(zip(LEARNED, map(np.copy, (w, b, c)), strict=True))
        return abs(model.partial_fit(data).components_ - w - exact).max()

    short, longer, long = error(1), error(10), error(300)
    assert short > longer > long
    assert short > 0.1 and long < 0.015


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_array])
def test_sparse_input_gives_the_dense_results(kind, persistent):
    dense, model = (small(persistent=persistent).fit(data, X_val=data) for data in (X, kind(X)))
    np.testing.assert_array_equal(model.components_, dense.components_)
    assert model.history_ == dense.history_
    for name in ("transform", "reconstruct", "free_energy", "score_samples", "gibbs"):
        result = getattr(model, name)(kind(X))
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, getattr(dense, name)(X), rtol=1e-12)


def test_sparse_input_with_no_entries_or_with_duplicates():
    assert small().fit(sparse.csr_array((5, 4))).reconstruct(np.zeros((1, 4))).max() < 0.5
    doubled = sparse.csr_array(([0.75, 0.75], [1, 1], [0, 2]), shape=(1, 3))
    with pytest.raises(px.InputError, match=r"1\.5"):
        small().fit(doubled)
    assert doubled.nnz == 2


@pytest.mark.parametrize("persistent", [True, False])
def test_a_single_row_is_learnt(persistent):
    model = small(n_iter=100, persistent=persistent).fit(X[:1])
    np.testing.assert_array_equal(model.reconstruct(X[:1]).round(), X[:1])
    assert model.gibbs(X[0]).shape == (64,)


def test_partial_fit_carries_velocity_and_chains_over():
    model = small(momentum=0.9, n_iter=0).fit(X)
    model.intercept_visible_ = 80 * X[0] - 40  # Pins the chains.
    twin = pickle.loads(pickle.dumps(model))
    model.partial_fit(X)
    twin.partial_fit(X[:20]).partial_fit(X[20:])
    np.testing.assert_array_equal(model.components_, twin.components_)
    assert twin.h_samples_.shape == (10, 8) and len(twin.history_["train"]) == 2


def test_history():
    model = small(n_iter=30).fit(X, X_val=BITS[100:400])
    for name, data in (("train", X), ("validation", BITS[100:400])):
        assert len(model.history_[name]) == 30
        assert model.history_[name][-1] == pytest.approx(((model.reconstruct(data) - data) ** 2).sum(1).mean())
    assert model.history_["train"][-1] < model.history_["train"][0]
    model.set_params(n_iter=1).fit(BITS)  # Too many rows to measure them all.
    whole = ((model.reconstruct(BITS) - BITS) ** 2).sum(1).mean()
    assert model.history_ == {"train": [pytest.approx(whole, rel=0.05)], "validation": []}


def test_validation_data_does_not_change_the_fit():
    np.testing.assert_array_equal(small().fit(X).components_, small().fit(X, X_val=BITS).components_)


def test_without_biases():
    model = small(fit_bias=False).fit(X)
    assert not model.intercept_hidden_.any() and not model.intercept_visible_.any()
    assert model.history_["train"][1] < model.history_["train"][0]


def test_only_the_proximal_step_gives_zeros():
    proximal, sign = (small(penalty="l1", alpha=0.1, l1_step=step).fit(X) for step in ("proximal", "sign"))
    assert (proximal.components_ == 0).mean() > 0.5
    assert (sign.components_ != 0).all()


def test_the_progress_bar(capsys):
    small().fit(X)
    assert capsys.readouterr() == ("", "")
    small(verbose=1).fit(X, X_val=X)
    shown = capsys.readouterr().err
    assert "2/2" in shown and "validation=" in shown


@pytest.mark.parametrize("seed", [int, np.int64, np.random.RandomState, np.random.default_rng])
def test_kinds_of_seed(seed):
    first, again, other = (small(random_state=seed(value)).fit(X).components_ for value in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    ("given", "kept"), [("f2", "f4"), ("f4", "f4"), ("f8", "f8"), (">f8", "f8"), ("?", "f8"), ("u1", "f8")]
)
def test_precision_follows_the_data(given, kept):
    data = X.astype(given)
    data.flags.writeable = False
    model = small(learning_rate=np.float64(0.1), momentum=np.float64(0.5), penalty="l1").fit(data)
    assert model.components_.dtype == model.transform(data).dtype == model.score_samples(data).dtype == kept


def test_huge_weights_overflow_nothing():
    model = small().fit(X.astype("float32"))
    model.components_ *= 1e6
    for name in ("transform", "reconstruct", "free_energy", "score_samples"):
        assert np.isfinite(getattr(model, name)(X.astype("float32"))).all()


def test_a_model_follows_its_data_between_libraries():
    import jax.numpy as jnp
    import torch

    tensor = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    model = small().fit(tensor, X_val=X)
    assert isinstance(model.components_, torch.Tensor) and not model.components_.requires_grad
    np.testing.assert_allclose(model.transform(X), model.transform(tensor).detach(), rtol=1e-5)
    np.testing.assert_allclose(model.transform(X), model.transform(jnp.asarray(X > 0)), rtol=1e-5)
    (gradient,) = torch.autograd.grad(model.free_energy(tensor).sum(), tensor)
    field = model.transform(tensor).detach() @ model.components_ + model.intercept_visible_
    np.testing.assert_allclose(gradient, -field, atol=1e-5)
    assert isinstance(model.partial_fit(X).components_, np.ndarray)
    assert model.partial_fit(tensor.bfloat16()).components_.dtype == torch.float32
    for bad, word in ((tensor.detach().to_sparse(), "sparse"), (tensor * 1j, "real"), (tensor[0], "axes")):
        with pytest.raises(px.InputError, match=word):
            model.transform(bad)


# ---- Errors


@pytest.mark.parametrize(
    "name", ["fit", "partial_fit", "transform", "reconstruct", "gibbs", "free_energy", "score_samples"]
)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X * 255, r"from 0\.0 to 255\.0"),
        (X - 1e-9, r"\[0, 1\]"),
        (np.where(X, np.nan, 0), "NaN"),
        (sparse.csr_array(np.where(X, np.nan, 0)), "NaN"),
        (X[:0], "0 sample"),
        (X[None], "axes"),
    ],
)
def test_bad_data(name, data, message):
    model = small(n_iter=0).fit(X)
    before = model.transform(X)
    with pytest.raises(px.InputError, match=message):
        getattr(model, name)(data)
    np.testing.assert_array_equal(model.transform(X), before)


def test_a_scalers_rounding_is_accepted():
    data = MinMaxScaler().fit_transform(np.random.default_rng(0).normal(size=(20, 64)))
    assert data.max() > 1
    assert small().fit(data).n_features_in_ == 64


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", 0),
        ("learning_rate", np.nan),
        ("batch_size", 2.5),
        ("n_iter", -1),
        ("momentum", 1),
        ("gibbs_steps", 0),
        ("persistent", "no"),
        ("penalty", "L1"),
        ("alpha", -1),
        ("l1_step", None),
        ("random_state", -1),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(px.InputError, match=f"{name} must be .*, not {value!r}"):
        small(**{name: value}).fit(X)


def test_other_mistakes():
    model = small().fit(X)
    mistakes = {
        "X_val has 3 features, but X has 64": lambda: small().fit(X, X_val=X[:, :3]),
        "X_val contains NaN": lambda: small().fit(X, X_val=X * np.nan),
        "X has 3 features": lambda: model.partial_fit(X[:, :3]),
        "steps must be": lambda: model.gibbs(X, 0),
        "flips must be": lambda: model.score_samples(X, flips=0),
        "without bound": lambda: small(penalty="l2", alpha=25).fit(X),
        "overflowed": lambda: small(learning_rate=1e38, momentum=0.9).fit(X.astype("float32")),
        "n_components is 9": lambda: model.set_params(n_components=9).partial_fit(X),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(px.InputError, match=message), np.errstate(all="ignore"):
            mistake()
    with pytest.raises(NotFittedError):
        clone(model).gibbs(X)


# ---- Files and imports


def test_a_saved_model(tmp_path):
    model = small(alpha=np.float32(0.5), penalty="l2", random_state=np.random.RandomState(0)).fit(X, X_val=X)
    model.feature_names_in_ = np.array([f"x{at}" for at in range(64)], object)
    model.save(tmp_path / "model")
    loaded = RBM.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params() | {"random_state": None}
    assert loaded.history_ == model.history_
    for name in (*LEARNED, "h_samples_", "feature_names_in_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    assert RBM.load(tmp_path / "model", like=np.zeros(1, "float32")).components_.dtype == "float32"


def test_bad_files(tmp_path):
    path = tmp_path / "model.npz"
    small().fit(X).save(path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    with pytest.raises(px.InputError, match="class RBM, not RecurrentTemporalRBM"):
        RecurrentTemporalRBM.load(path)
    with pytest.raises(px.InputError, match="like must be an array"):
        RBM.load(path, like="torch")
    newer = json.dumps(json.loads(str(arrays["header"])) | {"format": 2})
    damage = [
        ("has format 2", lambda: np.savez(path, **arrays | {"header": newer})),
        ("intercept_hidden_", lambda: np.savez(path, **arrays | {"intercept_hidden_": np.zeros(1)})),
        ("allow_pickle", lambda: np.savez(path, **arrays | {"components_": np.array([None])})),
        ("not a saved model", lambda: np.savez(path, x=X)),
        ("not a saved model", lambda: path.write_bytes(whole[: len(whole) // 2])),
        ("not a saved model", lambda: path.write_bytes(b"")),
    ]
    for message, write in damage:
        write()
        with pytest.raises(px.InputError, match=message):
            RBM.load(path)


def test_damage_to_any_byte_gives_the_same_model_or_a_clear_error(tmp_path):
    path, model = tmp_path / "model.npz", RBM(2, n_iter=1).fit(np.eye(3))
    model.save(path)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in [*range(whole.index(b"PK\1\2"), len(whole)), *rng.integers(0, len(whole), 100)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            np.testing.assert_array_equal(RBM.load(path).transform(np.eye(3)), model.transform(np.eye(3)))
        except px.InputError:
            refused += 1
    assert refused > 100


def test_a_failed_save_leaves_the_file_that_was_there(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    path, model = tmp_path / "model.npz", small().fit(X)
    model.save(path)
    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        small().fit(1 - X).save(path)
    np.testing.assert_array_equal(RBM.load(path).components_, model.components_)
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_files_permissions_and_a_link_to_it(tmp_path):
    path, link, model = tmp_path / "model.npz", tmp_path / "latest.npz", small().fit(X)
    path.touch(0o600)
    link.symlink_to(path)
    model.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    np.testing.assert_array_equal(RBM.load(path).components_, model.components_)


def test_without_scikit_learn():
    code = """
import sys
import pararnn_xp
assert "pararnn_xp.rbm" not in sys.modules and "sklearn" not in sys.modules
sys.modules["sklearn"] = None
from pararnn_xp_conformance import run
print({(row["reference"].status, row["reference"].reason) for row in run(["reference"], ["rbm."]).outcomes.values()})
"""
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert shown == "{('skipped', 'pararnn_xp.rbm needs scikit-learn and tqdm. The extra `rbm` installs them.')}\n"
