"""Turns LLVM IR into machine code in this process, through the disk cache."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from pararnn_xp.plugin import cached_binary

_lock = threading.Lock()
_engines: dict[str, Any] = {}  # Each owns its code, so none is ever dropped.


def _before_fork() -> None:
    """A child must inherit neither a compilation half done, nor llvmlite's own lock, which Numba takes too."""
    _lock.acquire()
    llvm.ffi.lib._lock.__enter__()


def _after_fork() -> None:
    llvm.ffi.lib._lock.__exit__()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@cache
def host() -> tuple[str, str]:
    """The processor's name and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> Any:
    cpu, features = host()
    return llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)


def _compile(text: str) -> bytes:
    machine = _machine()
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def load(key: str, write: Callable[[], str]) -> Callable[[str], int]:
    """The addresses, by name, of the functions in the IR that `write` gives. `key` determines that IR."""
    with _lock:
        if key not in _engines:
            binary = cached_binary(
                f"{llvmlite.__version__} {llvm.get_process_triple()} {host()} {key}", lambda: _compile(write())
            )
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
            engine.finalize_object()
            _engines[key] = engine
        return _engines[key].get_function_address
