"""What is particular to torch. The conformance suite has the rest."""

import operator

import pytest
import torch
from pararnn_xp_torch import _backend, _operator
from support import loop
from torch import func
from torch.utils.checkpoint import checkpoint

import pararnn_xp as px


def leaves(dtype=torch.float64, device="cpu", steps=6, features=2):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 3), (2, steps, features), (3,), (features, 9)]
    return [(torch.rand(shape, generator=generator, dtype=dtype) - 0.5).to(device).requires_grad_() for shape in shapes]


def gru(h, x, p):
    return px.cells.para_gru(h, x, {"a_z": p[0], "a_r": 2 * p[0], "a_n": p[0], "w": p[1]})


def untraceable(h, x, p):
    return torch.erf(gru(h, x, p))


def solved(step=gru, **options):
    return lambda h0, xs, *p: px.solve(step, h0, xs, p, **options).states


def looped(step=gru):
    return lambda h0, xs, *p: loop(step, h0, xs, p, torch.stack)


def value_and_gradients(function, args):
    states = function(*args)
    return [states, *torch.autograd.grad(states.double().square().sum(), args)]


@pytest.mark.parametrize("method", ["auto", "newton", px.Shooting(chunk=2)])
def test_gradcheck_and_gradgradcheck(method):
    def function(h0, xs, *p):
        return px.solve(gru, h0, xs, p, method=method, reverse=True, lengths=torch.tensor([4, 6]))[:2]

    assert torch.autograd.gradcheck(function, leaves(), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves(), check_fwd_over_rev=True, fast_mode=True)


def test_opcheck(monkeypatch):
    calls, call = [], _operator.call
    for module in (_operator, _backend):
        monkeypatch.setattr(module, "call", lambda job, values: calls.append((job, values)) or call(job, values))
    solved()(*leaves()).sum().backward()
    assert len(calls) == 2
    for job, values in calls:
        places = [at for at, value in enumerate(values) if not torch.is_tensor(value)]
        arrays = [value.detach() for value in values if torch.is_tensor(value)]
        args = (job.encode(), job.batch, job.steps, arrays, places, [values[at] for at in places])
        torch.library.opcheck(torch.ops.pararnn_xp.solve.default, args)


TRANSFORMS = {
    "hessian": func.hessian,
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev twice": lambda f: func.jacrev(func.jacrev(f)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "third order": lambda f: func.jacfwd(func.jacrev(func.jacfwd(f))),
    "vmap of grad": lambda f: lambda a: func.vmap(func.grad(f))(torch.stack([a, 2 * a])),
    "grad of vmap": lambda f: func.grad(lambda a: func.vmap(f)(torch.stack([a, 2 * a])).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_compose(name):
    h0, xs, a, w = (leaf.detach() for leaf in leaves())
    got, want = (
        TRANSFORMS[name](lambda a, f=f: f(h0, xs * a[0], a, w * a.sum()).square().sum())(a)
        for f in (solved(), looped())
    )
    assert want.abs().min() > 0
    torch.testing.assert_close(got, want)


def test_only_inputs_and_states_are_kept():
    xs, a = torch.randn(2, 500, 12, requires_grad=True), torch.rand(4, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        states = px.solve(px.cells.para_gru, torch.zeros(4), xs, dict.fromkeys(["a_z", "a_r", "a_n"], a)).states
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 4} == {xs.data_ptr(), states.data_ptr()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    args = leaves()
    checkpoint(solved(), *args, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close([arg.grad for arg in args], value_and_gradients(looped(), args)[1:])


def test_autocast_with_float32_weights():
    args = leaves(torch.float32, features=4)  # A thinner product is done in the kernel, in float32.
    with torch.autocast("cpu"):
        states = solved()(*args)
    got, want = [states, *torch.autograd.grad(states.square().sum(), args)], value_and_gradients(looped(), args)
    assert not torch.equal(got[0], solved()(*args))
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02)


def _with_operators(h0, xs, a, w):
    square = w.reshape(-1)[:9].reshape(3, 3)

    def step(h, x, p):
        positive, b = abs(h) + 1, a + 1
        operators = (operator.sub, operator.truediv, operator.pow, operator.mod, operator.lt, operator.mul)
        mixed = sum(0.1 * op(positive, b) + 0.2 * op(b, positive) for op in operators)
        mixed -= b
        return torch.where(
            ~(x[..., :1] > 0), torch.tanh(mixed + h @ square), torch.cat([x, h[..., :1]], dim=-1).sigmoid()
        )

    return step


def test_compile_reads_closures_operators_and_torchs_spellings():
    def function(*args):
        return px.solve(_with_operators(*args), *args[:2]).states

    args = leaves()
    assert px.explain(_with_operators(*args), *args[:2]).kernel
    want = value_and_gradients(lambda *args: loop(_with_operators(*args), *args[:2], stack=torch.stack), args)
    torch.testing.assert_close(value_and_gradients(function, args), want)
    torch.testing.assert_close(
        value_and_gradients(torch.compile(function, fullgraph=True, backend="aot_eager"), args), want
    )


def test_compile_with_inductor_serves_every_length_and_batch():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs)

    compiled = torch.compile(solved(), fullgraph=True, backend=backend)
    for batch, steps in [(4, 5), (5, 7), (6, 11), (7, 12)]:
        h0, _, *p = leaves()
        args = [h0[0].detach().requires_grad_(), torch.randn(batch, steps, 2).double().requires_grad_(), *p]
        torch.testing.assert_close(value_and_gradients(compiled, args), value_and_gradients(looped(), args))
    assert len(graphs) == 2


def test_compile_refuses_a_random_step():
    function = torch.compile(
        lambda xs: px.solve(lambda h, x, p: h + torch.rand(2), xs[0], xs).states, backend="aot_eager"
    )
    with pytest.raises(px.TraceError, match="random"):
        function(torch.ones(3, 2))


@pytest.mark.parametrize("method", ["auto", "newton", px.Shooting(chunk=2)])
def test_a_step_that_cannot_be_traced(method):
    assert "torch.erf" in str(px.explain(untraceable, *leaves()[:2], leaves()[2:]))
    args, function = leaves(), solved(untraceable, method=method)
    torch.testing.assert_close(value_and_gradients(function, args), value_and_gradients(looped(untraceable), args))
    args = tuple(arg.detach() for arg in args)
    torch.testing.assert_close(func.jvp(function, args, args), func.jvp(looped(untraceable), args, args))


def test_its_second_derivatives_are_right_or_raise():
    def hessian(function):
        h0, xs, a, w = (leaf.detach() for leaf in leaves())
        return torch.autograd.functional.hessian(lambda a: function(h0, xs, a, w).sum(), a)

    torch.testing.assert_close(hessian(solved(untraceable)), hessian(looped(untraceable)))
    with pytest.raises(px.BackendError, match="sequential"):
        hessian(solved(untraceable, method="newton"))


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_a_module_as_the_step(method):
    torch.manual_seed(0)
    module, (h0, xs, *_) = torch.nn.Bilinear(2, 3, 3).double(), leaves()

    def step(h, x, p):
        return module(x, h).tanh()

    assert px.explain(step, h0, xs).kernel is None
    got = value_and_gradients(lambda *_: px.solve(step, h0, xs, method=method).states, [xs, *module.parameters()])
    torch.testing.assert_close(got, value_and_gradients(lambda *_: looped(step)(h0, xs), [xs, *module.parameters()]))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell, torch.nn.RNNCell])
def test_torchs_own_cells_get_kernels(kind, bias):
    torch.manual_seed(0)
    cell, (h0, xs, *_) = kind(2, 3, bias).double(), leaves()

    def step(h, x, p):
        return cell(x, h) if kind is not torch.nn.LSTMCell else torch.cat(cell(x, h.chunk(2, -1)), -1)

    h0 = torch.cat([h0, -h0], -1) if kind is torch.nn.LSTMCell else h0
    assert px.explain(step, h0, xs).kernel
    got = value_and_gradients(lambda *_: px.solve(step, h0, xs).states, [xs, *cell.parameters()])
    torch.testing.assert_close(got, value_and_gradients(lambda *_: looped(step)(h0, xs), [xs, *cell.parameters()]))


def test_a_step_that_hides_its_mixing_of_the_batch_is_not_iterated():
    with pytest.raises(px.InputError, match="mixes"):
        solved(lambda h, x, p: torch.softmax(h, 0), method="newton")(*leaves())


def test_a_cell_refuses_to_capture_a_gradient():
    h0, xs, a, _ = leaves()
    with pytest.raises(px.TraceError, match="params"):
        px.solve(px.Cell(lambda h, x, p: a * h), h0, xs)


def test_a_device_without_kernels_runs_the_core():
    assert solved()(*leaves(device="meta")).shape == (2, 6, 3)
    assert px.explain(lambda h, x, p: h, *leaves(device="meta")[:2]).kernel is None


def test_linearize_runs_between_compiled_graphs():
    def function(h0, xs, a):
        return 2 * px.linearize(lambda h, x, p: torch.sin(p * h), h0, xs, a + 1, xs).jacobians

    h0, xs, a = torch.rand(3), torch.rand(5, 3), torch.rand(3)
    before = torch.cat([h0[None], xs[:-1]])
    got = torch.compile(function, backend="aot_eager")(h0, xs, a)
    torch.testing.assert_close(got, 2 * (a + 1) * torch.cos((a + 1) * before))
