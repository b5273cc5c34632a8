"""Derivatives, as `autograd.Function`s. An operator's own autograd would give zeros under `torch.func.jvp`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

import pararnn_xp as px
from pararnn_xp.plugin import Backend, Implicit, Job, jvp, vjp, vmap

from . import _operator
from ._private import set_forward_mode, unbatched


@contextmanager
def _nested_forward_mode(saved: Sequence[Any]) -> Iterator[list[Any]]:
    """torch turns forward mode off inside `jvp`, which makes an outer level's derivative silently zero.

    This turns it back on, and gives the saved tensors without their tangents at the present level.
    """
    with set_forward_mode(True):
        yield [forward_ad.unpack_dual(x).primal if torch.is_tensor(x) and x.is_floating_point() else x for x in saved]


class BoundJob:
    """What `Solve` takes besides tensors. torch's transforms would take a tuple apart."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self.backend, self.job = backend, job


class Solve(torch.autograd.Function):
    """Keeps the operands and the states, and nothing else."""

    @staticmethod
    def vmap(info: Any, axes: Any, call: BoundJob, *values: Any) -> tuple[Any, Any]:
        job, moved = vmap(call.backend.xp, call.job, values, axes[1:], info.batch_size)
        return Solve.apply(BoundJob(call.backend, job), *moved), (*[0] * len(job.program.results), None)

    @staticmethod
    def forward(call: BoundJob, *values: Any) -> tuple[torch.Tensor, ...]:
        return tuple(_operator.call(call.job, values))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *values = inputs
        operands = values[: len(ctx.call.job.program.operands)]
        ctx.numbers = [None if torch.is_tensor(value) else value for value in operands]
        ctx.guesses = len(values) - len(operands)
        saved = [*filter(torch.is_tensor, operands), *ctx.call.job.stored_states(output)]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[-1], *[result for result in output if not result.is_floating_point()])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        operands, states = _restored(ctx, ctx.saved_tensors)
        wanted = [at for at in range(len(operands)) if ctx.needs_input_grad[1 + at]]
        rule = partial(vjp, ctx.call.backend, ctx.call.job, operands, states, wanted=wanted)
        found = unbatched(rule, cotangents[:-1])
        return None, *found, *[None] * ctx.guesses

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        with _nested_forward_mode(ctx.saved_tensors) as saved:
            operands, states = _restored(ctx, saved)
            rule = partial(jvp, ctx.call.backend, ctx.call.job, operands, states)
            return *unbatched(rule, tangents[: len(operands)]), None


def _restored(ctx: Any, saved: Sequence[torch.Tensor]) -> tuple[list[Any], list[torch.Tensor]]:
    tensors = iter(saved)
    return [next(tensors) if number is None else number for number in ctx.numbers], list(tensors)


def _finite(inputs: torch.Tensor) -> torch.Tensor:
    return torch.nan_to_num(inputs, 0.0, 0.0, 0.0)


class Project(torch.autograd.Function):
    """`inputs @ weights`, where an input that is not finite adds nothing to the weights' derivative."""

    @staticmethod
    def vmap(info: Any, axes: Any, *operands: torch.Tensor) -> tuple[torch.Tensor, int]:
        mapped = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in zip(operands, axes, strict=True)]
        rank = max(x.ndim for x in mapped)
        return Project.apply(*(x[:, *[None] * (rank - x.ndim)] for x in mapped)), 0

    @staticmethod
    def forward(inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return inputs @ weights

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, Any]:
        inputs, weights = ctx.saved_tensors
        dtype = cotangent.dtype  # Under autocast, the type that the product was done in.
        return (
            cotangent @ weights.to(dtype).mT if ctx.needs_input_grad[0] else None,
            _finite(inputs).to(dtype).mT @ cotangent if ctx.needs_input_grad[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, inputs_tangent: torch.Tensor, weights_tangent: torch.Tensor) -> torch.Tensor:
        with _nested_forward_mode(ctx.saved_tensors) as (inputs, weights):
            return inputs_tangent @ weights + _finite(inputs) @ weights_tangent


for _function in (Solve, Project):  # torch asks for this at every call, and working it out takes 25 µs.
    _function.forward.__signature__ = inspect.signature(_function.forward)  # type: ignore[union-attr]


class _Root(torch.autograd.Function):
    """The trajectory of a step that cannot be traced, given one differentiable step from each of its states."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stepped: torch.Tensor, states: torch.Tensor, jacobians: torch.Tensor, reverse: bool) -> torch.Tensor:
        return states.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[2], inputs[0])
        ctx.save_for_forward(inputs[2], inputs[0])
        ctx.reverse = inputs[3]

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
        jacobians, stepped = ctx.saved_tensors
        later = jacobians.roll(1 if ctx.reverse else -1, -3).mT.clone()
        later[..., 0 if ctx.reverse else -1, :, :] = 0
        adjoint = px.parallel_scan(px.Dense(later), cotangent, reverse=not ctx.reverse, backend="torch")
        return _FirstOrderOnly.apply(adjoint, stepped), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: Any) -> torch.Tensor:
        with _nested_forward_mode(ctx.saved_tensors) as (jacobians, stepped):
            tangent = px.parallel_scan(px.Dense(jacobians), tangent, reverse=ctx.reverse, backend="torch")
            return _FirstOrderOnly.apply(tangent, stepped)


class _FirstOrderOnly(torch.autograd.Function):
    """`_Root`'s Jacobians are constants, so a second derivative through it would be silently wrong."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: torch.Tensor, stepped: torch.Tensor) -> torch.Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise px.BackendError('A step that cannot be traced has second derivatives only with method="sequential".')

    jvp: Callable[..., Any] = backward


def solve_implicitly(problem: Implicit) -> list[torch.Tensor]:
    with torch.no_grad():
        states, status = (value.detach() for value in problem.solve())
    stepped = problem.step(states)
    if stepped.requires_grad or forward_ad.unpack_dual(stepped).tangent is not None:
        problem.check_memory()
        with torch.no_grad():
            jacobians = problem.jacobians(states).detach()
        states = _Root.apply(stepped, states, jacobians, problem.program.reverse)
    return problem.results(states, status)
