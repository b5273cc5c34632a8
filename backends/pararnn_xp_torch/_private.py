"""All that this backend uses of torch's private interfaces. `tests/test_private_interfaces.py` fails if one moves."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HigherOrderOperator = torch._ops.HigherOrderOperator
assert_when_run = torch._assert_async
set_forward_mode = forward_ad._set_fwd_grad_enabled
version = operator.attrgetter("_version")  # Of a tensor. It grows with each write in place.
present_size = operator.attrgetter("node.hint")  # Of a symbolic size. Unlike `int(size)`, it adds no guard.

# ---- Transforms and modes


def is_transforming() -> bool:
    """Whether `torch.func` or forward mode is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recording() -> bool:
    """Whether a transform, a mode, a tracer or a profiler would see an operator that is called now."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return bool(modes) or is_transforming() or torch._C._is_tracing() or torch._C._autograd._profiler_enabled()


@contextmanager
def outside_transforms() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


def _is_batched(value: Any) -> bool:
    return value is not None and torch._C._functorch.is_legacy_batchedtensor(value)


def unbatched(rule: Callable[[Sequence[Any]], list[Any]], seeds: Sequence[Any]) -> list[Any]:
    """`rule(seeds)`. `is_grads_batched` maps over them with an older `vmap`, which this trades for `torch.vmap`."""
    batched = [at for at, seed in enumerate(seeds) if _is_batched(seed)]
    if not batched:
        return rule(seeds)
    # At a level that a tensor is not batched at, it comes back with a new axis of the size given, which is zero.
    level = next(level for level in count(1) if len(torch._remove_batch_dim(seeds[batched[0]], level, 0, 0)))
    opened = {at: torch._remove_batch_dim(seeds[at], level, 0, 0) for at in batched}
    results: list[Any] = []

    def one(rows: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        results[:] = unbatched(rule, [rows.get(at, seed) for at, seed in enumerate(seeds)])
        return [result for result in results if result is not None]

    mapped = iter(torch.vmap(one)({at: rows for at, rows in opened.items() if len(rows)}))
    return [None if result is None else torch._add_batch_dim(next(mapped), 0, level) for result in results]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def tensors_in(values: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(values)))


class EffectFinder(TorchDispatchMode):
    """Notes an operation that is random, or that writes to a tensor."""

    found: str | None = None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.found = f"it draws random numbers in {operation}"
        elif operation._schema.is_mutable:
            self.found = self.found or f"it changes a tensor in place, in {operation}"
        return operation(*args, **(kwargs or {}))


# ---- Dynamo, which is imported only while a caller is compiled


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def example_value(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_tracer(variable: Any) -> bool:
    return variable.python_type().__module__.startswith("pararnn_xp.")


def _matmul(self: Any, translator: Any, left: Any, right: Any) -> Any:
    for owner, other, method in ((left, right, "__matmul__"), (right, left, "__rmatmul__")):
        if _is_tracer(owner):
            return owner.call_method(translator, method, [other], {})
    return None


def _invert(self: Any, translator: Any, operand: Any) -> Any:
    return operand.call_method(translator, "__invert__", [], {}) if _is_tracer(operand) else None


def prepare_dynamo(uncut: Sequence[Any]) -> None:
    """Lets Dynamo read the tracer, and keeps it from cutting these functions."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP, BuiltinVariable

    for function in uncut:  # Dynamo still inlines it. But after a graph break inside, it runs as it is.
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    # Dynamo applies `@` and `~` to tensors but not to other objects. These handlers act on tracers alone.
    for name, handler in {"matmul": _matmul, "imatmul": _matmul, "invert": _invert}.items():
        if not hasattr(BuiltinVariable, f"call_{name}"):
            setattr(BuiltinVariable, f"call_{name}", handler)
    # For `tracer @ tensor` it swaps the operands, and without these it would not reflect the product.
    for product in (operator.matmul, operator.imatmul):
        BUILTIN_TO_TENSOR_RFN_MAP.setdefault(product, torch.Tensor.__rmatmul__)


class StepScope:
    """What Dynamo meets while it reads a step.

    Dynamo stamps each object with the scope that it was made in. The step gets a scope of its own, so a change to
    an object of any other scope is an effect.
    """

    def __init__(self) -> None:
        from torch._dynamo import current_scope_id
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self.output = output = InstructionTranslator.current_tx().output
        self.nodes, self.codes = len(output.graph.nodes), len(output.tracing_context.traced_code)
        self.draws = len(output.random_calls)
        self.effect: str | None = None
        self.open = ExitStack()
        self.open.enter_context(current_scope_id.enter_new_scope())
        self.scope = current_scope_id.current_scope_id()
        for name in ("mutation", "store_attr"):
            setattr(output.side_effects, name, partial(self._change, getattr(output.side_effects, name)))
            self.open.callback(delattr, output.side_effects, name)
        output.add_cleanup_hook(self.open.close)

    def _change(self, original: Callable[..., Any], item: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(item.mutation_type, "scope", self.scope) != self.scope:
            self.effect = "it changes a variable outside itself"
        return original(item, *args, **kwargs)

    def close(self) -> tuple[list[torch.fx.Node], list[Any], Any]:
        """The nodes and the code that Dynamo has read since the scope began, and the mode of its fake tensors."""
        self.open.close()
        output = self.output
        if len(output.random_calls) > self.draws:
            self.effect = self.effect or "it draws random numbers"
        codes = output.tracing_context.traced_code[self.codes :]
        return list(output.graph.nodes)[self.nodes :], codes, output.fake_mode
