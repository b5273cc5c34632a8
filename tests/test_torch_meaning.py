"""torch steps that control their gradient, or have effects, eager and compiled."""

import copy
import io
import random

import pytest
import torch
from pararnn_xp_conformance.checks.meaning import own_loop
from pararnn_xp_torch.nn import Recurrent
from torch import nn

import pararnn_xp as px


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return torch.round(value)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


class Clip(torch.autograd.Function):
    """It does nothing to its argument, so a stand-in cannot tell that it was called."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value):
        return value

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.clamp(-1, 1)


def under_no_grad(h, x):
    with torch.no_grad():
        reset = 0.5 * h
    return h + x - reset


def tensor_hook(h, x):
    h = 1 * h
    if h.requires_grad:
        h.register_hook(lambda cotangent: cotangent.clamp(-1, 1))
    return h + x


def module_hook():
    module = nn.Identity()
    module.register_full_backward_hook(lambda _, given, __: tuple(x if x is None else x.clamp(-1, 1) for x in given))
    return lambda h, x: module(h) + x


# Each has the part of the solution whose sum is the loss, and the gradient of the inputs.
CONTROLS = {
    "straight-through": (lambda h, x: Round.apply(0.5 * h + x), "final", [0.25, 0.5, 1]),
    "no_grad": (under_no_grad, "final", [1, 1, 1]),
    "detach": (lambda h, x: h + x - 0.5 * h.detach(), "final", [1, 1, 1]),
    "data": (lambda h, x: h + x - 0.5 * h.data, "final", [1, 1, 1]),
    "clipping": (lambda h, x: Clip.apply(h) + x, "states", [2, 2, 2, 2, 1]),
    "clipping, untraceable": (lambda h, x: Clip.apply(h).clone() + x, "states", [2, 2, 2, 2, 1]),
    "a tensor's hook": (tensor_hook, "states", [2, 2, 2, 2, 1]),
    "a module's hook": (module_hook(), "states", [2, 2, 2, 2, 1]),
}


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def gradient(name, transform, wrap=lambda step: step, method="auto"):
    step, part, want = CONTROLS[name]
    xs, step = torch.ones(len(want), 1, requires_grad=True), wrap(step)
    loss = transform(lambda xs: getattr(px.solve(step, torch.zeros(1), xs, method=method), part).sum())(xs)
    return torch.autograd.grad(loss, xs)[0].ravel().tolist(), want


@pytest.mark.parametrize("method", ["auto", "sequential", "shooting", "newton", "quasi", "elk"])
@pytest.mark.parametrize("name", CONTROLS)
def test_gradient_controls(name, method):
    for wrap in (lambda step: step, px.Cell):
        got, want = gradient(name, lambda function: function, wrap, method)
        assert got == want


@pytest.mark.parametrize("name", CONTROLS)
def test_gradient_controls_when_compiled(name):
    got, want = gradient(name, compiled)
    assert got == want


def test_a_custom_function_under_torch_func():
    found = torch.func.grad(lambda xs: px.solve(CONTROLS["clipping"][0], torch.zeros(1), xs).states.sum())
    assert found(torch.ones(5, 1)).ravel().tolist() == [2, 2, 2, 2, 1]


def test_a_closed_over_weight_is_clipped_at_each_step():
    weight, xs = torch.ones(1, requires_grad=True), torch.full((4, 1), 3.0)

    def hooked(h, x):
        (own := 1 * weight).register_hook(lambda cotangent: cotangent.clamp(-1, 1))
        return h + own * x

    for step in (lambda h, x: h + Clip.apply(weight) * x, hooked):
        assert torch.autograd.grad(px.solve(step, torch.zeros(1), xs).final, weight)[0] == 4


@pytest.mark.parametrize("name", ["straight-through", "no_grad"])
def test_without_a_gradient_such_a_step_keeps_its_kernel(name):
    step, args = CONTROLS[name][0], (torch.zeros(1), torch.ones(3, 1))
    assert px.explain(step, *args).kernel
    function = compiled(lambda *args: px.solve(step, *args).states, fullgraph=True)
    torch.testing.assert_close(function(*args), own_loop(step, *args))


def test_a_cell_that_was_first_traced_without_gradients():
    weight, args = torch.zeros(4, requires_grad=True), (torch.zeros(4), torch.ones(2, 4))
    cell = px.Cell(lambda h, x: torch.sigmoid(weight) * h + x)
    with torch.no_grad():
        assert px.solve(cell, *args).final[0] == 1.5
        weight += 100
        assert px.solve(cell, *args).final[0] == 2
    with pytest.raises(px.TraceError, match="params"):
        px.solve(cell, *args)


def test_a_cell_follows_its_modules_mode():
    dropout, args = nn.Dropout(0.5).eval(), (torch.zeros(40), torch.ones(3, 40))
    cell = px.Cell(lambda h, x: h + x * dropout(torch.ones(40)))
    assert px.solve(cell, *args).final.tolist() == [3] * 40
    dropout.train()
    with pytest.raises(px.TraceError, match="random"):
        px.solve(cell, *args)


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_an_unused_nan_in_the_state_spoils_no_gradient(method):
    value = torch.ones(1, requires_grad=True)
    final = px.solve(lambda c, x: (0.5 * c[0], torch.rsqrt(-c[0])), (value, value), None, steps=3, method=method).final
    assert torch.autograd.grad(final[0], value)[0] == 0.125


TRANSFORMS = pytest.mark.parametrize("transform", [lambda function: function, compiled], ids=["eager", "compiled"])


@TRANSFORMS
@pytest.mark.parametrize("method", ["auto", "newton"])
def test_batch_norm_is_updated_once_for_each_step(transform, method):
    torch.manual_seed(0)
    ours, h0, xs = nn.BatchNorm1d(4), torch.zeros(8, 4), torch.randn(8, 10, 4)
    theirs = copy.deepcopy(ours)
    got = transform(lambda xs: px.solve(lambda h, x: torch.tanh(ours(h + x)), h0, xs, method=method).states)(xs)
    torch.testing.assert_close(got, own_loop(lambda h, x: torch.tanh(theirs(h + x)), h0, xs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class Logs(nn.Module):
    def forward(self, x, h):
        self.gate = torch.sigmoid(x + h)
        return self.gate * h + x


@TRANSFORMS
def test_a_module_that_keeps_a_value_holds_the_last_one(transform):
    layer, xs = Recurrent(Logs(), 2), torch.randn(3, 5, 2)
    states, _ = transform(layer)(xs)
    torch.testing.assert_close(layer.cell.gate, torch.sigmoid(xs[:, -1] + states[:, -2]))
    torch.save(layer, io.BytesIO())


def _counter():
    count = 0

    def step(h, x):
        nonlocal count
        count += 1
        return h + count * x

    return step


def _buffer():
    gain = torch.ones(2)
    return lambda h, x: h + gain.mul_(0.5) * x


def _through_data():
    gain = nn.Parameter(torch.ones(2))
    return lambda h, x: (gain.data.mul_(0.5), h + gain * x)[1]


def _list():
    seen = []
    return lambda h, x: (seen.append(1), h + len(seen) * x)[1]


def _accumulator():
    def step(h, x):
        total = alias = torch.zeros(2)
        total += h + x
        return alias

    return step


def _views():
    def step(h, x):
        speed = h[..., 1:]
        speed += x[..., :1]
        return h

    return step


def _alias():
    def step(h, x):
        new = alias = h + x
        alias *= 0.5
        return new

    return step


def _type_test():
    return lambda h, x: h + (x if isinstance(x, torch.Tensor) else 0) + (x if torch.is_tensor(h) else 0)


@TRANSFORMS
@pytest.mark.parametrize("make", [_counter, _buffer, _through_data, _list, _accumulator, _views, _alias, _type_test])
def test_effects_and_aliases(make, transform):
    step, args = make(), (torch.zeros(2), torch.ones(6, 2))
    got = transform(lambda *args: px.solve(step, *args).states)(*args)
    torch.testing.assert_close(got, own_loop(make(), *args), rtol=0, atol=0)


@pytest.mark.parametrize("make", [_counter, _list])
def test_state_that_is_made_inside_the_compiled_function(make):
    args = torch.zeros(2), torch.ones(6, 2)
    torch.testing.assert_close(compiled(lambda *args: px.solve(make(), *args).states)(*args), own_loop(make(), *args))


def test_fullgraph_names_what_stands_in_the_way():
    step = _buffer()
    with pytest.raises(Exception, match="changes a tensor in place"):
        compiled(lambda *args: px.solve(step, *args).states, fullgraph=True)(torch.zeros(2), torch.ones(6, 2))


GENERATOR = torch.Generator().manual_seed(0)


@TRANSFORMS
@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: h + x * (torch.rand(2) < 0.99),
        lambda h, x: h + x * torch.empty(2).bernoulli_(0.99, generator=GENERATOR),
        lambda h, x: h + x * (random.random() < 0.99),
        lambda h, x: h + nn.functional.dropout(x, 0.01),
    ],
)
def test_a_biased_coin_is_refused(step, transform):
    torch.manual_seed(0), random.seed(0)
    with pytest.raises(px.TraceError, match="random"):
        transform(lambda *args: px.solve(step, *args).states)(torch.zeros(2), torch.ones(2000, 2))


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (h + x).squeeze(-1),
        lambda h, x: x + nn.functional.linear(h, torch.ones(4).double() / 8)[..., None],
        lambda h, x: 0.1 * h.sum(()) + x,
        lambda h, x: torch.sign(torch.log(x)) + h,
        lambda h, x: nn.functional.softplus(21 + x) - h,
    ],
)
def test_spellings_that_differ_from_the_standards(step):
    args = torch.zeros(3, 4).double(), torch.linspace(-1, 1, 60).reshape(3, 5, 4).double()
    torch.testing.assert_close(px.solve(step, *args).states, own_loop(step, *args), rtol=0, atol=1e-13)


def test_a_step_that_switches_autocast_off():
    weights, args = torch.randn(16, 16), (torch.zeros(16), torch.randn(9, 16))

    def step(h, x):
        with torch.autocast("cpu", enabled=False):
            return 0.5 * h + x @ weights

    with torch.autocast("cpu"):
        torch.testing.assert_close(px.solve(step, *args).states, own_loop(step, *args))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobians_and_hessians(strategy):
    def function(xs):
        return px.solve(lambda h, x: torch.tanh(0.5 * h + x), torch.zeros(2), xs).states

    xs, functional = torch.randn(3, 2), torch.autograd.functional
    got = functional.jacobian(function, xs, vectorize=True, strategy=strategy)
    torch.testing.assert_close(got, functional.jacobian(function, xs))
    loss = lambda xs: function(xs).square().sum()  # noqa: E731
    got = functional.hessian(loss, xs, vectorize=True, outer_jacobian_strategy=strategy)
    torch.testing.assert_close(got, functional.hessian(loss, xs))
