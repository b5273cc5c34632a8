"""Each use of another library's private interface. If one of these fails after an upgrade, mend the file it names."""

from contextlib import suppress

import jax
import numpy as np
import pytest
import torch
from llvmlite import binding
from pararnn_xp_jax import _private as of_jax
from pararnn_xp_numpy import _memory, _walker
from pararnn_xp_torch import _private as of_torch
from torch.fx.experimental.proxy_tensor import make_fx

from pararnn_xp.plugin import compile_time_constant

X = torch.ones(3)


def test_numpy_keeps_an_arrays_address_after_its_header():
    array = np.ones((4, 5))[1:, ::-2]
    assert _memory.address_of(array) == array.ctypes.data


def test_numba_gives_code_that_needs_nothing_of_numba():
    module = binding.parse_assembly(_walker.sweep_ir())
    assert len(list(module.get_function("sweep").arguments)) == 9
    assert all(each.name.startswith("llvm.") for each in module.functions if each.is_declaration)


def test_llvmlite_has_the_lock_that_a_fork_takes():
    with binding.ffi.lib._lock:
        assert binding.get_process_triple()


WATCHERS = {
    "vmap": lambda f: torch.vmap(f)(X),
    "forward mode": lambda f: torch.func.jvp(f, (X,), (X,)),
    "make_fx": lambda f: make_fx(f)(X),
    "jit": lambda f: torch.jit.trace(f, X, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", WATCHERS)
def test_torch_shows_what_is_watching(name):
    seen = []
    WATCHERS[name](lambda x: seen.append((of_torch.is_recording(), of_torch.is_transforming())) or x + 1)
    assert seen == [(True, name in ("vmap", "forward mode"))] and not of_torch.is_recording()


def test_torch_counts_writes_lists_hooks_and_asserts():
    x, module = X.clone(), torch.nn.Linear(1, 1)
    assert of_torch.version(x) < of_torch.version(x.add_(1)) and not of_torch.has_backward_hooks(module)
    module.register_full_backward_pre_hook(print)
    assert of_torch.has_backward_hooks(module) and of_torch.tensors_in({"a": (1, x)}) == [x]
    with pytest.raises(RuntimeError, match="so"):
        of_torch.assert_when_run(x[0] < 0, "so")


@pytest.mark.parametrize(("effect", "word"), [(torch.rand_like, "random"), (torch.Tensor.neg_, "in place")])
def test_torch_tags_its_operations(effect, word):
    with of_torch.EffectFinder() as effects:
        with of_torch.outside_transforms():
            effect(X.clone())
        assert effects.found is None
        effect(X.clone())
    assert word in effects.found


def test_torchs_older_vmap_can_be_opened():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, seed: of_torch.unbatched(lambda seeds: [2 * seeds[0]], [seed])[0])

    x = X.clone().requires_grad_()
    assert torch.equal(
        torch.autograd.grad(Doubled.apply(x), x, torch.eye(3), is_grads_batched=True)[0], 2 * torch.eye(3)
    )


def test_dynamo_shows_what_it_reads():
    scopes, outside = [], []

    @compile_time_constant
    def begin():
        of_torch.prepare_dynamo([])
        return scopes.append(of_torch.StepScope())

    @compile_time_constant
    def end():
        return scopes.append(scopes[-1].close())

    def step(x, has_effect):
        if has_effect:
            outside.append(1)
        return x.sin()

    def function(x, has_effect):
        begin()
        x = step(x, has_effect)
        end()
        return x

    compiled = torch.compile(function, fullgraph=True, backend="eager", dynamic=True)
    compiled(X, False)
    scope, (nodes, codes, _) = scopes
    assert scope.effect is None and step.__code__ in codes
    assert of_torch.present_size(of_torch.example_value(nodes[-1]).shape[0]) == 3
    with suppress(torch._dynamo.exc.Unsupported):
        compiled(X, True)
    assert "outside itself" in scopes[2].effect


def test_jax_says_whose_a_custom_derivative_is():
    mine = [jax.custom_jvp(function) for function in (lambda x: x, jax.numpy.floor, jax.numpy.floor)]
    for function in mine[:2]:
        function.defjvps(lambda tangent, *_: tangent)
    mine[2].defjvp(lambda values, tangents: (values[0], tangents[0]))
    equations = [jax.make_jaxpr(function)(1.0).eqns[0] for function in (jax.nn.relu, *mine)]
    assert list(map(of_jax.is_jaxs_own, equations)) == [True, False, False, False]


def test_jax_lowers_with_devices_and_takes_a_callback():
    primitive = jax.extend.core.Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)
    of_jax.lower_with_devices(primitive)

    def fill(context, x, out):
        np.asarray(out)[...] = np.asarray(x) + 1
        return ()

    def lower(context, x):
        module = context.module_context
        assert len(module.axis_context.device_assignment) == 1 and not of_jax.has_several_devices(module)
        call = of_jax.add_buffer_callback(module, fill, "cpu")
        return jax.interpreters.mlir.lower_fun(lambda x: call([jax.ShapeDtypeStruct(x.shape, x.dtype)], x))(context, x)

    jax.interpreters.mlir.register_lowering(primitive, lower)
    assert jax.jit(primitive.bind)(jax.device_put(np.ones(2, "float32"), jax.devices("cpu")[0])).tolist() == [2, 2]
