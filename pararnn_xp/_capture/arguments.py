"""Checks the arguments of `solve`, and flattens them."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import (
    Array,
    Shape,
    broadcast_shapes,
    device_of,
    dtype_name,
    is_array,
    is_number,
    library_name,
    namespace,
)
from .._errors import BackendError, InputError
from .._runtime.backend import Backend
from .._runtime.registry import select
from . import trees

# The arguments are grouped, in this order. Each group's last axes, after those of the batch:
STATE, INPUTS, PARAMS, LENGTHS, RESETS, GUESS = range(6)
LABELS = ("h0", "xs", "params", "lengths", "resets", "guess")
_AXES = {
    STATE: ("features",),
    INPUTS: ("time", "features"),
    LENGTHS: (),
    RESETS: ("time",),
    GUESS: ("time", "features"),
}
_NUMPY_ARRAY = np.zeros(1)


def _takes_params(step: Any) -> bool:
    """False if the step has just two positional parameters. A decorator's `*args` stand for those of what it wraps."""
    code = getattr(step, "__code__", None)
    if code is not None and not code.co_flags & inspect.CO_VARARGS:
        return code.co_argcount - hasattr(step, "__self__") != 2
    try:
        signature = inspect.signature(getattr(step, "forward", step))
    except ValueError:  # A function in C may have none.
        return getattr(step, "nin", 3) != 2
    kinds = [parameter.kind.name for parameter in signature.parameters.values()]
    return "VAR_POSITIONAL" in kinds or sum(kind.startswith("POSITIONAL") for kind in kinds) != 2


def check_count(name: str, count: Any) -> None:
    if count is not None and (isinstance(count, (bool, float)) or not hasattr(count, "__index__") or count < 0):
        raise InputError(f"{name} must be an integer that is not negative, not {count!r}.")


class Arguments:
    """The arrays of one call, as arrays of the backend that will run it."""

    def __init__(
        self, nested: tuple[Any, ...], backend: str | None, labels: Sequence[str], opens: bool = False
    ) -> None:
        """Unless this `opens` them, objects in params go to the step as they are, as if the step closed over them."""
        self.trees, self.labels, self.opens = nested, labels, opens
        self.groups: list[list[Any]] = []
        self.structures: tuple[trees.Structure, ...] = ()
        for group, tree in enumerate(nested):
            leaves, structure = ([], None) if tree is None else trees.flatten(tree, opens or group != PARAMS)
            self.groups.append(leaves)
            self.structures += (structure,)
        self.state, self.inputs, self.params, self.lengths, self.resets, self.guess = self.groups
        # NumPy's arrays go with any library's, so the first array of another library decides.
        others = [leaf for leaf in self.state + self.inputs + self.params if type(leaf) is not np.ndarray]
        foreign = [leaf for leaf in others if is_array(leaf) and not isinstance(leaf, np.ndarray)]
        self.example = foreign[0] if foreign else _NUMPY_ARRAY
        xp = namespace(self.example)
        self.library = library_name(xp)
        self.backend_name, kind, self.home = select(self.library, backend)
        self.converts = kind.capabilities.library not in (None, self.library)
        self.kind, self.params_changed = kind, self.converts
        for group, leaves in enumerate(self.groups):
            for at, leaf in enumerate(leaves):
                if not (type(leaf) is np.ndarray and xp is np and kind is self.home and leaf.dtype.isnative):
                    leaves[at] = self.admit(leaf, group, at)
        example = self.example
        if self.converts:
            example = next(filter(is_array, self.state + self.inputs + self.params), None)
            example = self.admit(_NUMPY_ARRAY) if example is None else example
        self.backend: Backend = kind(namespace(example) if self.converts else xp, device_of(example))

    def again(self, backend: str) -> "Arguments":
        return type(self)(self.trees, backend, self.labels, self.opens)

    @property
    def home_name(self) -> str:
        """Of the backend for the caller's own library."""
        return "reference" if self.home is Backend else self.library

    def name(self, group: int, at: int) -> str:
        if group < 0:
            return "an array that the step closes over"
        return trees.paths(self.structures[group], self.labels[group])[at]

    def passes_params(self, step: Any) -> bool:
        """Whether the step gets its third argument, where that has no leaves."""
        return _takes_params(step)

    def _first(self) -> str:
        """The argument that holds the example."""
        return next(
            self.labels[at]
            for at, leaves in enumerate(self.groups)
            if any(x is self.example for x in leaves) or at == PARAMS
        )

    def takes_as_it_is(self, leaf: Any, group: int) -> bool:
        """Of a leaf that is no array."""
        return group == PARAMS and not (self.opens and hasattr(leaf, "__array__") and not is_number(leaf))

    def _converted(self, leaf: Any, group: int, at: int) -> np.ndarray:
        """Such as an object of pandas or xarray, or one of NumPy's scalars."""
        if not hasattr(leaf, "__array__"):
            raise InputError(f"{self.name(group, at)} must be an array, not {type(leaf).__name__}.")
        if (array := np.asarray(leaf)).dtype.kind not in "biufc":
            raise InputError(
                f"{self.name(group, at)} must hold numbers of one type, but NumPy reads it as {array.dtype}."
            )
        return array

    def admit(self, leaf: Any, group: int = -1, at: int = 0) -> Any:
        """A leaf, checked to be where the state is, and converted for the backend."""
        if not is_array(leaf):
            if self.takes_as_it_is(leaf, group):
                return leaf
            leaf, self.params_changed = self._converted(leaf, group, at), self.params_changed or group == PARAMS
        if isinstance(leaf, np.ndarray):
            if type(leaf) is not np.ndarray and hasattr(leaf, "mask"):
                raise InputError(f"{self.name(group, at)} is a masked array. Fill it, and pass the mask as an input.")
            if isinstance(leaf, np.matrix):  # Its `*` is a matrix product, which a step on plain arrays would not do.
                raise InputError(f"{self.name(group, at)} is an np.matrix. Pass np.asarray of it, and multiply with @.")
            leaf = np.asarray(leaf, None if leaf.dtype.isnative else leaf.dtype.newbyteorder("="))
            if self.library != "numpy":
                leaf = namespace(self.example).asarray(
                    np.array(leaf, order="C"), device=self.home.placement(self.example)
                )
                self.params_changed |= group == PARAMS
        elif type(leaf) is not type(self.example) and (found := library_name(namespace(leaf))) != self.library:
            raise InputError(
                f"{self.name(group, at)} is an array of {found}, but {self._first()} is one of {self.library}."
            )
        elif not self.home.same_device(leaf, self.example):
            here, there = device_of(leaf), device_of(self.example)
            raise InputError(f"{self.name(group, at)} is on {here}, but {self._first()} is on {there}.")
        if self.kind is self.home:
            return leaf
        if self.home.needs_gradient(leaf) and (self.converts or not self.kind.capabilities.gradients):
            raise BackendError(
                f"The backend {self.backend_name!r} would cut {self.name(group, at)} off from its gradient or "
                f"transform. Use the backend {self.library!r}, or detach the array."
            )
        return self.kind.adopt(leaf, self.home) if self.converts else leaf

    def restore(self, array: Array) -> Array:
        """A result as the caller's kind of array."""
        if not self.converts:
            return array
        xp = namespace(self.example)
        if self.home.capabilities.library is None:
            return xp.asarray(self.kind.to_numpy(array), device=device_of(self.example), copy=True)
        return self.home.adopt(array, self.kind, device_of(self.example))

    def signature(self) -> tuple[Any, ...]:
        """All that a trace depends on, but for the params that are not arrays. The length is no part of it."""
        arrays = [
            (leaf.shape, leaf.dtype) if is_array(leaf) else None for leaf in self.state + self.params + self.lengths
        ]
        arrays += [((leaf.shape[:-2], leaf.shape[-1]), leaf.dtype) for leaf in self.inputs]
        if self.library == "jax":
            arrays += [getattr(leaf, "weak_type", None) for leaf in self.inputs + self.params]
        resets = [leaf.shape[:-1] for leaf in self.resets]
        return self.structures[:3], *arrays, len(self.lengths), *resets, self.kind, self.home, self.backend.device

    def measure(self, steps: int | None) -> tuple[Shape, int]:
        """The batch shape that the arguments broadcast to, and the number of steps."""
        check_count("steps", steps)
        if not self.state:
            raise InputError("h0 must be an array, or nested arrays, but it holds nothing.")
        if steps is None and not self.inputs:
            raise InputError("With no inputs in xs, pass the number of steps as steps=.")
        batch: Shape = ()
        timer, batcher = (-1, 0), (0, 0)
        for group, axes in _AXES.items():
            own = len(axes)
            for at, leaf in enumerate(self.groups[group]):
                shape = tuple(leaf.shape)
                if len(shape) < own or (group == STATE and shape[-1] == 0):
                    raise InputError(
                        f"{self.name(group, at)} has shape {shape}, but needs the axes (..., {', '.join(axes)})."
                    )
                if "time" in axes:
                    if steps is None:
                        steps, timer = shape[-own], (group, at)
                    elif steps != shape[-own]:
                        other = "steps" if timer[0] < 0 else self.name(*timer)
                        raise InputError(f"{self.name(group, at)} has {shape[-own]} steps, but {other} has {steps}.")
                lead = shape[: len(shape) - own]
                common = batch if lead == batch else broadcast_shapes(batch, lead)
                if common is None:
                    raise InputError(
                        f"{self.name(group, at)} has the batch shape {lead}, which does not "
                        f"broadcast with {batch}, that of {self.name(*batcher)}."
                    )
                batch, batcher = common, batcher if common == batch else (group, at)
        assert steps is not None
        return batch, steps

    def masks(self, steps: int, reverse: bool) -> list[Array | None]:
        """Which steps count, and which start from h0, each as an input (..., T, 1) or None."""
        if not (self.lengths or self.resets):
            return [None, None]
        xp, valid, restart = self.backend.xp, None, None
        for name, leaves, wanted in (("resets", self.resets, "bool"), ("lengths", self.lengths, "int")):
            if leaves and wanted not in dtype_name(leaves[0].dtype):
                raise InputError(f"{name} must have the type {wanted}, not {dtype_name(leaves[0].dtype)}.")
        if self.resets:
            restart = self.resets[0][..., None]
        if self.lengths:
            time = xp.arange(steps, device=self.backend.device)[:, None]
            valid, last = self.within(self.lengths[0], time, steps, "the number of steps", reverse)
            if reverse:
                restart = last if restart is None else restart | last
        return [valid, restart]

    def within(self, lengths: Array, time: Array, total: int, counted: str, reverse: bool) -> tuple[Array, Any]:
        """Which of the steps at `time` (T, 1) are valid, of `total` in all; and in reverse, which is run first.

        The stored state before that one is padding, so it must start from h0.
        """
        xp = self.backend.xp
        lengths = xp.astype(lengths, time.dtype)[..., None, None]
        if self.backend.on_host(lengths) and xp.any((lengths < 0) | (lengths > total)):
            found = f"from {int(xp.min(lengths))} to {int(xp.max(lengths))}"
            raise InputError(f"lengths must be from 0 to {total}, {counted}, but they run {found}.")
        return time < lengths, time == lengths - 1 if reverse else None


class ScanArguments(Arguments):
    """In `scan`, time is the first axis, no axis is a batch, and the carry may begin as Python numbers."""

    def takes_as_it_is(self, leaf: Any, group: int) -> bool:
        if group == PARAMS:
            return is_number(leaf) or not hasattr(leaf, "__array__")
        return group == STATE and type(leaf) in (bool, int, float, complex)

    def passes_params(self, step: Any) -> bool:
        return self.trees[PARAMS] is not None

    def signature(self) -> tuple[Any, ...]:
        def described(leaf: Any, skipped: int = 0) -> Any:
            return (
                (leaf.shape[skipped:], leaf.dtype, getattr(leaf, "weak_type", None)) if is_array(leaf) else type(leaf)
            )

        arrays = [*map(described, self.state + self.params), *[described(leaf, 1) for leaf in self.inputs]]
        return self.structures[:3], *arrays, "scan", self.kind, self.home, self.backend.device

    def measure(self, steps: int | None) -> tuple[Shape, int]:
        check_count("length", steps)
        timer = "length"
        for at, leaf in enumerate(self.inputs):
            if not leaf.ndim:
                raise InputError(f"{self.name(INPUTS, at)} has no axes, but its first must be time.")
            if steps is None:
                steps, timer = leaf.shape[0], self.name(INPUTS, at)
            elif steps != leaf.shape[0]:
                raise InputError(f"{self.name(INPUTS, at)} has {leaf.shape[0]} steps, but {timer} has {steps}.")
        if steps is None:
            raise InputError("With no arrays in xs, pass the number of steps as length=.")
        return (), steps
