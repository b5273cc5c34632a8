"""What a step means in torch: its kinks, its generators, and the ways in which it can change a gradient."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pararnn_xp.plugin import ITEMSIZE, Array, Semantics, compile_time_constant

from . import _dynamo
from ._private import graph_break, has_backward_hooks, outside_transforms, tensors_in, version

SAMPLED = 4096  # Of the elements of a larger parameter. A write through `.data` does not change its version.
HOOK = "it uses a backward hook"
_measured: list[tuple[float, float]] = []


def _measure_clamp() -> None:
    """torch 2.14 changed these derivatives. Calling a node directly does not start autograd's threads."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    at_number, at_array = (x.clamp(min=bound).grad_fn(torch.ones_like(x)) for bound in (0.0, x.detach()))  # type: ignore[misc, operator]
    _measured.append((float(at_number.detach()), float(at_array[0].detach())))


@compile_time_constant
def _clamp_slopes() -> tuple[float, float]:
    if not _measured:  # A new thread is free of the caller's modes and transforms.
        thread = threading.Thread(target=_measure_clamp)
        thread.start()
        thread.join()
    return _measured[0]


class _GradientWatch(TorchFunctionMode):
    """Notes any gradient control, and which parts of the state each tensor is computed from."""

    def __init__(self, state: list[torch.Tensor]) -> None:
        super().__init__()
        self.control: str | None = None
        self.sources = {id(part): (part, {at}) for at, part in enumerate(state)}  # The tensor keeps its id in use.

    def parts_in(self, values: Any) -> set[int]:
        return {at for value in tensors_in(values) for at in self.sources.get(id(value), (None, ()))[1]}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, parts = function(*args, **(kwargs or {})), self.parts_in((args, kwargs))
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        tensors = tensors_in(args[0] if name == "__setitem__" else result)
        self.sources |= {id(tensor): (tensor, parts) for tensor in tensors}
        if name in ("data", "detach", "detach_") and parts:
            self.control = "it detaches a value"
        elif name == "register_hook":
            self.control = HOOK
        elif tensors and parts and not torch.is_grad_enabled():
            self.control = "it computes with gradients switched off"
        return result


class TorchSemantics(Semantics):
    @staticmethod
    def kinks() -> Any:
        at_number, at_array = _clamp_slopes()
        return Semantics.kinks()._replace(clip_at_number=at_number, clip_at_array=at_array, even_ties=True)

    @staticmethod
    def mode() -> tuple[bool, Any]:
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        return torch.is_grad_enabled(), (autocast, torch.get_default_dtype())

    @staticmethod
    def fingerprint(array: Array) -> Any:
        tensor, contents = torch.func.debug_unwrap(array), None
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if plain and tensor.is_cpu and str(tensor.dtype).removeprefix("torch.") in ITEMSIZE:
            with outside_transforms():
                values = (tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
            if values.size > SAMPLED and isinstance(tensor, torch.nn.Parameter):
                values = values.ravel("K")[:: values.size // SAMPLED | 1]
            contents = Semantics.fingerprint(values), tensor.data_ptr()
        if tensor.is_inference():  # It counts no versions.
            return contents or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()) or tensor.tolist()
        return contents, version(tensor), array.requires_grad

    @staticmethod
    def random_state(generator: Any) -> Any:
        if generator is not None and not isinstance(generator, torch.Generator):
            return None
        generators = [torch.default_generator if generator is None else generator]
        if generator is None and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            generators += torch.cuda.default_generators
        with outside_transforms():
            return [each.get_state().numpy().tobytes() for each in generators]

    @staticmethod
    def gradient_control(value: Any) -> str | None:
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            return _dynamo.CUSTOM.format(value.__name__)
        if isinstance(value, torch.nn.Module) and has_backward_hooks(value):
            return HOOK
        return None

    @staticmethod
    def inspect(step: Callable[[list[Array]], list[Array]], state: list[Array]) -> tuple[str | None, list[set[int]]]:
        with torch.enable_grad(), _GradientWatch(state) as watch:
            following = step(state)
        return watch.control, [watch.parts_in(part) for part in following]

    begin_step, end_step = staticmethod(_dynamo.begin_step), staticmethod(_dynamo.end_step)
    leave_compiler = staticmethod(graph_break)
