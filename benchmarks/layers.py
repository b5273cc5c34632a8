"""The torch layers and the RBM, beside the modules that they stand in for."""

import copy
import json
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dense_peers
import numpy as np
import pararnn_xp_torch
import torch
from harness import Call, Case, unchecked
from interfaces import Torch
from pararnn_xp_torch.nn import ParaGRU, ParaLSTM, Recurrent
from problems import TOLERANCES, Shape, label, python_loop
from scipy.io import wavfile
from sklearn.neural_network import BernoulliRBM

from pararnn_xp.rbm import RBM, datasets

CUDNN_STEPS = 65_535  # It refuses more.


def _call(interface: Torch, run: Any, x: torch.Tensor, parameters: Sequence[torch.Tensor], backward: bool) -> Call:
    run = interface.prepared(run)
    if not backward:
        return torch.no_grad()(lambda: interface.finished(run(x)))
    return lambda: interface.finished(torch.autograd.grad(run(x).sum(), parameters))


def _in_pieces(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    if not x.is_cuda or x.shape[1] <= CUDNN_STEPS:
        return module(x)[0]
    outputs, state = [], None
    for piece in x.split(CUDNN_STEPS, 1):
        output, state = module(piece, state)
        outputs.append(output)
    return torch.cat(outputs, 1)


def dense_layer(
    kind: str,
    shape: Shape,
    interfaces: Sequence[Torch],
    dtype: str = "float32",
    backward: bool = False,
    gain: float = 1,
) -> Case:
    """A `parallelize`d "GRU", "LSTM" or "RNN", with as many inputs as units. A `gain` scales its recurrence."""
    torch.manual_seed(0)
    where = {"device": interfaces[0].device, "dtype": getattr(torch, dtype)}
    module, x = getattr(torch.nn, kind)(shape[2], shape[2], batch_first=True, **where), torch.randn(shape, **where)
    module.weight_hh_l0.data *= gain
    return _parallelized(label(f"`{kind}` {shape}", dtype, backward), module, x, interfaces, backward)


def _parallelized(
    name: str, theirs: torch.nn.RNNBase, x: torch.Tensor, interfaces: Sequence[Torch], backward: bool
) -> Case:
    plain, dtype = Torch(interfaces[0].device), str(x.dtype).removeprefix("torch.")
    ours, exact = pararnn_xp_torch.parallelize(copy.deepcopy(theirs)), copy.deepcopy(theirs)
    if "16" in dtype:
        exact.float()
    calls = {each.name: _call(each, lambda x: ours(x)[0], x, list(ours.parameters()), backward) for each in interfaces}
    cudnn, want = (
        _call(plain, partial(_in_pieces, module), x.to(module.weight_hh_l0.dtype), list(module.parameters()), backward)
        for module in (theirs, exact)
    )
    cudnn = unchecked(cudnn) if "16" in dtype else cudnn  # It sums in half precision, and can be far off.
    peers = {"cuDNN": cudnn} if x.is_cuda else dense_peers.on_a_cpu(theirs, x, backward)
    tolerance = max(TOLERANCES[dtype], 3e-3 * (backward and dtype == "float32"))  # torch sums its own in float32.
    return Case(name, calls, peers, want, 1, tolerance, plain.device)


def trained_layers(folder: Path | None, interface: Torch) -> Iterator[Case]:
    """Each of a folder's models, on its one sound. A model is a JSON file with a layer `rec` in its `state_dict`."""
    for path in sorted(folder.glob("*.json")) if folder else ():
        saved = json.loads(path.read_text("utf-8-sig"))["state_dict"]
        weights = {name[4:]: torch.tensor(value) for name, value in saved.items() if name.startswith("rec.")}
        (rows, width), inputs = weights["weight_hh_l0"].shape, weights["weight_ih_l0"].shape[1]
        module = {3: torch.nn.GRU, 4: torch.nn.LSTM}[rows // width](inputs, width, batch_first=True)
        module.load_state_dict(weights)
        (sound,) = (wavfile.read(each)[1] for each in folder.glob("*.wav"))
        x = torch.full((1, len(sound), inputs), 0.5)  # Any other inputs are knobs.
        x[0, :, 0] = torch.tensor(sound / (np.iinfo(sound.dtype).max if sound.dtype.kind == "i" else 1))
        name = f"`{module.mode}` {1, len(sound), width}, trained"
        yield _parallelized(name, module.to(interface.device), x.to(interface.device), [interface], False)


def _pararnn_torch(layer: ParaGRU | ParaLSTM) -> torch.nn.Module:
    """That package's layer, with the same weights."""
    import pararnn

    weight = layer.weight_hh_l0
    cell = getattr(pararnn, type(layer).__name__)(layer.input_size, layer.hidden_size, max_recurrent_norm=None)
    names = "a_z a_r a_n" if isinstance(layer, ParaGRU) else "a_f a_z a_o c_f c_o"
    projection = {"W_x.weight": layer.weight_ih_l0.flatten(0, 2), "W_x.bias": layer.bias_l0}
    cell.load_state_dict(dict(zip(names.split(), weight, strict=True)) | projection)
    return pararnn.ParaRNN(cell).to(weight.device, weight.dtype)


def diagonal_layer(
    kind: type, shape: Shape, interfaces: Sequence[Torch], dtype: str = "float32", backward: bool = False
) -> Case:
    """`ParaGRU` or `ParaLSTM`. Of its gradients, the input's is checked, and all are timed."""
    torch.manual_seed(0)
    plain, where = Torch(interfaces[0].device), {"device": interfaces[0].device, "dtype": getattr(torch, dtype)}
    layer, x = kind(shape[2], shape[2], batch_first=True, **where), torch.randn(shape, **where).requires_grad_()

    def call(interface: Torch, run: Any, module: torch.nn.Module = layer) -> Call:
        whole = _call(interface, run, x, [x, *module.parameters()], backward)
        return (lambda: whole()[0]) if backward else whole

    def loop(x: torch.Tensor) -> torch.Tensor:
        zeros = x.new_zeros(shape[::2], dtype=torch.promote_types(x.dtype, torch.float32))
        return python_loop(layer._cell, zeros if kind is ParaGRU else (zeros, zeros), *layer._operands(0, False, x), {})

    peers = {"a Python loop": call(plain, loop)} if shape[1] <= 4096 and plain.device == "cpu" else {}
    sequential = copy.deepcopy(layer)
    sequential.method = "sequential"
    want = peers.get("a Python loop") or call(plain, lambda x: sequential(x)[0], sequential)
    if find_spec("pararnn") and dtype == "float32":
        theirs = _pararnn_torch(layer)
        peers["pararnn-torch"] = call(plain, theirs, theirs)
    name = label(f"`{kind.__name__}` {shape}", dtype, backward)
    ours = {each.name: call(each, lambda x: layer(x)[0]) for each in interfaces}
    return Case(name, ours, peers, want, 1 if peers else None, TOLERANCES[dtype], plain.device)


def recurrent_layer(shape: Shape, interfaces: Sequence[Torch], dtype: str = "float32", backward: bool = False) -> Case:
    """`Recurrent` around torch's own `GRUCell`."""
    torch.manual_seed(0)
    plain, where = Torch(interfaces[0].device), {"device": interfaces[0].device, "dtype": getattr(torch, dtype)}
    layer, x = Recurrent(torch.nn.GRUCell(shape[2], shape[2], **where), shape[2]), torch.randn(shape, **where)

    def loop(x: torch.Tensor) -> torch.Tensor:
        return python_loop(lambda h, x, p: layer.cell(x, h), x.new_zeros(shape[::2]), x, None, {})

    ours = {each.name: _call(each, lambda x: layer(x)[0], x, list(layer.parameters()), backward) for each in interfaces}
    peer = _call(plain, loop, x, list(layer.parameters()), backward)
    name = label(f"`Recurrent(GRUCell)` {shape}", dtype, backward)
    return Case(name, ours, {"a Python loop": peer}, peer, device=plain.device)


def _shifted_letters(rows: int) -> np.ndarray:
    """Images with structure to learn, so that the result can be checked."""
    rng = np.random.default_rng(0)
    images = rng.choice(datasets.letters(size=28), rows).reshape(rows, 28, 28)
    shifts = rng.integers(-2, 3, (rows, 2))
    return np.stack([np.roll(image, shift, (0, 1)).ravel() for image, shift in zip(images, shifts, strict=True)])


def rbm(batch: int, interfaces: Sequence[Any], dtype: str = "float32") -> Case:
    """An epoch of PCD-1 on 5,120 images, 784 × 256. Each model must score about as well as the peer."""
    data = _shifted_letters(5120).astype(dtype)
    settings = {"batch_size": batch, "n_iter": 1, "learning_rate": 0.02, "random_state": 0}

    def fit(interface: Any, data: Any) -> list[Any]:
        model = RBM(256, **settings).fit(data)
        return interface.finished([model.components_, model.intercept_hidden_, model.intercept_visible_])

    ours = {each.name: partial(fit, each, each.array(data)) for each in interfaces}
    theirs = BernoulliRBM(256, **settings).fit(data)
    least = 1.05 * theirs.score_samples(data).mean()
    for name, call in ours.items():
        theirs.components_, theirs.intercept_hidden_, theirs.intercept_visible_ = (np.array(x.tolist()) for x in call())
        assert theirs.score_samples(data).mean() > least, f"The RBM has not learnt on {name}."
    name = label(f"`RBM`, batches of {batch}", dtype)
    peers = {"`BernoulliRBM`": lambda: BernoulliRBM(256, **settings).fit(data)}
    return Case(name, ours, peers, None, device=interfaces[0].device)
