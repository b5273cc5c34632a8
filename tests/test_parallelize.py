"""`parallelize` must never break a model that worked. Each test does one thing to torch's layer and to ours."""

import copy
import io
import pickle
import re

import onnxruntime
import pararnn_xp_torch
import pytest
import torch
from pararnn_xp_torch import parallelize, unparallelize
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.utils._pytree import tree_leaves, tree_map_only

NAMES = ["GRU", "LSTM", "RNN"]
every_layer = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


def solving(model):
    """A parallelized copy that uses the solver at any shape."""
    model = parallelize(copy.deepcopy(model))
    for module in model.modules():
        module.method = "sequential"
    return model


class Net(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = getattr(nn, name)(3, 8, batch_first=True, **options), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def tensors(results):
    return [leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def layout(tensor):
    return tensor.dtype, [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


# ---- torch's own samples


def entry(name):
    return next(info for info in module_db if info.module_cls is getattr(nn, name))


def samples(name, dtype, training):
    info = entry(name)
    torch.manual_seed(0)
    for sample in info.module_inputs_func(info, "cpu", dtype, True, training, with_packed_sequence=True):
        layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        yield layer.to(dtype).train(training), sample.forward_input.args, sample.reference_fn


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("training", [False, True])
def test_module_db_values_gradients_layouts_and_pickles(name, dtype, training):
    def spread(tensor):
        return tensor.repeat_interleave(2, -1)[..., ::2] if tensor.is_floating_point() else tensor

    for theirs, args, reference in samples(name, dtype, training):
        ours = solving(theirs)
        got, want = ours(*args), theirs(*args)
        torch.testing.assert_close(got, want)
        assert list(map(layout, tensors(got))) == list(map(layout, tensors(want))) and repr(ours) == repr(theirs)
        if not isinstance(args[0], PackedSequence):
            torch.testing.assert_close(got, reference(ours, *args))
            torch.testing.assert_close(ours(*tree_map_only(torch.Tensor, spread, args)), want)
        torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(*args), want)
        gradients = [
            torch.autograd.grad(
                sum(each.sin().sum() for each in tensors(results)), [*layer.parameters(), *tensors(args)]
            )
            for layer, results in ((ours, got), (theirs, want))
        ]
        torch.testing.assert_close(*gradients)
        own = gradients[0][: len(list(ours.parameters()))]
        assert all(each.is_contiguous() for each in own) and len({each.data_ptr() for each in own}) == len(own)


@every_layer
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_module_db_gradcheck_with_batched_gradients(name, check):
    plain = [each for each in samples(name, torch.float64, True) if not isinstance(each[1][0], PackedSequence)]
    for theirs, (input, *hx), _ in plain[-1:] + plain[:1] * (check is torch.autograd.gradcheck):
        ours, names = solving(theirs), [name for name, _ in theirs.named_parameters()]

        def function(input, *weights, ours=ours, names=names, hx=hx):
            return tuple(
                tensors(torch.func.functional_call(ours, dict(zip(names, weights, strict=True)), (input, *hx)))
            )

        assert check(function, (input, *ours.parameters()), check_batched_grad=True, fast_mode=True)


@every_layer
def test_module_db_errors(name):
    info, kind = entry(name), getattr(pararnn_xp_torch.nn, name)
    for case in info.module_error_inputs_func(info, "cpu", torch.float32, False, True):
        made, given = case.module_error_input.constructor_input, case.module_error_input.forward_input
        with pytest.raises(case.error_type, match=case.error_regex):
            layer = kind(*made.args, **made.kwargs)
            assert case.error_on == ModuleErrorEnum.FORWARD_ERROR
            solving(layer)(*given.args, **given.kwargs)


# ---- Tools


def _exported(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def _through_onnx(model, x, dynamo):
    if dynamo:
        data = torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        data = file.getvalue()
    session = onnxruntime.InferenceSession(data)
    return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def _saved_script(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "script": _saved_script,
    "trace": torch.jit.trace,
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": _exported,
    "onnx": lambda model, x: _through_onnx(model, x, True),
    "onnx by tracing": lambda model, x: _through_onnx(model, x, False),
}


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_that_record_a_model(tool, name):
    theirs, (x, other) = Net(name).eval(), torch.randn(2, 2, 6, 3)
    ours = solving(theirs)
    torch.testing.assert_close(TOOLS[tool](ours, x)(other), theirs(other))
    torch.testing.assert_close(ours(other), theirs(other))


def test_unparallelize_lets_torch_quantize():
    theirs, x = Net("LSTM"), torch.randn(2, 6, 3)
    ours = solving(theirs)
    assert unparallelize(ours) is ours and type(ours.rnn) is nn.LSTM
    got, want = (torch.ao.quantization.quantize_dynamic(model, {nn.LSTM}) for model in (ours, theirs))
    assert type(got.rnn) is not nn.LSTM and torch.equal(got(x), want(x))


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda layer, name: prune.l1_unstructured(layer, name, 9),
    ],
)
def test_a_layer_whose_weight_is_computed(change):
    theirs, ours, x = Net("GRU"), Net("GRU"), torch.randn(2, 100, 3)
    for model in (theirs, ours):
        torch.manual_seed(0)
        change(model.rnn, "weight_hh_l0")
    assert isinstance(parallelize(ours).rnn, pararnn_xp_torch.nn.GRU) and type(theirs.rnn).forward is nn.GRU.forward
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (ours, theirs)), rtol=1e-3, atol=1e-4
    )
    if parametrize.is_parametrized(ours.rnn):
        assert not isinstance(unparallelize(ours).rnn, pararnn_xp_torch.nn.GRU)
        assert (
            type(parametrize.remove_parametrizations(parallelize(ours).rnn, "weight_hh_l0")) is pararnn_xp_torch.nn.GRU
        )


# ---- Results


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize("shape", [(9, 3), (1, 9, 3), (4, 9, 3)])
@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"batch_first": True, "bidirectional": True}])
def test_the_results_have_torchs_strides_and_may_be_written_to(name, shape, options):
    theirs, x, found = getattr(nn, name)(3, 8, dtype=torch.float64, **options), torch.randn(shape).double(), []
    for layer in (solving(theirs), theirs):
        with torch.no_grad():
            layouts = list(map(layout, tensors(layer(x))))
        results = [each.relu_() for each in tensors(layer(x))]
        gradients = torch.autograd.grad(sum(each.sum() for each in results), list(layer.parameters()))
        found.append((layouts + list(map(layout, results)), gradients))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1])


@pytest.mark.parametrize(("name", "options"), [("GRU", {}), ("RNN", {}), ("LSTM", {"proj_size": 4})])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_autocasts_types(name, options, given):
    theirs, x = Net(name, **options).rnn, torch.randn(2, 9, 3).to(given)
    with torch.autocast("cpu"):
        for input in (x, x[0], pack_sequence(list(x))):
            torch.testing.assert_close(solving(theirs)(input), theirs(input), atol=0.05, rtol=0)


def test_a_seed_gives_torchs_dropout():
    theirs, x = Net("GRU", num_layers=2, dropout=0.5), torch.randn(2, 9, 3)
    torch.testing.assert_close(*[(torch.manual_seed(0), model(x))[1] for model in (solving(theirs), theirs)])


@pytest.mark.parametrize("steps", [5, 100])
def test_vmap_at_any_length(steps):
    theirs, x = Net("GRU"), torch.randn(4, steps, 3, requires_grad=True)
    ours = parallelize(copy.deepcopy(theirs))
    got = torch.vmap(torch.func.grad(lambda x: ours(x).sum()))(x)
    torch.testing.assert_close(got, torch.autograd.grad(theirs(x).sum(), x)[0])


X, H = torch.zeros(2, 9, 3), torch.zeros(1, 2, 8)
BAD = [
    *(
        (X, H[:, :1]),
        (X, H[0]),
        (X[0], H),
        (X, H.double()),
        (X, (H,)),
        (X, (H, H, H)),
        (X, [H, H[..., :4]]),
        (X, "zeros"),
    ),
    *((X.double(),), (X.half(),), (X.long(),), (X[..., :2],), (X[None],), (X[0, 0],), (X[:, :0],), (X.numpy(),)),
    (pack_sequence(list(X[..., :2])),),
]


@every_layer
def test_bad_input_gets_torchs_error(name):
    theirs = Net(name).rnn
    for args in BAD:
        try:
            theirs(*args)
        except Exception as error:
            with pytest.raises(type(error), match=re.escape(str(error)[:60])):
                solving(theirs)(*args)
