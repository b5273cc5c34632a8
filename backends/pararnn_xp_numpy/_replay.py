"""Shooting with almost no Python: the launches and array calls of one solve are recorded, and later solves repeat them.

What the core's solver does depends only on the flags that it branches on. So a recording is a tree, whose segments each
end at such a flag. A solve that comes to a branch which is not there yet goes back to the solver, which records it.
"""

import ctypes
import operator
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pararnn_xp.plugin import Borrower, Buffer, Form, Job, KernelBackend, Program, Shape, Span

from ._memory import address_of

Command = Callable[[], Any]
MAX_BYTES = 2**19  # Of one recording. A job that needs more is too large to notice the solver's Python.
STEP_BYTES = 400  # Of the Python objects for one recorded step.
_REDUCTIONS = {np.any: np.logical_or, np.all: np.logical_and, np.sum: np.add, np.max: np.maximum}


class _Tracked(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of the solver's. It is no ndarray, so that its values cannot be read without the recording knowing."""

    def __init__(self, recording: "Recording", array: np.ndarray) -> None:
        self.recording, self.array = recording, array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __getitem__(self, key: Any) -> Any:
        return self.recording.call(operator.getitem, (self, key), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        assert method == "__call__" and not options
        return self.recording.call(ufunc, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.recording.call(function, args, options)

    def __bool__(self) -> bool:
        return self.recording.branch(self.array)


def _untracked(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(_untracked, value))
    return value.array if isinstance(value, _Tracked) else value


def _command(function: Any, args: Any, options: Any, out: np.ndarray) -> Command:
    """Computes `function` again, into `out`. NumPy's wrappers take longer than the work does on so few numbers."""
    if isinstance(function, np.ufunc):
        dtype = np.result_type(*args)  # A number would be converted to this in each call.
        return partial(function, *[x if isinstance(x, np.ndarray) else np.asarray(x, dtype) for x in args], out=out)
    if function in _REDUCTIONS and len(args) == 1 and not options:
        return partial(_REDUCTIONS[function].reduce, args[0], None, None, out)
    if function is np.astype:
        return partial(out.__setitem__, ..., args[0])
    return lambda: out.__setitem__(..., function(*args, **options))


class _Segment:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.answers: list[Any] = []  # What the solver was given for each of its steps.
        self.flag: np.ndarray | None = None  # None ends the solve.
        self.branches: dict[bool, _Segment] = {}


class Recording(Borrower):
    """A launcher for a resolved job with no guess. When the job comes a second time, the solvers run on this."""

    def __init__(self, kernels: KernelBackend, job: Job, forms: Sequence[Form]) -> None:
        super().__init__(np, "cpu")
        self.kernels, self.job, self.forms = kernels, job, (*forms, Form.contiguous((4,), "float32"))
        self.split = struct.Struct("8s" * len(self.forms)).unpack
        self.words: list[bytes] = []  # Those of the present call, and then those that never change.
        self.roots: dict[bool, _Segment] = {}
        self.calls = self.nbytes = 0
        self.in_use = threading.Lock()  # It keeps the solver's arrays, so it serves one thread at a time.

    def __call__(self, words: bytes) -> None:
        self.calls += 1
        if self.calls > 1 and self.in_use.acquire(blocking=False):
            try:
                if self.nbytes <= MAX_BYTES:
                    return self._replay(words)
            finally:
                self.in_use.release()
        self._solve(self.kernels, memoryview(words).cast("q"))

    def _solve(self, backend: Any, addresses: Iterable[int]) -> None:
        buffers, count = list(map(Buffer, addresses, self.forms)), len(self.job.program.operands)
        backend.fill_by_sweeps(self.job, buffers[:count], (), buffers[count:], backend.store)

    def _replay(self, words: bytes) -> None:
        self.words[: len(self.forms)] = self.split(words)
        branches, taken, done = self.roots, True, []
        with np.errstate(all="ignore"):
            while segment := branches.get(taken):
                for command in segment.commands:
                    command()
                if segment.flag is None:
                    return
                branches, taken = segment.branches, bool(segment.flag)
                done.append((segment, taken))
        self._replayed = deque(answer for segment, flag in done for answer in (*segment.answers, flag))
        self._segment, self._fork = _Segment(), (branches, taken)
        self._solve(self, range(len(self.forms)))  # A buffer's address is then its place among the words.
        self._fork[0][self._fork[1]] = self._segment
        if self.nbytes > MAX_BYTES:
            del self.roots, self.words, self._segment, self._fork

    def _step(self, take: Callable[[], tuple[Any, Command | None]]) -> Any:
        """A step that was replayed in this very solve has left its result, and is not taken again."""
        if self._replayed:
            return self._replayed.popleft()
        answer, command = take()
        self.nbytes += STEP_BYTES + (answer.array.nbytes if isinstance(answer, _Tracked) else 0)
        if self.nbytes <= MAX_BYTES:
            self._segment.answers.append(answer)
            self._segment.commands += [command] if command else []
        return answer

    def branch(self, flag: np.ndarray) -> bool:
        if self._replayed:
            return self._replayed.popleft()
        segment, (branches, taken) = self._segment, self._fork
        segment.flag, branches[taken] = flag, segment
        self._segment, self._fork = _Segment(), (segment.branches, bool(flag))
        return bool(flag)

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self._step(lambda: (_Tracked(self, np.empty(shape, dtype)), None))

    def call(self, function: Any, args: Any, options: Any) -> Any:
        def take() -> tuple[Any, Command | None]:
            result = function(*(plain := _untracked(args)), **options)
            if isinstance(result, tuple):  # Of `broadcast_arrays`, whose results are views.
                return tuple(_Tracked(self, each) for each in result), None
            out = np.asarray(result)
            is_view = any(np.may_share_memory(out, each) for each in plain if isinstance(each, np.ndarray))
            return _Tracked(self, out), None if is_view else _command(function, plain, options, out)

        return self._step(take)

    def launch(self, program: Program, span: Span, operands: Sequence[Any], results: list[Any]) -> list[Any]:
        def take() -> tuple[Any, Command]:
            arrays = [each.array if isinstance(each, _Tracked) else each for each in (*operands, *results)]
            (own, launcher), places, words = self.kernels.located_launcher(program, span, arrays), [], self.words
            for at, array in enumerate(arrays):
                places.append(array.pointer if isinstance(array, Buffer) else len(words))
                words.append(own[8 * at : 8 * at + 8])
            pick, varies = operator.itemgetter(*places), any(isinstance(array, Buffer) for array in arrays)
            (command := (lambda: launcher(b"".join(pick(words)))) if varies else partial(launcher, own))()
            return arrays, command  # The arrays must live as long as their addresses are used.

        self._step(take)
        return results

    def store(self, buffer: Buffer, value: Any) -> None:
        array = _untracked(value)
        array = array if array.flags.c_contiguous else self.call(np.copy, (value, "C"), {}).array
        words, at, source = self.words, buffer.pointer, address_of(array)

        def take() -> tuple[Any, Command]:
            (command := lambda: ctypes.memmove(int.from_bytes(words[at], sys.byteorder), source, array.nbytes))()
            return array, command

        self._step(take)
