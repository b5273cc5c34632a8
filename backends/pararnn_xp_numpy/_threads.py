"""A standard thread pool. Numba's own would break forked workers and reset torch's thread count."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

from pararnn_xp import InputError

CYCLES_PER_THREAD = 500_000  # Waking a thread for less would not pay.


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


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_count(), "pararnn-xp")


def share(work: Callable[[int, int], None], count: int, threads: int) -> None:
    """Calls `work(start, stop)` on even shares of `count`, one of them in this thread."""
    first, *others = pairwise(count * thread // threads for thread in range(threads + 1))
    futures = [_pool(os.getpid()).submit(work, *bounds) for bounds in others]
    try:
        work(*first)
        for future, bounds in zip(futures, others, strict=True):
            if future.cancel():  # Its thread has yet to get a core.
                work(*bounds)
    finally:  # The workers hold bare addresses, so the caller's arrays must outlive them, even on Ctrl-C.
        interrupt = None
        futures = [future for future in futures if not future.cancel()]
        while not all(future.done() for future in futures):
            try:
                for future in futures:
                    future.exception()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt
    for future in futures:
        future.result()
