"""Replacements for torch's GRU, LSTM and RNN. Each is a subclass, and changes nothing but `forward`."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

import pararnn_xp as px
from pararnn_xp.plugin import Method, kernels_for

from ._stack import run_stack

Model = TypeVar("Model", bound=nn.Module)

# Where the solver is the faster one, on each kind of device: the widest state, the fewest steps, and the
# most units in a step of the whole batch. torch's own kernels win beyond these.
LIMITS = {"cpu": [(256, 64, 16384)], "cuda": [(128, 1024, 4096)]}
CPU_LSTM_LIMITS = [(64, 2048, 512), (128, 8192, 256)]  # torch has a fused kernel for this one.
CUDNN_STEPS = 65_535  # It refuses more.


def _projected_lstm(state: Any, x: Tensor, p: dict[str, Tensor]) -> Any:
    h, c = px.cells.lstm(state, x, p)
    return h @ p["projection"], c


def _relu_rnn(h: Tensor, x: Tensor, p: dict[str, Tensor]) -> Tensor:
    total = x @ p["w"] + h @ p["u"]
    return px.relu(total + p["b"] if "b" in p else total)


class _Dense(nn.RNNBase):
    """`method` is what `solve` takes. With "auto", torch's own kernel runs the shapes on which it is faster."""

    method: str | Method = "auto"
    _cells: ClassVar[dict[str, px.Cell]] = {
        "GRU": px.Cell(px.cells.gru),
        "LSTM": px.Cell(px.cells.lstm),
        "RNN_TANH": px.Cell(px.cells.elman),
        "RNN_RELU": px.Cell(_relu_rnn),
        "projected": px.Cell(_projected_lstm),
    }

    def _prefers_torch(self, input: Tensor | PackedSequence) -> bool:
        if self.method != "auto":
            return False
        if isinstance(input, PackedSequence):
            data, steps, batch = input.data, len(input.batch_sizes), int(input.batch_sizes[0])
        elif input.ndim == 3:
            data, steps, batch = input, input.shape[int(self.batch_first)], input.shape[int(not self.batch_first)]
        else:
            return input.ndim != 2 or self._prefers_torch(input.unsqueeze(int(not self.batch_first)))
        if torch.compiler.is_compiling() or (data.is_cuda and steps > CUDNN_STEPS):  # torch's own cannot do either.
            return False
        limits = CPU_LSTM_LIMITS if data.is_cpu and self.mode == "LSTM" else LIMITS.get(data.device.type, ())
        for width, fewest, units in limits:
            if steps >= fewest and self.hidden_size <= width and 0 < batch * self.hidden_size <= units:
                return not (data.is_floating_point() and kernels_for(data.device.type))
        return True

    def _direction(
        self, layer: int, reverse: bool, x: Tensor, first: tuple[Tensor, ...], lengths: Tensor | None
    ) -> Any:
        def weight(name: str) -> Tensor:
            return getattr(self, f"{name}_l{layer}{'_reverse' if reverse else ''}")

        params, cell = (
            {"w": weight("weight_ih").T, "u": weight("weight_hh").T},
            self._cells["projected" if self.proj_size else self.mode],
        )
        if self.proj_size:
            params["projection"] = weight("weight_hr").T
        if self.bias:  # Only a GRU keeps its two biases apart.
            inner, outer = weight("bias_ih"), weight("bias_hh")
            params |= {"b": inner, "c": outer} if self.mode == "GRU" else {"b": inner + outer}
        states, final, _ = px.solve(
            cell,
            first if len(first) > 1 else first[0],
            x,
            params,
            method=self.method,
            backend="torch",
            reverse=reverse,
            lengths=lengths,
        )
        output, last = (states[0], final) if len(first) > 1 else (states, (final,))
        return output, tuple([part.to(output.dtype) for part in last])

    def forward(self, input: Any, hx: Any = None) -> Any:
        if self._prefers_torch(input):
            return super().forward(input, hx)
        widths = [self.proj_size or self.hidden_size, *[self.hidden_size] * (self.mode == "LSTM")]
        return run_stack(self, self._direction, widths, input, hx)


class GRU(_Dense, nn.GRU):
    """`torch.nn.GRU`, in parallel over time. Set the attribute `method` to choose how."""


class LSTM(_Dense, nn.LSTM):
    """`torch.nn.LSTM`, in parallel over time. Set the attribute `method` to choose how."""


class RNN(_Dense, nn.RNN):
    """`torch.nn.RNN`, in parallel over time. Set the attribute `method` to choose how."""


def parallelize(model: Model) -> Model:
    """Turns each of the model's GRU, LSTM and RNN modules into this library's, in place, and returns the model.

    They keep their parameter objects and their hooks. A subclass is left alone, since it may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise px.InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    replacements: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN}
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
    return model
