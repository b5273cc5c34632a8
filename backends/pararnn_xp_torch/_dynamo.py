"""Under `torch.compile`, Dynamo reads the tracer as ordinary Python. This is what that needs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from . import _private

CUSTOM = "it uses the custom autograd function {}"
_reading = threading.local()


def begin_step(uncut: Sequence[Any]) -> None:
    _private.prepare_dynamo(uncut)
    _reading.scope = _private.StepScope()


def end_step() -> tuple[str | None, str | None, list[Any]]:
    scope = vars(_reading).pop("scope")
    nodes, codes, fake_mode = scope.close()
    forwards = {getattr(kind.forward, "__code__", None): kind for kind in _subclasses(torch.autograd.Function)}
    custom = (CUSTOM.format(forwards[code].__name__) for code in codes if code in forwards)
    return scope.effect or _effect_in(nodes, fake_mode), next(custom, None), codes


def _subclasses(kind: Any) -> list[Any]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]


def _effect_in(nodes: Sequence[torch.fx.Node], fake_mode: Any) -> str | None:
    """What the step computes from real tensors, such as those that it closes over, runs again on fake ones."""
    for node in nodes:
        if node.op in ("call_function", "call_method") and torch.is_tensor(_private.example_value(node)):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), _private.example_value)
            function = node.target if callable(node.target) else getattr(torch.Tensor, node.target)
            if not isinstance(function, _private.HigherOrderOperator):
                with fake_mode, _private.EffectFinder() as effects:
                    function(*args, **kwargs)
                if effects.found:
                    return effects.found
    return None


def at_present_sizes(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(at_present_sizes, value))
    return _private.present_size(value) if isinstance(value, torch.SymInt) else value
