"""Under `torch.compile`, Dynamo reads the tracer as ordinary Python. This is what that needs."""

import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pararnn_xp.plugin import COMPILED_WHOLE, StandIn, Tracer, compile_time_constant, is_library, plan_trace, usage

CUSTOM = "it uses the custom autograd function {}"


def _matmul(self: Any, translator: Any, left: Any, right: Any) -> Any:
    for owner, other, method in ((left, right, "__matmul__"), (right, left, "__rmatmul__")):
        if owner.python_type() in (StandIn, Tracer):
            return owner.call_method(translator, method, [other], {})
    return None


def _invert(self: Any, translator: Any, operand: Any) -> Any:
    is_ours = operand.python_type() in (StandIn, Tracer)
    return operand.call_method(translator, "__invert__", [], {}) if is_ours else None


def prepare(entry: Callable[..., Any]) -> bool:
    """Runs while a caller is compiled, so that eager programs never import Dynamo."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP, BuiltinVariable

    for function in COMPILED_WHOLE:  # Dynamo still inlines it. But after a graph break inside, it runs as it is.
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    torch.compiler.allow_in_graph(entry)
    # Dynamo applies `@` and `~` to tensors but not to other objects. These handlers act on tracers alone.
    for name, handler in {"matmul": _matmul, "imatmul": _matmul, "invert": _invert}.items():
        if not hasattr(BuiltinVariable, f"call_{name}"):
            setattr(BuiltinVariable, f"call_{name}", handler)
    # For `tracer @ tensor` it swaps the operands, and without these it would not reflect the product.
    for product in (operator.matmul, operator.imatmul):
        BUILTIN_TO_TENSOR_RFN_MAP.setdefault(product, torch.Tensor.__rmatmul__)
    return True


class _Operations(TorchDispatchMode):
    """Notes an operation that is random, or that writes to a tensor."""

    found: str | None = None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.found = f"it draws random numbers in {operation}"
        elif operation._schema.is_mutable:
            self.found = self.found or f"it changes a tensor in place, in {operation}"
        return operation(*args, **(kwargs or {}))


def _subclasses(kind: Any) -> list[Any]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]


def _example(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


class _Watch:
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

    def findings(self) -> tuple[str | None, str | None]:
        self.open.close()
        nodes = list(self.output.graph.nodes)[self.nodes :]
        codes = self.output.tracing_context.traced_code[self.codes :]
        forwards = {getattr(kind.forward, "__code__", None): kind for kind in _subclasses(torch.autograd.Function)}
        custom = [CUSTOM.format(forwards[code].__name__) for code in codes if code in forwards]
        own = [code for code in codes if not is_library(getattr(inspect.getmodule(code), "__name__", None))]
        tests = [f"{code.co_qualname} tests the type of an array" for code in own if usage(code).tests_for_arrays]
        draws = "it draws random numbers" if len(self.output.random_calls) > self.draws else None
        return self.effect or draws or self._replayed(nodes) or next(iter(tests), None), next(iter(custom), None)

    def _replayed(self, nodes: Sequence[torch.fx.Node]) -> str | None:
        """What the step computes from real tensors, such as those that it closes over, runs again on fake ones."""
        for node in nodes:
            if node.op in ("call_function", "call_method") and torch.is_tensor(_example(node)):
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), _example)
                function = node.target if callable(node.target) else getattr(torch.Tensor, node.target)
                if isinstance(function, torch._ops.HigherOrderOperator):
                    continue
                with self.output.fake_mode, _Operations() as operations:
                    function(*args, **kwargs)
                if operations.found:
                    return operations.found
        return None


_watching = threading.local()


@compile_time_constant
def begin_step() -> bool:
    _watching.watch = _Watch()
    return True


@compile_time_constant
def end_step() -> tuple[str | None, str | None]:
    return vars(_watching).pop("watch").findings()


def _present(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_present, value))
    return value.node.hint if isinstance(value, torch.SymInt) else value


def symbolic_plan(trace: Any, leaves: Sequence[Any]) -> Any:
    """Plans for the present sizes, and pins only those that the plan depends on: not the batch, nor the length."""
    plan = plan_trace(*_present(trace))
    for source in plan.sources:
        shape = getattr(leaves[source.leaf], "shape", ())
        for size in shape if source.order is not None else shape[len(shape) - len(source.features) :]:
            int(size)  # This is what adds a guard.
    return plan
