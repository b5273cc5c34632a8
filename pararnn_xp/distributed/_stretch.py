"""From one rank's arguments to its job, and from its results to a `Solution`."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from .._api.problem import Problem
from .._api.solve import Solution
from .._arrays import Array, dtype_name, is_array, namespace
from .._capture.arguments import INPUTS, LENGTHS, PARAMS, STATE
from .._capture.capture import Untraced
from .._errors import InputError, TraceError
from .._solvers.job import Job
from .._solvers.options import Method, Sequential, as_method


class Stretch(Problem):
    """A checked and traced call on one stretch of time. Making one involves no other rank."""

    def __init__(self, step: Any, nested: Any, method: str | Method, backend: str, reverse: bool, steps: Any) -> None:
        """`nested` holds h0, xs, params, lengths, resets and guess."""
        options, lengths = as_method(method), nested[LENGTHS]
        self.lengths = lengths  # They count from the start of all time, and the stretch's place is not yet known.
        blank = namespace(lengths).zeros_like(lengths) if is_array(lengths) else lengths
        super().__init__(step, (*nested[:LENGTHS], blank, *nested[LENGTHS + 1 :]), backend, reverse, steps)
        if self.arguments.converts:
            raise InputError(f"h0 must be an array of {backend}, not of {self.arguments.library}.")
        if isinstance(self.captured, Untraced):
            raise TraceError(
                f"Across devices the step must be Array API code that can be traced, but {self.captured.reason}"
            )
        self.job = Job(self.captured.trace.program, options, self.batch, self.steps)
        self.guess = self.trajectory()

    def terms(self) -> dict[str, str]:
        """What all ranks must agree on, as text, by name. The most telling come first."""
        arguments, terms, graph = self.arguments, {}, self.job._replace(method=Sequential()).encode()
        for group in (STATE, INPUTS, PARAMS):
            for at, leaf in enumerate(arguments.groups[group]):
                if is_array(leaf):
                    sizes = [str(size) for size in leaf.shape]
                    shape = ", ".join([*sizes[:-2], "T", sizes[-1]] if group == INPUTS else sizes)
                    terms[arguments.name(group, at)] = f"{dtype_name(leaf.dtype)} ({shape})"
        return terms | {
            "lengths": "None" if self.lengths is None else str(self.lengths.tolist()),
            "resets": "given" if arguments.resets else "None",
            "guess": "given" if self.guess else "None",
            "the batch shape": str(self.batch),
            "reverse": str(self.reverse),
            "method": repr(self.job.method),
            "the step": f"the graph {sha256(graph.encode()).hexdigest()[:12]}",
        }

    def job_operands(self, offset: Any, total: int) -> list[Array]:
        """For a stretch that begins `offset` steps into all `total`."""
        valid, restart = self.call.masks
        if self.lengths is not None:
            time = offset + self.backend.xp.arange(self.steps, device=self.backend.device)[:, None]
            valid, last = self.arguments.within(self.lengths, time, total, "the steps on all ranks", self.reverse)
            restart = restart | last if self.reverse else restart
        return self.backend.operands(self.plan("solve"), self.operands([valid, restart]).flat())

    def solution(self, results: Sequence[Array]) -> Solution:
        """From what `run` returns."""
        return Solution(*self.restored(results[:-1], results[-1], self.arguments))
