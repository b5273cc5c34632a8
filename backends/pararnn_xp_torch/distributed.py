"""One sequence across the processes of a `torch.distributed` group."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

import pararnn_xp as px
from pararnn_xp.distributed import Rank, Stretch
from pararnn_xp.plugin import Job, Method, vjp

from ._operator import TensorBorrower, call, kernels_on
from ._private import is_transforming, outside_transforms

__all__ = ["solve"]


def solve(
    step: Callable[..., Any],
    h0: Any,
    xs: Any,
    params: Any = None,
    group: dist.ProcessGroup | None = None,
    *,
    method: str | Method = "auto",
    reverse: bool = False,
    lengths: torch.Tensor | None = None,
    resets: torch.Tensor | None = None,
    guess: Any = None,
    steps: int | None = None,
) -> px.Solution:
    """`pararnn_xp.solve` on the sequence that the ranks' `xs` make, joined in order of rank.

    Every rank of `group` calls it, and later `backward`. `xs`, `resets`, `guess`, `steps` and the returned
    `states` are this rank's stretch, of any length. `h0`, `params`, `lengths`, `final` and the diagnostics
    belong to the whole sequence, and are the same on every rank.

    Gradients are those of the sum of the ranks' losses. Each rank gets its share of those of `h0` and `params`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise px.BackendError("There is no process group. Start with torchrun, and call init_process_group first.")
    if dist.get_rank(group) < 0:
        raise px.InputError(f"This process, rank {dist.get_rank()}, is not in the group.")
    # What the ranks exchange decides what runs next, so a compiler must leave it out. Importing one is slow.
    run = torch.compiler.disable(_solve) if "torch._dynamo" in sys.modules else _solve
    return run(group, step, (h0, xs, params, lengths, resets, guess), method, "torch", reverse, steps)


def _solve(group: Any, *arguments: Any) -> px.Solution:
    try:
        if is_transforming():
            raise px.BackendError("Across processes there is `backward`, but neither torch.func nor forward mode.")
        stretch = Stretch(*arguments)
        with _Process(stretch.backend.device, group, [1] * dist.get_world_size(group)).working() as rank:
            rank.resolve(stretch.job)  # So that a method that cannot work here fails in time to tell the others.
        needs = [torch.is_grad_enabled() and getattr(leaf, "requires_grad", False) for leaf in stretch.leaves]
        terms = stretch.terms() | {"which arrays need a gradient": str(needs), "the device": rank.device.type}
    except Exception as error:
        _exchange(group, f"{type(error).__name__}: {error}")
        raise
    counts, own = _agree(_exchange(group, (stretch.steps, terms))), dist.get_rank(group)
    operands, guess = stretch.job_operands(sum(counts[:own]), sum(counts)), [part.detach() for part in stretch.guess]
    if len(counts) == 1 or not any(counts):
        return stretch.solution(stretch.backend.run(stretch.job, operands, guess))
    rank = _Process(stretch.backend.device, group, counts, own)
    return stretch.solution(_SolveAcross.apply(rank, stretch.job, guess, *operands))


def _exchange(group: Any, report: Any) -> list[Any]:
    reports: list[Any] = [None] * dist.get_world_size(group)
    with outside_transforms():
        dist.all_gather_object(reports, report, group)
    return reports


def _agree(reports: Sequence[Any]) -> list[int]:
    """Each rank's steps. If a rank failed, or two differ, every rank raises."""
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise px.InputError(f"Rank {rank} cannot solve its stretch. {report}")
    first = reports[0][1]
    for rank, (_, terms) in enumerate(reports):
        for name in [*sorted(first.keys() ^ terms.keys()), *first]:
            if first.get(name) != terms.get(name):
                ours, theirs = (each.get(name, "missing")[:200] for each in (first, terms))
                raise px.InputError(f"The ranks disagree on {name}: {ours} on rank 0, but {theirs} on rank {rank}.")
    return [steps for steps, _ in reports]


class _Process(Rank, TensorBorrower):
    def __init__(self, device: torch.device, group: Any, counts: Sequence[int], own: int = 0) -> None:
        super().__init__(device)
        self.group, self.world = group, len(counts)
        self.holders = [rank for rank, steps in enumerate(counts) if steps]
        self.index, self.size = self.holders.index(own) if counts[own] else -1, len(self.holders)

    @contextmanager
    def working(self) -> Iterator["_Process"]:
        """With the kernels on the present stream, and out of sight of autograd and autocast."""
        borrowed: Any = kernels_on(self.device) or nullcontext()
        with borrowed as self.kernels, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield self

    def from_all(self, array: torch.Tensor) -> torch.Tensor:
        """Sent as bytes, since no transport knows every type."""
        sent = array.new_empty(array.numel()).copy_(array.reshape(-1))
        received = array.new_empty((self.world, array.numel()))
        if array.numel():
            dist.all_gather(list(received.view(torch.uint8)), sent.view(torch.uint8), self.group)
        return received.reshape(self.world, *array.shape)

    def gather(self, array: torch.Tensor) -> torch.Tensor:
        received = self.from_all(array)
        return received if self.size == self.world else torch.stack([received[rank] for rank in self.holders])

    def alone(self, job: Job, operands: Sequence[Any]) -> list[torch.Tensor]:
        return call(job, operands)[:-1]


class _SolveAcross(torch.autograd.Function):
    """One node for all the results, so that ranks whose losses use different ones still meet in `backward`."""

    @staticmethod
    def forward(ctx: Any, rank: _Process, job: Job, guess: Sequence[torch.Tensor], *operands: Any) -> Any:
        parts, reverse = len(job.program.state), job.program.reverse
        with rank.working():
            results = rank.run(job, operands, guess)
            ends = [rank.gather(part) for part in results[:parts]]
        entering = [rank.previous(end, h0, reverse).clone() for end, h0 in zip(ends, operands, strict=False)]
        results[:parts] = [end[rank.first(not reverse)].clone() for end in ends]
        ctx.rank, ctx.job = rank, job
        ctx.numbers = [None if torch.is_tensor(value) else value for value in operands]
        ctx.save_for_backward(*entering, *filter(torch.is_tensor, operands[parts:]), *job.stored_states(results))
        ctx.mark_non_differentiable(results[-1], *[result for result in results if not result.is_floating_point()])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise px.BackendError("Across processes there are no second derivatives, so no `create_graph`.")
        rank, job, saved = ctx.rank, ctx.job, iter(ctx.saved_tensors)
        operands = [next(saved) if number is None else number for number in ctx.numbers]
        parts, wanted = len(job.program.state), [at for at, need in enumerate(ctx.needs_input_grad[3:]) if need]
        with rank.working():
            # Every rank holds `final`, so every rank's loss may use it.
            seeds = [rank.from_all(part).sum(0) if part.is_floating_point() else None for part in cotangents[:parts]]
            found = vjp(rank, job, operands, list(saved), [*seeds, *cotangents[parts:-1]], wanted)
        if rank.index != rank.first(job.program.reverse):
            found[:parts] = [None if part is None else torch.zeros_like(part) for part in found[:parts]]
        return None, None, None, *found
