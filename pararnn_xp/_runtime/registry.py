"""Finds backends through their entry points, and chooses one for a call."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from .._arrays import compile_time_constant, device_of, is_array, library_name, namespace
from .._errors import BackendError, NoKernelWarning
from .backend import Backend
from .policy import Capabilities
from .semantics import Semantics

GROUP = "pararnn_xp.backends"
_selected: dict[str, type[Backend]] = {}
_chosen: ContextVar[str | None] = ContextVar("backend", default=None)
# A fork waits for this lock. A child that was forked during another thread's import would wait for it for ever.
_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )


class BackendInfo(NamedTuple):
    """An installed backend. `reason` says why it is not available, or is empty."""

    name: str
    available: bool
    devices: tuple[str, ...]
    capabilities: Capabilities | None
    reason: str


@cache
def _entry_points() -> dict[str, Any]:
    with _importing:
        from importlib.metadata import entry_points  # Slow to import.

        return {entry.name: entry for entry in entry_points(group=GROUP)}


@cache
def _load(name: str) -> type[Backend] | str:
    """The backend, or why it cannot run here."""
    if name == "reference":
        return Backend
    if name not in _entry_points():
        return f"no such backend is installed (there are: {', '.join(_names())})"
    try:
        with _importing:
            backend = _entry_points()[name].load()
        if not (isinstance(backend, type) and issubclass(backend, Backend)):
            return f"its entry point is {backend!r}, not a subclass of pararnn_xp.plugin.Backend"
        backend.devices()
    except Exception as error:  # A broken plugin breaks only itself.
        return f"{type(error).__name__}: {error}"
    return backend


def _names() -> list[str]:
    return ["reference", *sorted(_entry_points())]


def load_backend(name: str) -> type[Backend]:
    """The backend of this name. Raises `BackendError`, with the reason, if it cannot run here."""
    backend = _load(name)
    if isinstance(backend, str):
        raise BackendError(f"The backend {name!r} is not available: {backend}")
    return backend


@cache
def kernels_for(platform: str) -> Any:
    """The `KernelBackend` class for "cpu" or "cuda" memory, or None. Says once if an extra would supply it."""
    name, extra = {"cpu": ("numpy", "cpu"), "cuda": ("cupy", "cuda12` or `cuda13")}.get(platform, (None, None))
    backend = _load(name) if name else None
    if isinstance(backend, str):
        warnings.warn(
            f"pararnn-xp is running without kernels on {platform}, which is much slower. The extra `{extra}` "
            f"supplies them. The backend {name!r} is not available: {backend}",
            NoKernelWarning,
            stacklevel=2,
        )
        return None
    return backend


def backend_info(name: str) -> BackendInfo:
    backend = _load(name)
    if isinstance(backend, str):
        return BackendInfo(name, False, (), None, backend)
    return BackendInfo(name, True, tuple(backend.devices()), backend.capabilities, "")


def backends() -> dict[str, BackendInfo]:
    """Every installed backend, by name. This imports each one's framework."""
    return {name: backend_info(name) for name in _names()}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses the backend for calls that name none, in this thread or task alone."""
    load_backend(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def asked_for() -> str | None:
    """The backend for calls that name none, if the context or the environment names one."""
    return _chosen.get() or os.environ.get("PARARNN_XP_BACKEND")


@cache
def backend_of(kind: Any) -> type[Backend] | None:
    """The backend that has the name of this class's library."""
    backend = _load(kind.__module__.partition(".")[0])
    return None if isinstance(backend, str) else backend


@compile_time_constant
def _choose(library: str, name: str | None) -> tuple[str, str]:
    """A compiled caller keeps this choice. Dynamo takes no class as a constant, so those go into `_selected`."""
    home = "reference" if isinstance(_load(library), str) else library
    name = name or asked_for() or home
    _selected[home], _selected[name] = load_backend(home), load_backend(name)
    return name, home


@cache
def semantics_of(library: str) -> type[Semantics]:
    backend = _load(library)
    return Semantics if isinstance(backend, str) else backend.semantics


def working_with(array: Any) -> AbstractContextManager[Any]:
    """The context for computing on this array. Anything else needs none."""
    if not is_array(array):
        return nullcontext()
    home = select(library_name(namespace(array)), "reference")[2]  # Naming one leaves the default backend unloaded.
    return home.semantics.working_on(device_of(array))


def select(library: str, name: str | None) -> tuple[str, type[Backend], type[Backend]]:
    """The name and class of the backend for a call on this library's arrays, and the library's own backend."""
    name, home = _choose(library, name)
    return name, _selected[name], _selected[home]
