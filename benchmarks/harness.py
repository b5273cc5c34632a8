"""Checks a case, times it beside its peers, and weighs it."""

import cProfile
import ctypes
import pstats
import re
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

Call = Callable[[], Any]  # It returns once its work is done, on whatever device.


class Peer(NamedTuple):
    """A peer's call in its own layout and settings. Neither of those is changed while it is being timed."""

    call: Call
    comparable: Callable[[Any], Any] = lambda result: result  # Its result in our layout, or None if it has no such.
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __call__(self) -> Any:
        return self.call()


def _as_peer(call: Call) -> Peer:
    return call if isinstance(call, Peer) else Peer(call)


class Case(NamedTuple):
    """`goal` is the least speed-up over the fastest peer; or, with no peer, the most milliseconds."""

    name: str
    ours: Mapping[str, Call]  # By interface.
    peers: Mapping[str, Call]  # By name, and after a comma by variant.
    want: Call | None  # The right result. With None, the case has checked its own.
    goal: float | None = 1
    tolerance: float = 1e-4  # Of each array's largest value.
    device: str = "cpu"


class Row(NamedTuple):
    """What was measured, in milliseconds."""

    name: str
    ours: Mapping[str, float]
    goal: float | None
    peer: str = ""
    peer_time: float = 0
    megabytes: float | None = None
    profile: str = ""

    @property
    def met(self) -> bool:
        slowest = max(self.ours.values())
        return self.goal is None or (self.peer_time / slowest >= self.goal if self.peer else slowest <= self.goal)


def _on_host(array: Any) -> np.ndarray:
    if torch.is_tensor(array):
        array = (array if array.is_complex() else array.double()).numpy(force=True)
    array = np.asarray(array.get() if hasattr(array, "get") else array)
    return array if np.iscomplexobj(array) else array.astype(float)


def unchecked(peer: Call) -> Call:
    """A peer whose result is not comparable with ours."""
    return _as_peer(peer)._replace(comparable=lambda result: None)


def check(case: Case) -> None:
    """Peers are checked too, but loosely: a wrong peer would be doing other work."""
    wanted = [_on_host(array) for array in jax.tree.leaves(case.want())]
    for calls, tolerance in ((case.ours, case.tolerance), (case.peers, max(case.tolerance, 0.05))):
        for name, call in calls.items():
            found = jax.tree.leaves(_as_peer(call).comparable(call()))
            for got, want in zip(map(_on_host, found), wanted, strict=True) if found else ():
                error = abs(got - want).max(initial=0)
                assert got.shape == want.shape, f"{case.name}: {name} has the shape {got.shape}, not {want.shape}."
                assert error <= tolerance * abs(want).max(initial=0), f"{case.name}: {name} is off by {error:.2g}."


def fastest(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """Each one's best time. They take turns, so that all meet the same noise."""
    best = dict.fromkeys(calls, np.inf)
    for turn in range(rounds):
        for name, call in calls.items():
            if turn and best[name] > max(300, 10 * min(best.values())):  # Too far behind for noise to matter.
                continue
            time.sleep(0.015)  # The last one's threads spin for a while, and would take this one's cores.
            with _as_peer(call).settings():
                timed, start = _as_peer(call).call, time.perf_counter()
                while (before := time.perf_counter()) - start < 0.03:
                    timed()
                    best[name] = min(best[name], 1e3 * (time.perf_counter() - before))
    return best


def release_memory() -> None:
    """Hands what glibc's heap has kept back to the system."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_megabytes(call: Call, device: str = "cpu") -> float | None:
    """The most memory that a call adds, its result included: on Linux, or in torch's pool on a GPU."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6 or None
    with suppress(OSError):
        release_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _resident("VmRSS")
        call()
        return (_resident("VmHWM") - before) / 1e6
    return None


def profile(call: Call) -> str:
    """The functions that take most of a call's time. A kernel's time counts for the function that launches it."""
    with cProfile.Profile() as profiler:
        call()
    stats = pstats.Stats(profiler)
    own = {place: entry[2] / stats.total_tt for place, entry in stats.stats.items()}
    names = {place: f"{Path(place[0]).stem}.{place[2]}" if place[1] else place[2].strip("<>") for place in own}
    return ", ".join(f"`{names[place]}` {own[place]:.0%}" for place in sorted(own, key=own.get, reverse=True)[:3])


def measure(case: Case, rounds: int) -> Row:
    check(case) if case.want else [call() for call in (*case.ours.values(), *case.peers.values())]
    times = fastest({**case.ours, **case.peers}, rounds)
    peer = min(case.peers, key=times.get, default="")
    peaks = [peak for call in case.ours.values() if (peak := peak_megabytes(call, case.device)) is not None]
    ours = {name: times[name] for name in case.ours}
    row = Row(case.name, ours, case.goal, peer.partition(",")[0], times.get(peer, 0), max(peaks, default=None))
    return row if row.met else row._replace(profile=profile(case.ours[max(ours, key=ours.get)]))
