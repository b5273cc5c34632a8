"""The rules that make `run` a primitive of a framework: forward mode, reverse mode and mapping.

Derivatives come from the solution, not from the iterations. Each rule calls `run` again, on a derived
program, so the framework can go on transforming it. None stands for a derivative that is zero.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from .._arrays import Array, cast, dtype_name, is_number, moveaxis
from .._graph.dtypes import FLOATS
from .._program.deferral import complete, defer
from .._program.derivatives import Derived, adjoint, tangent, with_states, without_lags
from .._program.layout import fold, lagged, unfold, with_lags_applied
from .._program.program import Program
from .._solvers.job import Job
from .._solvers.options import Elk, Newton
from .backend import Backend

Values = Sequence[Any]


def _moves_a_lag(program: Program, moved: Sequence[int]) -> bool:
    return any(port.lag and (at in moved or port.edge in moved) for at, port in enumerate(program.operands))


def _derived_job(backend: Backend, job: Job, derived: Derived, operands: Values, states: Values, seeds: Values) -> Any:
    """A derivative's job, and its operands."""
    # A derivative is solved in full, even of an iterate that was not. It is linear, so it needs no trust region.
    if isinstance(job.method, Newton) or (isinstance(job.method, Elk) and not job.method.diagonal):
        job = job._replace(method=Newton(patience=2, window=job.method.window))
    if not states and any(kind == "states" for kind, _ in derived.sources):
        keeping = with_states(job.program)
        states = keeping.group(backend.run(job._replace(program=keeping), operands)).outputs
    arrays = []
    for (kind, at), port in zip(derived.sources, derived.program.operands, strict=True):
        array = {"operand": operands, "edge": operands, "states": states, "seed": seeds}[kind][at]
        if kind == "edge" and port.layout != job.program.state[at].layout:
            array = fold(backend.xp, unfold(backend.xp, array, job.program.state[at]), port.layout)
        arrays.append(backend.zeros((derived.program.extent(port),), port.dtype) if array is None else array)
    for array, port in zip(list(arrays), derived.program.operands, strict=True):
        if port.lag:  # Half-precision states have an edge of their own type.
            arrays[port.edge] = cast(backend.xp, arrays[port.edge], dtype_name(array.dtype))
    return job._replace(program=derived.program), arrays


def jvp(backend: Backend, job: Job, operands: Values, states: Values, tangents: Values) -> list[Array | None]:
    """The tangents of the program's results, given those of its operands."""
    program, tangents = job.program, list(tangents)
    if _moves_a_lag(program, [at for at, seed in enumerate(tangents) if seed is not None]):
        for at in {each for own, port in enumerate(program.operands) if port.lag for each in (own, port.edge)}:
            if tangents[at] is None and program.operands[at].dtype in FLOATS:
                tangents[at] = backend.xp.zeros_like(operands[at])
        operands = with_lags_applied(backend.xp, program, operands)
        tangents = [
            lagged(backend.xp, seed, tangents[port.edge], port.lag) if port.lag and seed is not None else seed
            for seed, port in zip(tangents, program.operands, strict=True)
        ]
        job = job._replace(program=without_lags(program))
    moved = tuple(at for at, seed in enumerate(tangents) if seed is not None)
    derived = tangent(job.program, moved)
    if not derived.targets:  # Its results are integers.
        return [None] * len(program.results)
    results = backend.run(*_derived_job(backend, job, derived, operands, states, tangents))
    found = dict(zip(derived.targets, results, strict=False))
    return [found.get(at) for at in range(len(program.results))]


def _summed_to(xp: Any, array: Array, like: Any) -> Array:
    """Sums over the axes that an operand was broadcast along."""
    extra = array.ndim - len(like.shape)
    axes = tuple(
        axis for axis, size in enumerate(array.shape) if size != 1 and (axis < extra or like.shape[axis - extra] == 1)
    )
    array = xp.sum(array, axis=axes, keepdims=True) if axes else array
    return cast(xp, xp.reshape(array, tuple(like.shape)) if extra else array, dtype_name(like.dtype))


def vjp(
    backend: Backend,
    job: Job,
    operands: Values,
    states: Values,
    cotangents: Values,
    wanted: Sequence[int],
    guarded: bool = True,
) -> list[Any]:
    """The cotangents of the `wanted` operands. Where the program is linear in one, its shape and type will do.

    Unless this is `guarded`, zero times infinity gives NaN, which takes a fifth of the operations.
    """
    xp, program, originals = backend.xp, job.program, operands
    lags = {at: port for at, port in enumerate(program.operands) if port.lag and port.dtype in FLOATS}
    lags = lags if _moves_a_lag(program, wanted) else {}
    if lags:
        operands, job = with_lags_applied(xp, program, operands), job._replace(program=without_lags(program))
    given = tuple(at for at, seed in enumerate(cotangents) if seed is not None and program.results[at].dtype in FLOATS)
    derived = adjoint(job.program, tuple(sorted({*wanted, *lags})), given, guarded)
    backward, arrays = _derived_job(backend, job, derived, operands, states, cotangents)
    if deferred := defer(derived.program):
        results = backend.run(backward._replace(program=deferred.program), arrays)[:-1]
        # Weights that the whole batch shares get one product, not one for each sequence.
        shared = all(prod(originals[derived.targets[at]].shape[:-1]) == 1 for at in deferred.totals)
        merged = len(job.batch) if shared and backend.can_merge_batch(results[-1]) else 0
        results = complete(xp, backend.device, derived.program, deferred, results, merged)
    else:
        results = backend.run(backward, arrays)
    found = dict(zip(derived.targets, results, strict=False))
    for at, port in lags.items() if job.steps else ():
        if port.edge in found:
            found[port.edge] = found[port.edge] + found[at][..., 0 if port.lag > 0 else -1, :]
        found[at] = lagged(xp, found[at], xp.zeros_like(found[at][..., 0, :]), -port.lag)
    for at in wanted:
        if program.operands[at].layout == "shared":
            found[at] = xp.sum(unfold(xp, found[at], program.operands[at]._replace(layout="planar")), axis=-2)
    return [_summed_to(xp, found[at], originals[at]) if at in wanted else None for at in range(len(operands))]


def vmap(xp: Any, job: Job, arrays: Sequence[Any], axes: Sequence[int | None], size: int) -> tuple[Job, list[Any]]:
    """The job with a mapped axis first in its batch. `arrays` are its operands, and then any guess."""
    moved = []
    for at, (array, axis) in enumerate(zip(arrays, axes, strict=True)):
        if axis is not None and not is_number(array):
            own = 2 if at >= len(job.program.operands) or job.program.operands[at].role == "input" else 1
            array = moveaxis(xp, array, axis, 0)
            array = xp.reshape(array, (size, *[1] * (1 + len(job.batch) + own - array.ndim), *array.shape[1:]))
        moved.append(array)
    return job._replace(batch=(size, *job.batch)), moved
