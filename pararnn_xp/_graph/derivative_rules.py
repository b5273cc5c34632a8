"""The kinds of derivative that an operation can have. None stands for a derivative that is zero."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from .node import Node
from .shaping import replaced
from .tracer import Tracer

Derivative = Tracer | None


class Application(NamedTuple):
    """A node, with its value and its arguments on the tape that the derivative is written to."""

    xp: Any
    node: Node
    value: Tracer
    args: list[Tracer]
    guarded: bool  # Whether zero times infinity must be zero. See `chain`.


ArgumentRule = Callable[[Application, int, Tracer], Derivative]  # Carries a seed to or from one argument.


class Rules(NamedTuple):
    push: Callable[[Application, list[Derivative]], Derivative]  # The tangent, from those of all the arguments.
    pull: ArgumentRule  # One argument's cotangent, before the axes that it was broadcast along are summed.


def plus(total: Derivative, term: Derivative) -> Derivative:
    return term if total is None else total if term is None else total + term


def or_zero(derivative: Derivative, like: Tracer) -> Tracer:
    return like.tape.constant(0, like.type, like.shape) if derivative is None else derivative


def by_argument(push: ArgumentRule, pull: ArgumentRule | None = None) -> Rules:
    """The tangent is the sum of a term for each argument. An elementwise rule is its own transpose."""

    def push_all(at: Application, seeds: list[Derivative]) -> Derivative:
        total = reduce(plus, (push(at, which, seed) for which, seed in enumerate(seeds) if seed is not None), None)
        return None if total is None else at.xp.broadcast_to(at.value.tape.cast(total, at.node.dtype), at.node.shape)

    return Rules(push_all, pull or push)


def partials(function: Callable[..., tuple[Any, ...]]) -> Rules:
    """`function(xp, y, *args)` gives the derivative of an elementwise `y` in each argument: a value, ±1 or None."""

    def through(at: Application, which: int, seed: Tracer) -> Derivative:
        partial = function(at.xp, at.value, *at.args)[which]
        if isinstance(partial, int):
            return seed if partial == 1 else -seed
        return None if partial is None else at.xp.chain(partial, seed, at.guarded)

    return by_argument(through)


def transposed_by(pull: ArgumentRule) -> Rules:
    """For a linear operation, whose tangent is the same operation on its arguments' tangents."""
    return Rules(lambda at, seeds: at.value.tape.copy(at.node, list(map(or_zero, seeds, at.args))), pull)


def unslice(at: Application, which: int, seed: Tracer) -> Tracer:
    """Puts a slice back in its place, among zeros."""
    xp = at.xp
    for axis, (start, step) in enumerate(at.node.attr):
        count = seed.shape[axis]
        if step < 0:
            seed, start, step = xp.flip(seed, axis=axis), start + (count - 1) * step, -step
        if step > 1:
            spaced = xp.stack([seed] + [xp.zeros_like(seed)] * (step - 1), axis=axis + 1)
            spaced = xp.reshape(spaced, replaced(seed.shape, axis, count * step))
            seed = xp.along(spaced, axis, slice(0, (count - 1) * step + 1))
        margins = (start, at.args[0].shape[axis] - start - seed.shape[axis])
        before, after = (seed.tape.constant(0, seed.type, replaced(seed.shape, axis, size)) for size in margins)
        seed = xp.concat([before, seed, after], axis=axis)
    return seed


def unconcat(at: Application, which: int, seed: Tracer) -> Tracer:
    sizes = [arg.shape[at.node.attr] for arg in at.args]
    return at.xp.along(seed, at.node.attr, slice(sum(sizes[:which]), sum(sizes[: which + 1])))


def unpermute(at: Application, which: int, seed: Tracer) -> Tracer:
    return at.xp.permute_dims(seed, [at.node.attr.index(axis) for axis in range(seed.ndim)])


def _multiplied(at: Application, which: int, seed: Tracer, transposed: bool = False) -> Tracer:
    other = at.args[1 - which].mT if transposed else at.args[1 - which]
    return at.xp.matmul(other, seed, at.guarded) if which else at.xp.matmul(seed, other, at.guarded)


def _push_call(at: Application, seeds: list[Derivative]) -> Tracer:
    """The first argument is the state, and the called function knows its Jacobian in that."""
    jacobian = at.value.tape.add("call", at.args, at.node.attr.jacobian, at.node.shape * 2, at.node.dtype)
    return at.xp.matmul(seeds[0], jacobian.mT)


def _pull_call(at: Application, which: int, seed: Tracer) -> Derivative:
    raise NotImplementedError("Only its framework can differentiate a step that was not traced, in reverse mode.")


ZERO = by_argument(lambda at, which, seed: None)
WHERE = by_argument(lambda at, which, seed: at.xp.where(at.args[0], *((seed, 0) if which == 1 else (0, seed))))
MATMUL = by_argument(_multiplied, lambda at, which, seed: _multiplied(at, which, seed, transposed=True))
CALL = Rules(_push_call, _pull_call)
