"""Shooting with almost no Python: the launches and array calls of one solve are recorded, and later solves repeat them.

What the core's solver does depends only on the flags that it branches on. So a recording is a tree, whose paths each
end at such a flag. A solve that comes to a branch which is not there yet goes back to the solver, which records it.
"""

import ctypes
import operator
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pararnn_xp.plugin import Buffer, Shape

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
        return partial(function, *[np.asarray(x) if isinstance(x, np.generic) else x for x in args], out=out)
    if function in _REDUCTIONS and len(args) == 1 and not options:
        return partial(_REDUCTIONS[function].reduce, args[0], None, None, out)
    if function is np.astype:
        return partial(out.__setitem__, ..., args[0])
    return lambda: out.__setitem__(..., function(*args, **options))


class _Path:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.answers: list[Any] = []  # What the solver was given for each of its steps.
        self.flag: np.ndarray | None = None  # None ends the solve.
        self.branches: dict[bool, _Path] = {}


class Recording:
    """It keeps all the solver's arrays, so it serves one thread at a time."""

    def __init__(self, count: int, solve: Callable[["Recording"], None]) -> None:
        """`solve` runs the solver with this for its arrays and launches. Its `Buffer`s point at the `count` words."""
        self.solve, self.count, self.split = solve, count, struct.Struct("8s" * count).unpack
        self.words: list[bytes] = [b""] * count  # Those of the present call, and then those that never change.
        self.roots: dict[bool, _Path] = {}
        self.nbytes, self.is_abandoned = 0, False

    def run(self, words: bytes) -> None:
        self.words[: self.count] = self.split(words)
        branches, taken, done = self.roots, True, []
        with np.errstate(all="ignore"):
            while path := branches.get(taken):
                for command in path.commands:
                    command()
                if path.flag is None:
                    return
                branches, taken = path.branches, bool(path.flag)
                done.append((path, taken))
        self._replayed = deque(answer for path, flag in done for answer in (*path.answers, flag))
        self._path, self._fork = _Path(), (branches, taken)
        self.solve(self)
        self._fork[0][self._fork[1]] = self._path
        if self.is_abandoned:
            self.roots, self.words = {}, []
            del self._path, self._fork

    def _step(self, take: Callable[[], tuple[Any, Command | None]]) -> Any:
        """A step that was replayed in this very solve has left its result, and is not taken again."""
        if self._replayed:
            return self._replayed.popleft()
        answer, command = take()
        self.nbytes += STEP_BYTES + (answer.array.nbytes if isinstance(answer, _Tracked) else 0)
        self.is_abandoned = self.nbytes > MAX_BYTES
        if not self.is_abandoned:
            self._path.answers.append(answer)
            self._path.commands += [command] if command else []
        return answer

    def branch(self, flag: np.ndarray) -> bool:
        if self._replayed:
            return self._replayed.popleft()
        path, (branches, taken) = self._path, self._fork
        path.flag, branches[taken] = flag, path
        self._path, self._fork = _Path(), (path.branches, bool(flag))
        return bool(flag)

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self._step(lambda: (_Tracked(self, np.empty(shape, dtype)), None))

    def call(self, function: Any, args: Any, options: Any) -> Any:
        def tracked(result: Any, plain: Any) -> tuple[_Tracked, Command | None]:
            sources = [each for each in plain if isinstance(each, np.ndarray)]
            is_view = any(np.may_share_memory(result, each) for each in sources)
            return _Tracked(self, out := np.asarray(result)), None if is_view else _command(
                function, plain, options, out
            )

        def take() -> tuple[Any, Command | None]:
            plain = _untracked(args)
            result = function(*plain, **options)
            if isinstance(result, tuple):  # Of `broadcast_arrays`, whose results are views.
                return tuple(_Tracked(self, each) for each in result), None
            return tracked(result, plain)

        return self._step(take)

    def launch(self, launcher_for: Callable[[Any], tuple[bytes, Any]], arrays: Sequence[Any]) -> None:
        """`launcher_for(arrays)` gives their words, and the launcher."""

        def take() -> tuple[Any, Command]:
            plain = [each.array if isinstance(each, _Tracked) else each for each in arrays]
            (own, launcher), places, words = launcher_for(plain), [], self.words
            for at, array in enumerate(arrays):
                places.append(array.pointer if isinstance(array, Buffer) else len(words))
                words.append(own[8 * at : 8 * at + 8])
            pick, join = operator.itemgetter(*places), b"".join
            (command := lambda: launcher(join(pick(words))))()
            return plain, command  # The arrays must live as long as their addresses are used.

        self._step(take)

    def store(self, buffer: Buffer, value: Any) -> None:
        """Copies a value to one of the call's results."""
        value = value if isinstance(value, _Tracked) else _Tracked(self, value)
        array = value.array if value.array.flags.c_contiguous else self.call(np.copy, (value, "C"), {}).array
        words, at, source = self.words, buffer.pointer, address_of(array)

        def take() -> tuple[Any, Command]:
            (command := lambda: ctypes.memmove(int.from_bytes(words[at], sys.byteorder), source, array.nbytes))()
            return array, command

        self._step(take)
