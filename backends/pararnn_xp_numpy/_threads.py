"""Shares a sweep out among threads, in slices of time short enough for Ctrl-C to get through between them.

Numba's pool would break forked workers and reset torch's thread count. The standard library's takes no more work once
the main thread has ended.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from queue import SimpleQueue

from pararnn_xp import InputError

CYCLES_PER_THREAD = 500_000  # Waking a thread for less would not pay.
FIRST_SLICE_CYCLES = 2e6  # An estimate can be hundreds of times too low, so later slices go by the clock.
SLICE_SECONDS, SLICE_GROWTH = 0.1, 16

_C = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
_FloatSettings = ctypes.c_uint64 * 8  # Room for any processor's `fenv_t`.

Work = Callable[[int, int], Iterator[None]]  # Of the lanes or vectors from a first to a last. It yields between slices.


@cache
def thread_count() -> int:
    setting = os.environ.get("PARARNN_XP_THREADS")
    if setting and not (setting.isdecimal() and int(setting)):
        raise InputError(f"PARARNN_XP_THREADS must be a positive integer, not {setting!r}.")
    if setting:
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(shares: int, cycles: float) -> int:
    """How many threads some work deserves, which can be cut into at most so many shares."""
    return max(1, min(thread_count(), shares, int(cycles // CYCLES_PER_THREAD)))


def slices(first: int, last: int, tile: int, steps: int, cycles: float) -> Iterator[tuple[int, int, int, int]]:
    """Cuts lanes into (first lane, last lane, first step, last step), given the `cycles` for one step of one lane.

    A slice is some whole tiles through all of time, or one tile through a part of it.
    """
    budget, step = FIRST_SLICE_CYCLES / cycles, 0
    while first < last:
        tiles = 0 if step else int(budget / (tile * max(steps, 1)))
        end = min(last, first + tile * max(tiles, 1))
        stop = steps if tiles else min(steps, step + 1 + int(budget / tile))
        done, start = (end - first) * max(stop - step, 1), time.perf_counter()
        yield first, end, step, stop
        budget = min(budget * SLICE_GROWTH, done * SLICE_SECONDS / max(time.perf_counter() - start, 1e-9))
        first, step = (end, 0) if stop == steps else (first, stop)


def _serve(tasks: SimpleQueue[tuple[Future[None], Callable[[], None]]]) -> None:
    while True:
        future, task = tasks.get()
        if future.set_running_or_notify_cancel():
            try:
                task()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)
        del future, task


@cache
def _queue(process: int) -> SimpleQueue[tuple[Future[None], Callable[[], None]]]:
    """One for each process, since a forked child has none of its parent's threads."""
    tasks: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
    with suppress(RuntimeError):  # If no thread can start, the caller does every share.
        for _ in range(thread_count()):
            threading.Thread(target=_serve, args=(tasks,), name="pararnn-xp", daemon=True).start()
    return tasks


def share(work: Work, count: int, threads: int) -> None:
    """Does `work` on even shares of `count`, one of them in this thread."""
    abandoned = False

    def run(bounds: tuple[int, int]) -> None:
        for _ in work(*bounds):
            if abandoned:
                return

    def run_as_caller(bounds: tuple[int, int]) -> None:
        """XLA, for one, has its threads flush subnormal numbers. A lane's result must not depend on its thread."""
        _C.fesetenv(settings)
        run(bounds)

    if threads == 1:
        return run((0, count))
    _C.fegetenv(settings := _FloatSettings())
    first, *others = pairwise(count * thread // threads for thread in range(threads + 1))
    futures: list[Future[None]] = [Future() for _ in others]
    try:
        for future, bounds in zip(futures, others, strict=True):
            _queue(os.getpid()).put((future, partial(run_as_caller, bounds)))
        run(first)
        for future, bounds in zip(futures, others, strict=True):
            if future.cancel():  # Its thread has yet to get a core.
                run(bounds)
        for future in futures:
            if not future.cancelled():
                future.result()
    except BaseException:  # The workers hold bare addresses, so the caller's arrays must outlive them, even on Ctrl-C.
        abandoned = True
        while not all(future.cancel() or future.done() for future in futures):
            with suppress(KeyboardInterrupt):
                time.sleep(1e-3)
        raise
