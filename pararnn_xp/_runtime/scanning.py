"""Runs a scan's plan on a backend: its parts in turn, and time in blocks wherever that saves memory."""

from collections.abc import Sequence
from math import isqrt
from typing import Any, NamedTuple

from .._arrays import Array, is_array
from .._codegen.dense import has_kernel, stage
from .._graph.evaluate import Matmul, evaluate
from .._program.scan_plan import Part, ScanPlan
from .._solvers.job import Job
from .._solvers.options import Auto, Method, Sequential

BLOCK_BYTES = 2**21  # Of the streams that parts hand to each other in one block.
CHECKPOINT_BYTES = 2**23  # A gradient keeps every step's carry as long as they fit in this.
MIN_SPLIT_LANES = 16  # A kernel does fewer lanes in one piece as fast as it would side by side.

Named = dict[int, Any]  # Arrays and numbers, by their places in the step's graph.


class Scanning(NamedTuple):
    """A plan on a backend, with the parts that suit its method and length."""

    backend: Any
    plan: ScanPlan
    method: Method
    parts: list[Part]
    main: Part
    handed_bytes: int

    @staticmethod
    def of(backend: Any, plan: ScanPlan, method: Method, steps: int) -> "Scanning":
        whole, apart = (Scanning(backend, plan, method, *split) for split in (plan.whole, plan.apart))
        if plan.apart is plan.whole or whole.main.plan is None:
            return whole
        if not isinstance(method, (Auto, Sequential)):
            return apart
        # A dense cell's kernel is wide in itself, and then a second lane is enough to outweigh handing streams on.
        program = whole.main.plan.program
        is_narrow = (
            whole.main.lanes < (2 if stage(program) else MIN_SPLIT_LANES) and apart.main.lanes >= MIN_SPLIT_LANES
        )
        loop = Scanning(backend, plan, method, *plan.for_lanes) if is_narrow or not has_kernel(program) else whole
        if isinstance(method, Sequential) or not backend.capabilities.kernels:
            return loop
        steps = backend.present(steps)
        return apart if apart.iterates(steps) and (loop is not whole or not whole.iterates(steps)) else loop

    def iterates(self, steps: int) -> bool:
        job = self.job(self.main, self.block(steps, needs_gradient=False))
        return self.backend.runner(job).iterates(job)

    def job(self, part: Part, steps: int) -> Job:
        assert part.plan
        is_main = part is self.main or isinstance(self.method, Sequential)
        return Job(part.plan.program, self.method if is_main else Sequential(), part.batch, steps)

    def block(self, steps: int, needs_gradient: bool) -> int:
        """How many steps run at once. What is held for them should not outweigh what the caller asked for."""
        plan, size = self.plan, steps
        given, stored, carried, handed = plan.given_bytes, plan.stored_bytes, plan.carried_bytes, self.handed_bytes
        if handed > stored and handed * steps > BLOCK_BYTES:
            size = max(1, BLOCK_BYTES // handed)
        if needs_gradient and carried > given + stored and carried * steps > CHECKPOINT_BYTES:
            # The checkpoints and one block's carries take least room together when they are equally many.
            size = max(min(size, CHECKPOINT_BYTES // carried), isqrt(steps))
        return size

    def run(self, values: Named, steps: int) -> tuple[list[Array], list[Array]]:
        """The last carry, and `ys`."""
        backend, plan, xp = self.backend, self.plan, self.backend.xp
        needs_gradient = backend.capabilities.gradients and any(
            map(backend.needs_gradient, filter(is_array, values.values()))
        )
        if (size := self.block(steps, needs_gradient)) >= steps:
            return self.run_block(values, steps)

        steps, carry = int(steps), [values[at] for at in plan.carry]
        # Blocks that divide the length are views. A compiler would copy the inputs to cut a shorter one off.
        size = next((each for each in range(size, size // 2, -1) if steps % each == 0), size)
        count, spare = divmod(steps, size)

        def advance(carry: list[Array], inputs: Sequence[Array], steps: int = size) -> tuple[list[Array], list[Array]]:
            return self.run_block(
                values | dict(zip([*plan.carry, *plan.inputs], [*carry, *inputs], strict=True)), steps
            )

        if needs_gradient:
            advance = backend.recomputed(advance, keeps_only_arguments=len(self.parts) == 1)
        inputs, order = [values[at] for at in plan.inputs], -1 if plan.reverse else 1
        if spare:
            cut = steps - spare if plan.reverse else spare
            first, rest = (slice(0, cut), slice(cut, steps))[::order]
            carry, heads = advance(carry, [x[first, ...] for x in inputs], steps=spare)
            inputs = [x[rest, ...] for x in inputs]
        blocks = [xp.reshape(x, (count, size, *x.shape[1:])) for x in inputs]
        carry, rows = backend.loop(advance, carry, blocks, count, plan.reverse)
        ys = [xp.reshape(each, (count * size, *each.shape[2:])) for each in rows]
        return carry, [xp.concat(pair[::order], axis=0) for pair in zip(heads, ys, strict=True)] if spare else ys

    def run_block(self, values: Named, steps: int) -> tuple[list[Array], list[Array]]:
        final: Named = {}
        streams: Named = {}
        for part in self.parts:
            results = self.run_part(part, self.taken(part, values, streams), steps)
            final.update(zip(part.carry, results, strict=False))
            streams.update(zip(part.outputs, results[len(part.carry) :], strict=True))
        ys = [streams[at] for at in self.plan.ys] if len(self.parts) > 1 else results[len(part.carry) :]
        return [final[at] for at in self.plan.carry], ys

    @staticmethod
    def taken(part: Part, values: Named, streams: Named) -> list[Any]:
        """A carried value has a name in both: in `values` for the first step, and in `streams` for every step."""
        return [streams[at] if at in streams and at not in part.carry else values[at] for at in part.takes]

    def run_part(self, part: Part, leaves: Sequence[Any], steps: int) -> list[Array]:
        backend, xp = self.backend, self.backend.xp
        if part.plan is None:
            return mapped(xp, backend.device, backend.project, part, leaves, steps)
        results = backend.run(self.job(part, steps), backend.operands(part.plan, leaves))
        return [placement.apply(xp, result) for placement, result in zip(part.placements, results, strict=False)]


def mapped(xp: Any, device: Any, project: Matmul, part: Part, leaves: Sequence[Any], steps: int) -> list[Array]:
    """The outputs of a part that has no carry, as new arrays."""
    found = zip(evaluate(part.graph, xp, device, leaves, project), part.graph.results, strict=True)
    return [xp.concat([xp.broadcast_to(value, (steps, *node.shape))], axis=0) for value, node in found]
