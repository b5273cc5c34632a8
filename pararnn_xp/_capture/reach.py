"""Everything outside itself that a step can read or change, so that its effects show without probing for them.

The walk starts at the step, and follows its closure, the globals and attributes that its code names, and containers.
It does not read the code of the libraries below, but it does follow the objects that they hold for the step.
"""

import gc
import os
import pickle
import random
import sys
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import islice
from logging import Logger
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .._arrays import library_name, namespace
from .._runtime.registry import semantics_of
from .._runtime.semantics import Semantics
from .bytecode import usage

LIBRARIES = sys.stdlib_module_names | frozenset(
    "_pytest array_api_compat array_api_strict cupy cupyx einops equinox flax jax jaxlib matplotlib ml_dtypes numba "
    "numpy pandas pararnn_xp pararnn_xp_jax pararnn_xp_torch scipy sklearn torch xarray".split()
)
_FRAMEWORKS = ("cupy", "jax", "torch")  # Their backends know more of their objects.
_ATOMS = frozenset([bool, bytes, complex, float, int, range, slice, str, type(None), type(...), np.ufunc])
_REFLECTION = frozenset(["__dict__", "getattr", "setattr", "vars"])  # With these, code can use any attribute.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_MISSING = object()

Watch = tuple[str, Any, Callable[[Any], Any], Any]  # A name, its value, how to read the value's state, and that state.


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_library(module: str | None) -> bool:
    return _package(module) in LIBRARIES


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else gc.get_referents(container)


def _same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and type(before) in _ATOMS and before == after)


def _numpy_state(generator: Any) -> Any:
    """It holds arrays, which do not compare as a whole."""
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def _unreadable(_: Any) -> object:
    """A state that is never the same twice, so that it always counts as changed."""
    return object()


@lru_cache(maxsize=1024)
def _own_classes(kind: Any) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not is_library(base.__module__))


class Reach:
    """A snapshot of what the step can reach."""

    def __init__(self, step: Any, params: Iterable[Any], library: str, reads_arrays: bool = True) -> None:
        """`params` are what to watch of the step's params, and `library` is that of its arrays."""
        self.mutable = False  # Whether calling the step could change any of it, random generators aside.
        self.type_test: str | None = None  # The name of a function that asks if a value is an array.
        self.tests_numbers = False  # Whether one asks if a value is a number.
        self.gradient_control: str | None = None  # What changes the step's gradient, as a clause.
        self._seen: dict[int, Any] = {}
        self._waiting: list[tuple[str, Any]] = [("the step", step), *(("params", leaf) for leaf in params)]
        self._names = {"__wrapped__", "forward"}  # Libraries use these on the step's behalf.
        self._tables: list[Mapping[str, Any]] = []  # Of attributes, of which only the named ones are followed.
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []
        self._containers: list[tuple[str, Any, list[Any]]] = []
        self._states: list[Watch] = []
        self._generators: list[Watch] = []
        self._frameworks: set[str] = set()
        self._reads_arrays = reads_arrays
        if step is not None:
            self._framework(library)
        self._walk()

    def changed(self, waits: bool = True, new_keys: bool = True) -> str | None:
        """The name of something that differs from the snapshot.

        waits: whether to read arrays that are on a device and count no versions, as CuPy's.
        new_keys: whether a new entry in a dict counts.
        """
        for table, name, value in self._bindings:
            if not _same(value, table.get(name, _MISSING)):
                return name
        for name, container, before in self._containers:
            after = _items(container)
            if not new_keys and isinstance(container, dict):
                after = _items(dict(islice(container.items(), len(before) // 2)))
            if len(after) != len(before) or not (all(map(is_, before, after)) or all(map(_same, before, after))):
                return self._changed_key(container, before) or name
        for name, value, read, before in self._states:
            if (waits or _framework_of(value.__class__) != "cupy") and read(value) != before:
                return name
        return None

    def drew(self) -> str | None:
        """The name of a random generator that has moved since the snapshot, or since this was last asked."""
        moved = None
        for at, (name, generator, read, before) in enumerate(self._generators):
            if (after := read(generator)) != before:
                moved, self._generators[at] = name, (name, generator, read, after)
        return moved

    @staticmethod
    def _changed_key(container: Any, before: list[Any]) -> str | None:
        if not isinstance(container, dict):
            return None
        old = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
        keys = [key for key, value in container.items() if not _same(old.get(key, _MISSING), value)]
        return keys[0] if keys and isinstance(keys[0], str) else None

    # ---- The walk

    def _walk(self) -> None:
        while self._waiting:
            name, value = self._waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    def _bind(self, table: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            value = table.get(name, _MISSING)
            self._bindings.append((table, name, value))
            if value is not _MISSING:
                self._waiting.append((name, value))

    def _add_table(self, table: Mapping[str, Any], open_to_reflection: bool = True) -> None:
        self._tables.append(table)
        reflected = open_to_reflection and not _REFLECTION.isdisjoint(self._names)
        self._bind(table, list(table) if reflected else [name for name in self._names if name in table])

    def _add_names(self, names: frozenset[str]) -> None:
        new = names - self._names
        self._names |= new
        for table in self._tables if new else ():
            reflected = not _REFLECTION.isdisjoint(new) and "__spec__" not in table
            self._bind(table, list(table) if reflected else [name for name in new if name in table])

    def _watch(self, name: str, value: Any, read: Callable[[Any], Any]) -> None:
        self.mutable = True
        self._states.append((name, value, read, read(value)))

    def _framework(self, library: str) -> type[Semantics]:
        """The library's semantics. The first time, its global random generator is watched."""
        semantics = semantics_of(library)
        if library not in self._frameworks:
            self._frameworks.add(library)
            if (state := semantics.random_state(None)) is not None:
                self._generators.append((library, None, semantics.random_state, state))
        return semantics

    def _visit(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        if kind in (dict, OrderedDict, list, set):
            self.mutable = True
            return self._contents(name, value)
        if kind is FunctionType and not _reads_the_world(value):
            return self._function(value)
        if isinstance(value, ModuleType):
            return self._module(name, value)
        package = _framework_of(value if isinstance(value, type) else kind)
        if _is_array_class(kind):
            semantics = self._framework(package or library_name(namespace(value)))
            if semantics.writes_in_place and self._reads_arrays:
                self._watch(name, value, semantics.fingerprint)
            return None
        if package:
            semantics = self._framework(package)
            self.gradient_control = self.gradient_control or semantics.gradient_control(value)
            if semantics.is_unreadable(value):
                return self._watch(name, value, _unreadable)
            if (state := semantics.random_state(value)) is not None:
                return self._generators.append((name, value, semantics.random_state, state))
        if isinstance(value, type):
            return self._class(value, constructed=True)
        if not self._leaf(name, value):
            self._object(name, value)

    def _leaf(self, name: str, value: Any) -> bool:
        """Takes in a value that leads nowhere, if it is one."""
        generators = sys.modules.get("numpy.random")
        if isinstance(value, (Iterator, random.SystemRandom)) or _reads_the_world(value):
            self._watch(name, value, _unreadable)
        elif isinstance(value, random.Random):
            self._generators.append((name, value, random.Random.getstate, value.getstate()))
        elif generators and isinstance(value, (generators.Generator, generators.RandomState, generators.BitGenerator)):
            self._generators.append((name, value, _numpy_state, _numpy_state(value)))
        elif isinstance(value, (array, bytearray, memoryview)):
            self._watch(name, value, bytes)
        else:
            return isinstance(value, (Logger, np.dtype, np.generic))
        return True

    def _module(self, name: str, module: ModuleType) -> None:
        package = _package(module.__name__)
        if package in _FRAMEWORKS and self._framework(package).is_unreadable(module):
            self._watch(name, module, _unreadable)
        elif module is not sys:  # Its streams would make a step that prints look like one that reads.
            self._add_table(vars(module), open_to_reflection=False)
        if module.__name__ in ("numpy.random", "random"):  # Its functions are methods of its global generator.
            self._waiting.append((module.__name__, module.random))

    def _function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if is_library(function.__globals__.get("__name__")):  # It may be a decorator around the user's own.
            held = [value for cell in cells for value in gc.get_referents(cell) if callable(value)]
            self._waiting += [(function.__name__, value) for value in held]
            return
        uses, scope = usage(code), function.__globals__
        self.mutable |= uses.assigns
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._contents(name, cell)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._waiting += [(f"a default of {function.__name__}", value) for value in defaults]
        for imported in uses.imports:
            self._waiting += [(each, sys.modules.get(each)) for each in (imported, _package(imported))]
        self._bind(scope, uses.globals)
        self._add_names(uses.attributes | (uses.globals & _REFLECTION))
        if uses.assigns or vars(function):
            self._contents(function.__name__, vars(function))
        if uses.unrepeatable:
            self._watch(f"{uses.unrepeatable}()", None, _unreadable)
        if "register_hook" in uses.attributes:
            self.gradient_control = "it registers a backward hook"
        self.tests_numbers |= uses.tests_for_numbers
        if uses.tests_for_arrays or any(_names_arrays(scope.get(name)) for name in uses.tested):
            self.type_test = function.__qualname__

    def _class(self, kind: type, constructed: bool) -> None:
        for base in _own_classes(kind):
            table = vars(base)
            special = [name for name in table if name.startswith("__") and isinstance(table[name], FunctionType)]
            self._bind(table, [name for name in special if constructed or name not in _CONSTRUCTORS])
            self._add_table(table)

    def _contents(self, name: str, container: Any) -> None:
        items = _items(container)
        self._containers.append((name, container, items))
        if not items:
            return
        if isinstance(container, dict):
            pairs = ((key if isinstance(key, str) else name, value) for key, value in container.items())
            self._waiting += [pair for pair in pairs if type(pair[1]) not in _ATOMS]
        else:
            kind = type(container)  # An instance refers to its class, too.
            self._waiting += [(name, item) for item in items if type(item) not in _ATOMS and item is not kind]

    def _object(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, (BuiltinFunctionType, MethodType)) or kind.__name__ == "method-wrapper":
            owner = None if type(value.__self__) is ModuleType else value.__self__
            self._waiting += [(name, getattr(value, "__func__", None)), (name, owner)]
            return
        own = _own_classes(kind)
        if isinstance(value, (CellType, classmethod, frozenset, partial, property, staticmethod, tuple)):
            self._waiting += [(name, item) for item in gc.get_referents(value) if item is not kind]
        elif isinstance(value, (deque, dict, list, set)) or any(vars(base).get("__slots__") for base in own):
            self.mutable = True
            self._contents(name, value)
        if own:
            self._class(kind, constructed=False)
        if not isinstance(attributes, dict) or (isinstance(value, (dict, partial)) and not attributes):
            return
        if not own and "__wrapped__" in attributes:  # A compiled or cached function. Its caches are its own affair.
            return self._waiting.append((name, attributes["__wrapped__"]))
        self.mutable = True
        if not own or hasattr(kind, "__getattr__"):  # A library's code uses it, and might use any attribute.
            self._contents(name, attributes)
        else:
            self._states.append((name, attributes, len, len(attributes)))
            self._add_table(attributes)


@lru_cache(maxsize=1024)
def _framework_of(kind: Any) -> str | None:
    return next((package for base in kind.__mro__ if (package := _package(base.__module__)) in _FRAMEWORKS), None)


@lru_cache(maxsize=1024)
def _is_array_class(kind: Any) -> bool:
    return hasattr(kind, "__dlpack__") or (_framework_of(kind) == "jax" and kind.__name__.endswith(("Array", "Tracer")))


def _reads_the_world(value: Any) -> bool:
    """Whether it is one of Python's clocks, or draws on the system's source of randomness."""
    return isinstance(value, (BuiltinFunctionType, FunctionType)) and (
        value.__module__ in ("secrets", "time", "uuid") or value is os.urandom
    )


def _names_arrays(value: Any) -> bool:
    """Whether it is a class of arrays, or a tuple or union that holds one."""
    members = value if isinstance(value, tuple) else getattr(value, "__args__", [value])
    return any(isinstance(kind, type) and _is_array_class(kind) for kind in members)
