"""ParaGRU and ParaLSTM: layers whose recurrent weights are diagonal, so that their channels are independent."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

import pararnn_xp as px
from pararnn_xp.plugin import Method, as_method

from ._stack import first_state, run_stack

GATES = 3


class _DiagonalRNN(nn.Module):
    """Arguments and results are `torch.nn.GRU`'s, and besides:

    num_heads: splits the input and the state into this many heads, each with its own input projection.
    recurrent_bound: keeps the recurrent weights within this size, as `bound * tanh(weight / bound)`.
    method: what `solve` takes.

    Layer k has `weight_ih_l{k}` (3, heads, hidden_size / heads, inputs / heads), `bias_l{k}` (3 × hidden_size)
    and `weight_hh_l{k}`, with a row for each of the cell's recurrent weights; and the same with `_reverse`.
    """

    _cell: ClassVar[px.Cell]
    _recurrent: ClassVar[tuple[str, ...]]
    _parts: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        num_heads: int = 1,
        recurrent_bound: float | None = None,
        method: str | Method = "auto",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers, "num_heads": num_heads}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise px.InputError(f"{name} must be a positive integer, not {size!r}.")
        if input_size % num_heads or hidden_size % num_heads:
            raise px.InputError(
                f"num_heads, {num_heads}, must divide input_size, {input_size}, and hidden_size, {hidden_size}."
            )
        if not 0 <= dropout <= 1:
            raise px.InputError(f"dropout must be from 0 to 1, not {dropout!r}.")
        if recurrent_bound is not None and not 0 < recurrent_bound < math.inf:
            raise px.InputError(f"recurrent_bound must be positive, or None, not {recurrent_bound!r}.")
        self.input_size, self.hidden_size, self.num_layers, self.num_heads = sizes.values()
        self.bias, self.batch_first, self.dropout, self.bidirectional = (bias, batch_first, dropout, bidirectional)
        self.recurrent_bound, self.method = recurrent_bound, as_method(method)
        for layer in range(num_layers):
            inputs = hidden_size * (1 + bidirectional) if layer else input_size
            shapes = {
                "weight_ih": (GATES, num_heads, hidden_size // num_heads, inputs // num_heads),
                "weight_hh": (len(self._recurrent), hidden_size),
                **({"bias": (GATES * hidden_size,)} if bias else {}),
            }
            for suffix in ("", "_reverse")[: 1 + bidirectional]:
                for name, shape in shapes.items():
                    parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                    setattr(self, f"{name}_l{layer}{suffix}", parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Projections keep the variance of their inputs, and recurrent weights start within ±0.5."""
        for name, value in self.named_parameters():
            bound = (
                math.sqrt(3 / value.shape[-1]) if name.startswith("weight_ih") else 0.5 * name.startswith("weight_hh")
            )
            nn.init.uniform_(value, -bound, bound)

    def extra_repr(self) -> str:
        defaults = {
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
            "num_heads": 1,
            "recurrent_bound": None,
        }
        changed = [f"{name}={getattr(self, name)}" for name, value in defaults.items() if getattr(self, name) != value]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def _operands(self, layer: int, reverse: bool, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The cell's inputs and params."""
        suffix = f"_l{layer}_reverse" if reverse else f"_l{layer}"
        projection, recurrent = getattr(self, "weight_ih" + suffix), getattr(self, "weight_hh" + suffix)
        if self.recurrent_bound is not None:
            recurrent = self.recurrent_bound * torch.tanh(recurrent / self.recurrent_bound)
        params = dict(zip(self._recurrent, recurrent.unbind(), strict=True))
        if self.bias:
            params["b"] = getattr(self, "bias" + suffix)
        if self.num_heads == 1:
            return nn.functional.linear(x, projection.flatten(0, 2)), params
        return torch.einsum("...hf,ghdf->...ghd", x.unflatten(-1, (self.num_heads, -1)), projection).flatten(-3), params

    def _direction(
        self, layer: int, reverse: bool, x: Tensor, first: tuple[Tensor, ...], lengths: Tensor | None
    ) -> Any:
        h0 = first if self._parts > 1 else first[0]
        options: Any = {"method": self.method, "backend": "torch", "reverse": reverse, "lengths": lengths}
        states, final, _ = px.solve(self._cell, h0, *self._operands(layer, reverse, x), **options)
        return (states[0], final) if self._parts > 1 else (states, (final,))

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        return run_stack(self, self._direction, [self.hidden_size] * self._parts, input, hx)

    def step(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """One step, for decoding: `input` has no time axis. Returns the output and the next `hx`."""
        if self.bidirectional:
            raise px.InputError("A bidirectional layer needs the whole sequence, so it has no single step.")
        first = first_state(self, [self.hidden_size] * self._parts, hx, tuple(input.shape[:-1]))
        states = []
        for layer in range(self.num_layers):
            input = nn.functional.dropout(input, self.dropout, self.training) if layer else input
            state = [part[layer].to(torch.promote_types(part.dtype, torch.float32)) for part in first]
            x, params = self._operands(layer, False, input)
            states.append(self._cell(state, x, params) if self._parts > 1 else (self._cell(state[0], x, params),))
            input = states[-1][0].to(x.dtype)
        last = tuple([torch.stack(parts) for parts in zip(*states, strict=True)])
        return input, last if self._parts > 1 else last[0]


class ParaGRU(_DiagonalRNN):
    __doc__ = f"Layers of `cells.para_gru`. {_DiagonalRNN.__doc__}"
    _cell, _recurrent, _parts = px.Cell(px.cells.para_gru), ("a_z", "a_r", "a_n"), 1


class ParaLSTM(_DiagonalRNN):
    __doc__ = f"Layers of `cells.para_lstm`, whose state is `(h, c)`. {_DiagonalRNN.__doc__}"
    _cell, _recurrent, _parts = px.Cell(px.cells.para_lstm), ("a_f", "a_g", "a_o", "p_f", "p_o"), 2
