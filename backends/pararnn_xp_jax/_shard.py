"""Inside `shard_map`: types that say which axes a value varies along, and a device as one rank of a sequence."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pararnn_xp.distributed import Rank
from pararnn_xp.plugin import Array, Borrower, Job, Program, Shape, Span

from ._callback import planner, sweep_call
from ._control_flow import LaxBackend

Axis = tuple[Hashable, ...]  # The mesh's axes that time is shared out along, if any.


def as_arrays(program: Program, operands: Sequence[Any]) -> list[Array]:
    ports = zip(operands, program.operands, strict=True)
    return [np.full(1, x, port.dtype) if isinstance(x, (int, float)) else x for x, port in ports]


def varying_axes(tree: Any) -> set[Hashable]:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return set()
    return {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}


def varying(tree: Any, axes: Iterable[Hashable]) -> Any:
    """The same values, typed as varying along the axes. The transpose of this sums a gradient over them."""

    def cast(leaf: Array) -> Array:
        missing = tuple(axis for axis in ordered if axis not in jax.typeof(leaf).manual_axis_type.varying)
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    ordered = [axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis in axes]
    return jax.tree.map(cast, tree) if ordered else tree


def typed_like(array: Array, kind: Any) -> Array:
    """The same values, sharded and varying as the type `kind` is."""
    array = jax.reshard(array, kind.sharding) if any(kind.sharding.spec) else array
    return varying(array, kind.manual_axis_type.varying)


def _loosened(tree: Any) -> Any:
    return varying(tree, jax.sharding.get_abstract_mesh().manual_axes)


class Varying(LaxBackend):
    """For lowering, when types no longer matter: all that control flow carries varies along every axis."""

    def loop(self, body: Any, carry: Any, inputs: Sequence[Array], steps: int, reverse: bool) -> tuple[Any, Any]:
        return super().loop(lambda *args: _loosened(body(*args)), _loosened(carry), inputs, steps, reverse)

    def while_loop(self, condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
        return super().while_loop(condition, lambda carry: _loosened(body(carry)), _loosened(carry))

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return super().cond(condition, lambda: _loosened(then()), lambda: _loosened(otherwise()))


class ArrayBorrower(Borrower, Varying):
    def __init__(self, platform: str | None) -> None:
        super().__init__(platform=platform or "other")
        self.kernels = planner(platform)

    def empty(self, shape: Shape, dtype: str) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def launch(self, program: Program, span: Span, operands: Sequence[Array], results: list[Any]) -> list[Array]:
        return sweep_call(program, span, as_arrays(program, operands), results, self.platform)


class Shard(Rank, ArrayBorrower):
    """`compute(job, arrays)` solves a job on this device alone."""

    def __init__(self, axis: Axis, platform: str | None = None, compute: Any = None) -> None:
        super().__init__(platform)
        self.axis, self.compute = axis, compute
        self.index, self.size = lax.axis_index(axis), lax.axis_size(axis)

    def solve(self, job: Job, arrays: Sequence[Array]) -> list[Array]:
        """What the primitive gives: `run`, with the state kept on the last rank alone."""
        operands, parts = len(job.program.operands), len(job.program.state)
        results = self.run(job, arrays[:operands], arrays[operands:])
        last = self.index == self.first(not job.program.reverse)
        return [*(jnp.where(last, part, jnp.zeros_like(part)) for part in results[:parts]), *results[parts:]]

    def gather(self, array: Array) -> Array:
        return lax.all_gather(varying(array, self.axis), self.axis)

    def alone(self, job: Job, operands: Sequence[Array]) -> list[Array]:
        return self.compute(job, operands)[:-1]
