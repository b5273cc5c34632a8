"""`torch.nn.GRU`'s calling convention, for any cell."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from pararnn_xp import InputError

# (layer, reverse, inputs (B, T, F), the first state's parts, lengths) -> outputs (B, T, D), the last state's parts
Direction = Callable[[int, bool, Tensor, tuple[Tensor, ...], Tensor | None], tuple[Tensor, tuple[Tensor, ...]]]


def first_state(module: Any, widths: Sequence[int], hx: Any, batch: tuple[int, ...]) -> list[Tensor]:
    """The parts of `hx`, checked; or zeros."""
    shapes = [(module.num_layers * (1 + module.bidirectional), *batch, width) for width in widths]
    if hx is None:
        return [module.weight_hh_l0.new_zeros(shape) for shape in shapes]
    parts = [hx] if isinstance(hx, Tensor) else list(hx)
    if [tuple(part.shape) for part in parts] != shapes:
        found, wanted = (" and ".join(map(str, each)) for each in ([tuple(part.shape) for part in parts], shapes))
        raise InputError(f"hx has the shape {found}, but this layer and input need {wanted}.")
    return parts


def run_stack(
    module: Any,
    direction: Direction,
    widths: Sequence[int],
    input: Tensor | PackedSequence,
    hx: Any,
    as_torch: bool = False,
) -> tuple[Any, Any]:
    """`module` has `torch.nn.GRU`'s attributes, and `widths` are those of the parts of its state.

    With `as_torch`, the output is laid out as torch's is, time first, and may be written to in place.
    """
    lengths = None
    if isinstance(input, PackedSequence):
        x, lengths = pad_packed_sequence(input, batch_first=True)
    elif input.ndim not in (2, 3):
        raise InputError(f"input has the shape {tuple(input.shape)}, but needs two axes, or three with a batch.")
    else:
        x = input[None] if input.ndim == 2 else input if module.batch_first else input.transpose(0, 1)
    if x.shape[-1] != module.input_size:
        raise InputError(f"input has {x.shape[-1]} features, but the layer's input_size is {module.input_size}.")
    unbatched = isinstance(input, Tensor) and input.ndim == 2
    first = first_state(module, widths, hx, () if unbatched else (x.shape[0],))

    directions = (False, True) if module.bidirectional else (False,)
    finals: list[tuple[Tensor, ...]] = []
    valid = None if lengths is None else lengths.to(x.device, non_blocking=True)
    for layer in range(module.num_layers):
        if layer and module.training and module.dropout:  # Time first, so that a seed gives torch's own masks.
            x = torch.nn.functional.dropout(x.transpose(0, 1).contiguous(), module.dropout).transpose(0, 1)
        outputs = []
        for reverse in directions:
            output, final = direction(layer, reverse, x, tuple([part[len(finals)] for part in first]), valid)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if module.bidirectional else outputs[0]

    last = tuple([torch.stack(parts) for parts in zip(*finals, strict=True)])
    if isinstance(input, PackedSequence) and lengths is not None:
        order = input.sorted_indices
        ordered = (x, lengths) if order is None else (x[order], lengths.sort(descending=True).values)
        result: Any = input._replace(data=pack_padded_sequence(*ordered, batch_first=True).data)
        return result, last if len(last) > 1 else last[0]
    if as_torch and x.requires_grad and not module.bidirectional:  # The backward pass needs the states as they are.
        x = x.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
    elif as_torch or not module.batch_first:
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
    if unbatched:
        x, last = x[0], tuple([part[:, 0] for part in last])
    return x if unbatched or module.batch_first else x.transpose(0, 1), last if len(last) > 1 else last[0]
