"""What the backends that generate kernels share. One supplies a sweep over raw memory, and gets the rest."""

import operator
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

from .._arrays import Array, Shape, dtype_name, dtype_named
from .._codegen.addressing import Form
from .._codegen.dense import has_kernel
from .._program.program import Program
from .._program.spans import Span
from .._solvers.dispatch import solver_programs
from .._solvers.job import Job
from .._solvers.options import Auto, Method, Sequential
from .launching import LaunchingBackend

MAX_LAUNCHERS = 256  # For each program. They are cheap to make again, and lengths may be endless.
Launcher = Callable[[bytes], None]


class Buffer(NamedTuple):
    """Memory that another framework owns. Kernels take it wherever they take an array."""

    pointer: int
    form: Form


class _Prepared(NamedTuple):
    job: Job
    result_types: list[tuple[Shape, str]]
    solver: Launcher | None


_FLOAT, _INTEGER = Form("float64", None, ()), Form("int64", None, ())


def _named(forms: Sequence[tuple[Any, ...]]) -> tuple[Form, ...]:
    return tuple(Form(dtype_name(dtype), shape, strides) for dtype, shape, strides in forms)


class KernelBackend(LaunchingBackend):
    """Runs every program that unrolls, or falls into stages, as a kernel, and leaves the rest to the core."""

    @classmethod
    @abstractmethod
    def borrow(cls, device: int, stream: int) -> AbstractContextManager["KernelBackend"]:
        """The backend on another framework's device and stream, for `fill`."""

    @abstractmethod
    def pointer(self, array: Array) -> int:
        """The address of an array's first element. Its `strides` must be in bytes, as NumPy's are."""

    @abstractmethod
    def view(self, buffer: Buffer) -> Array:
        """The buffer as an array, without a copy."""

    @abstractmethod
    def launcher(self, program: Program, span: Span, forms: tuple[Form, ...]) -> Launcher:
        """Compiles a sweep. The launcher takes eight bytes for each array: its address, or a number itself."""

    @abstractmethod
    def solver(self, job: Job, forms: tuple[Form, ...]) -> Launcher | None:
        """Compiles a whole resolved job into one launch, if it can. Otherwise the core iterates, with sweeps.

        `forms` are those of the operands, the guess and the results. The launcher also takes the addresses
        of the status and of any scratch memory.
        """

    @classmethod
    def as_pairs(cls, xp: Any, array: Array) -> Array:
        return array[..., None].view(array.real.dtype)

    @classmethod
    def as_complex(cls, xp: Any, pairs: Array) -> Array:
        return xp.ascontiguousarray(pairs).view(xp.promote_types(pairs.dtype, xp.complex64))[..., 0]

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self.xp.empty(shape, dtype=dtype_named(self.xp, dtype))

    def locate(self, arrays: Sequence[Any]) -> tuple[bytes, tuple[Any, ...]]:
        """What a launcher takes for these arrays, buffers and numbers; and their forms, with types yet unnamed."""
        words, forms, codes = [], [], ""
        for array in arrays:
            kind = type(array)
            if kind is Buffer:
                word, form = array
            elif kind is float or kind is int:
                word, form = array, _FLOAT if kind is float else _INTEGER
            else:
                word, form = self.pointer(array), (array.dtype, array.shape, array.strides)
            words.append(word)
            forms.append(form)
            codes += "d" if kind is float else "q"
        return struct.pack(codes, *words), tuple(forms)

    def remembered(self, program: Program, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """What `make` gives, worked out once for this backend, program and key."""
        known = program.derived.setdefault(type(self), {})
        found = known.get(key, known)
        if found is known:
            if len(known) >= MAX_LAUNCHERS:
                known.clear()
            found = known[key] = make()
        return found

    def launch(self, program: Program, span: Span, operands: Sequence[Array], results: list[Array]) -> list[Array]:
        if all(span.batch):
            words, launcher = self.located_launcher(program, span, [*operands, *results])
            launcher(words)
        return results

    def located_launcher(self, program: Program, span: Span, arrays: Sequence[Any]) -> tuple[bytes, Launcher]:
        words, forms = self.locate(arrays)
        return words, self.remembered(program, (span, forms), lambda: self.launcher(program, span, _named(forms)))

    def compile_ahead(self, program: Program, forms: Sequence[Form]) -> None:
        """Compiles what `auto` might choose at another length or batch size, so that no later call waits."""

    def scratch_bytes(self, job: Job) -> int:
        """How much scratch memory a job's solver needs."""
        return 0

    def allocates_in_fill(self, job: Job) -> bool:
        """Whether `fill` would take memory from a pool of its own, for which the framework's may have left no room.

        The framework then runs the job through a `Driver`.
        """
        return False

    def filled_types(self, job: Job) -> list[tuple[Shape, str]]:
        """The shapes and types of what `fill` fills: `result_types`, and then any scratch memory."""

        def types() -> list[tuple[Shape, str]]:
            size = self.scratch_bytes(self.resolve(job))
            return job.result_types() + ([((size,), "uint8")] if size else [])

        return self.remembered(job.program, ("types", job[1:]), types)

    def has_kernels(self, job: Job) -> bool:
        """Whether all of the job runs on kernels."""

        def check() -> bool:
            if not has_kernel(job.program):
                return False
            method = self.resolve(job).method
            return isinstance(method, Sequential) or all(map(has_kernel, self.iteration_programs(job.program, method)))

        return self.remembered(job.program, ("kernels", job[1:]), check)

    def iterates(self, job: Job) -> bool:
        return self.remembered(job.program, ("iterates", job[1:]), partial(super().iterates, job))

    @classmethod
    def iteration_programs(cls, program: Program, method: Method) -> list[Program]:
        """The programs that an iterative method needs kernels for. The first holds the cell."""
        return solver_programs(program, method)

    def _prepare(self, job: Job, forms: tuple[Form, ...]) -> _Prepared:
        resolved = self.resolve(job)
        if not (has_kernel(job.program) and job.program.state and all(job.batch)):
            return _Prepared(resolved, [], None)
        if isinstance(job.method, Auto) and not self.obstacle(job):
            self.compile_ahead(job.program, forms[: len(job.program.operands)])
        results = self.filled_types(job)
        written = [Form.contiguous(*result) for result in results[: len(job.program.results)]]
        return _Prepared(resolved, results, self.solver(resolved, (*forms, *written)))

    def _prepared(self, job: Job, operands: Sequence[Any], guess: Sequence[Any]) -> tuple[bytes, _Prepared]:
        """The arrays' words, and what was worked out for their forms. The loop has no use for a guess."""
        guess = () if guess and isinstance(self.resolve(job).method, Sequential) else guess
        words, forms = self.locate([*operands, *guess])
        return words, self.remembered(job.program, (job[1:], forms), lambda: self._prepare(job, _named(forms)))

    def run(self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Any = None) -> list[Array]:
        words, (job, types, solver) = self._prepared(job, operands, guess)
        if solver is None or outputs is not None:
            return self.run_solvers(job, operands, guess, outputs)
        results = [self.empty(*each) for each in types]
        solver(words + struct.pack("q" * len(results), *map(self.pointer, results)))
        return results[: len(job.program.results) + 1]

    def executable(self, job: Job, operands: Sequence[Array]) -> Callable[[Sequence[Array]], list[Array]]:
        overridden = type(self).run is not KernelBackend.run
        return (not overridden and self.direct(job, operands, self.empty, self.pointer)) or partial(self.run, job)

    def direct(self, job: Job, operands: Sequence[Any], empty: Any, pointer: Callable[[Any], int]) -> Any:
        """`run` with nothing left to look up, for any library's operands in these forms; or None without a `solver`.

        `empty(shape, dtype)` makes one of its arrays, and `pointer` gives an array's address.
        """
        job, types, solver = self._prepared(job, operands, ())[1]
        if solver is None:
            return None
        count = len(job.program.results) + 1
        readers = [type(each) if type(each) in (float, int) else pointer for each in (*operands, *types)]
        pack = struct.Struct("".join("d" if reader is float else "q" for reader in readers)).pack

        def call(operands: Sequence[Any]) -> list[Array]:
            results = list(starmap(empty, types))
            solver(pack(*map(operator.call, readers, (*operands, *results))))
            return results[:count]

        return call

    def fill(self, job: Job, operands: Sequence[Any], guess: Sequence[Buffer], results: Sequence[int]) -> None:
        """`run` on another framework's memory, for a job that `has_kernels`.

        Operands are buffers or numbers. `results` are the addresses of contiguous arrays of `filled_types`.
        """
        words, (job, _, solver) = self._prepared(job, operands, guess)
        if solver is not None:
            return solver(words + struct.pack("q" * len(results), *results))
        buffers = [Buffer(at, Form.contiguous(*each)) for at, each in zip(results, self.filled_types(job), strict=True)]
        carry, others = job.program.split_carry(operands)
        self.fill_by_sweeps(job, [*map(self.view, carry), *others], [*map(self.view, guess)], buffers, self.store)

    def store(self, buffer: Buffer, value: Array) -> None:
        self.view(buffer)[...] = value
