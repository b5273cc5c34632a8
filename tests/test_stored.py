"""What users stored with each release opens whole. A folder's `expected.npz` has inputs, and that release's outputs."""

import pickle

import numpy as np
import pytest
import torch
from pararnn_xp_torch import nn
from support import ROOT

from pararnn_xp.rbm import RBM, RecurrentTemporalRBM

pytestmark = [
    pytest.mark.parametrize("folder", sorted((ROOT / "tests/stored").iterdir()), ids=lambda folder: folder.name),
    pytest.mark.filterwarnings("ignore:Trying to unpickle estimator"),  # scikit-learn's, on any change of its version.
]


@pytest.mark.parametrize("name", ["rbm.npz", "rbm.pickle"])
def test_an_rbm(folder, name):
    path, expected = folder / name, np.load(folder / "expected.npz")
    model = RBM.load(path) if name == "rbm.npz" else pickle.loads(path.read_bytes())
    np.testing.assert_allclose(model.transform(expected["X"]), expected["rbm"], rtol=1e-6)
    before = model.components_.copy()
    assert not np.array_equal(model.partial_fit(expected["X"]).components_, before)


def test_a_recurrent_rbm(folder):
    model, expected = RecurrentTemporalRBM.load(folder / "recurrent_rbm.npz"), np.load(folder / "expected.npz")
    np.testing.assert_allclose(model.transform(expected["X"].reshape(4, 10, 12)), expected["recurrent_rbm"], rtol=1e-6)


def from_state_dict(path):
    layers = torch.nn.ModuleDict()
    layers["gru"] = nn.ParaGRU(4, 6, num_layers=2, batch_first=True, num_heads=2, recurrent_bound=0.9)
    layers["lstm"] = nn.ParaLSTM(4, 6, batch_first=True, bidirectional=True)
    layers["any"] = nn.Recurrent(torch.nn.GRUCell(4, 6), 6)
    layers["dense"] = nn.LSTM(4, 6, batch_first=True)
    layers.load_state_dict(torch.load(path))
    return layers


@pytest.mark.parametrize("name", ["layers.state.pt", "layers.whole.pt"])
def test_layers(folder, name):
    path, expected = folder / name, np.load(folder / "expected.npz")
    layers = from_state_dict(path) if name == "layers.state.pt" else torch.load(path, weights_only=False)
    assert list(layers) == ["gru", "lstm", "any", "dense"]
    for key, layer in layers.items():
        output = layer(torch.from_numpy(expected["x"]))[0]
        np.testing.assert_allclose(output.detach(), expected[key], atol=1e-6)
        assert all(each.isfinite().all() for each in torch.autograd.grad(output.sum(), list(layer.parameters())))
