"""Replacements for torch's GRU, LSTM and RNN. Each is a subclass, and changes nothing but `forward`."""

from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

import pararnn_xp as px
from pararnn_xp.plugin import Method, kernels_for

from .._private import is_transforming
from ._stack import run_stack

Model = TypeVar("Model", bound=nn.Module)

# Where the solver is the faster one, on each kind of device: the widest state, the fewest steps, and the
# most units in a step of the whole batch. torch's own kernels win beyond these.
LIMITS = {"cpu": [(256, 64, 16384)], "cuda": [(128, 1024, 4096)]}
CPU_LSTM_LIMITS = [(64, 2048, 512), (128, 8192, 256)]  # torch has a fused kernel for this one.
CUDNN_STEPS = 65_535  # It refuses more.


def _autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _projected_lstm(state: Any, x: Tensor, p: dict[str, Tensor]) -> Any:
    h, c = px.cells.lstm(state, x, p)
    return h @ p["projection"], c


def _relu_rnn(h: Tensor, x: Tensor, p: dict[str, Tensor]) -> Tensor:
    total = x @ p["w"] + h @ p["u"]
    return px.relu(total + p["b"] if "b" in p else total)


_CELLS = {
    "GRU": px.Cell(px.cells.gru),
    "LSTM": px.Cell(px.cells.lstm),
    "RNN_TANH": px.Cell(px.cells.elman),
    "RNN_RELU": px.Cell(_relu_rnn),
    "projected": px.Cell(_projected_lstm),
}


class _DropIn(nn.RNNBase):
    """`method` is what `solve` takes. With "auto", torch's own kernel runs the shapes on which it is faster."""

    method: str | Method = "auto"

    def _needs_torch(self, input: Any, hx: Any) -> bool:
        """Whether a tool is recording the layer, or the arguments are any but the usual. torch has the messages."""
        data = input.data if isinstance(input, PackedSequence) else input
        if torch.jit.is_tracing() or torch.compiler.is_exporting() or not isinstance(data, Tensor):
            return True
        if data.is_nested or data.ndim not in (2, 3) or data.shape[-1] != self.input_size or 0 in data.shape:
            return True
        parts = [] if hx is None else hx if self.mode == "LSTM" and isinstance(hx, (list, tuple)) else [hx]
        count, batch = self.num_layers * (1 + self.bidirectional), self._sizes(input)[1]
        shapes = [(count, *batch, width) for width in self._widths()]
        if hx is not None and [part.shape if isinstance(part, Tensor) else None for part in parts] != shapes:
            return True
        weight, any_type = next(self.parameters(), data), _autocasts(data)
        return not all(
            x.is_floating_point() and x.device == weight.device and (any_type or x.dtype == weight.dtype)
            for x in (data, *parts)
        )

    def _sizes(self, input: Tensor | PackedSequence) -> tuple[int, tuple[int, ...]]:
        """The steps, and the batch's shape."""
        if isinstance(input, PackedSequence):
            return len(input.batch_sizes), (int(input.batch_sizes[0]),)
        if input.ndim == 2:
            return input.shape[0], ()
        return input.shape[int(self.batch_first)], (input.shape[int(not self.batch_first)],)

    def _widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, *[self.hidden_size] * (self.mode == "LSTM")]

    def _torch_is_faster(self, input: Any) -> bool:
        data = input.data if isinstance(input, PackedSequence) else input
        if self.method != "auto" or not isinstance(data, Tensor) or data.is_nested or data.ndim not in (2, 3):
            return False
        steps, batch = self._sizes(input)
        # torch's own kernels cannot be compiled, mapped or differentiated forward, and cuDNN's length is limited.
        if torch.compiler.is_compiling() or is_transforming() or (data.is_cuda and steps > CUDNN_STEPS):
            return False
        limits = CPU_LSTM_LIMITS if data.is_cpu and self.mode == "LSTM" else LIMITS.get(data.device.type, ())
        for width, fewest, units in limits:
            if steps >= fewest and self.hidden_size <= width and prod(batch) * self.hidden_size <= units:
                return not kernels_for(data.device.type)
        return True

    def _direction(
        self, layer: int, reverse: bool, x: Tensor, first: tuple[Tensor, ...], lengths: Tensor | None
    ) -> Any:
        def weight(name: str) -> Tensor:
            return getattr(self, f"{name}_l{layer}{'_reverse' if reverse else ''}")

        def transposed(name: str) -> Tensor:
            """On the way back, the flat view makes the gradient contiguous, as torch's is."""
            matrix = weight(name)
            return (matrix.flatten().view_as(matrix) if matrix.requires_grad else matrix).T

        params = {"w": transposed("weight_ih"), "u": transposed("weight_hh")}
        if self.proj_size:
            params["projection"] = transposed("weight_hr")
        if self.bias:  # Only a GRU keeps its two biases apart. A plain sum would give them one tensor for a gradient.
            inner, outer = weight("bias_ih"), weight("bias_hh")
            params |= {"b": inner, "c": outer} if self.mode == "GRU" else {"b": inner - outer.neg()}
        cell, h0 = _CELLS["projected" if self.proj_size else self.mode], first if len(first) > 1 else first[0]
        options: Any = {"method": self.method, "backend": "torch", "reverse": reverse, "lengths": lengths}
        states, final, _ = px.solve(cell, h0, x, params, **options)
        output, last = (states[0], final) if len(first) > 1 else (states, (final,))
        return output, tuple([part.to(output.dtype) for part in last])

    def _with_torchs_types(self, results: Any, input: Any, hx: Any) -> Any:
        """Under autocast these depend on the layer, the device and the arguments, so one step of torch's shows them."""
        packed = isinstance(input, PackedSequence)
        data = input.data if packed else input
        if torch.compiler.is_compiling() or is_transforming() or not _autocasts(data):
            return results
        batch = self._sizes(input)[1]
        one = data.new_zeros((*batch, 1, self.input_size) if self.batch_first else (1, *batch, self.input_size))
        with torch.no_grad(), torch.random.fork_rng([data.device] * data.is_cuda, self.training and self.dropout > 0):
            output, last = super().forward(one, hx)
        if self.mode != "LSTM":
            return results[0].to(output.dtype), results[1].to(last.dtype)
        return results[0].to(output.dtype), (results[1][0].to(last[0].dtype), results[1][1].to(last[1].dtype))

    def forward(self, input: Any, hx: Any = None) -> Any:
        if isinstance(input, torch.fx.Proxy):  # `torch.fx` keeps torch's own layers as single nodes.
            return input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input, hx), {})  # type: ignore[attr-defined]
        if self._torch_is_faster(input) or self._needs_torch(input, hx):
            return super().forward(input, hx)
        results = run_stack(self, self._direction, self._widths(), input, hx, as_torch=True)
        return self._with_torchs_types(results, input, hx)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets torch's own class, around the very same attributes."""
        twin = nn.Module()
        twin.__class__, twin.__dict__ = _swapped(self, _TORCHS), self.__dict__
        return twin


class GRU(_DropIn, nn.GRU):
    """`torch.nn.GRU`, in parallel over time. Set the attribute `method` to choose how."""


class LSTM(_DropIn, nn.LSTM):
    """`torch.nn.LSTM`, in parallel over time. Set the attribute `method` to choose how."""


class RNN(_DropIn, nn.RNN):
    """`torch.nn.RNN`, in parallel over time. Set the attribute `method` to choose how."""


_OURS: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN}
_TORCHS = {ours: torchs for torchs, ours in _OURS.items()}


def _swapped(module: nn.Module, classes: dict[type, type]) -> type:
    """The module's class, or its replacement. A parametrized module has a class of its own on top, to be kept."""
    kind, base = type(module), parametrize.type_before_parametrizations(module)
    if base not in classes:
        return kind
    return classes[base] if kind is base else type(kind.__name__, (classes[base],), dict(vars(kind)))


def _swap_classes(model: Model, classes: dict[type, type]) -> Model:
    if not isinstance(model, nn.Module):
        raise px.InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    for module in model.modules():
        if (kind := _swapped(module, classes)) is not type(module):
            module.__class__ = kind
    return model


def parallelize(model: Model) -> Model:
    """Turns each of the model's GRU, LSTM and RNN modules into this library's, in place, and returns the model.

    They keep their parameter objects, hooks and parametrizations. A subclass is left alone, since it may compute
    something else.
    """
    return _swap_classes(model, _OURS)


def unparallelize(model: Model) -> Model:
    """Undoes `parallelize`, in place, for tools that look for torch's exact classes. It returns the model."""
    return _swap_classes(model, _TORCHS)
