"""Checks the arguments of `solve`, and flattens them."""

from typing import Any

import numpy as np

from .._arrays import Array, Shape, broadcast_shapes, device_of, dtype_name, is_array, library_name, namespace
from .._errors import BackendError, InputError
from .._runtime.backend import Backend
from .._runtime.registry import select
from . import trees

# The arguments are grouped, in this order. Each group's last axes, after those of the batch:
STATE, INPUTS, PARAMS, LENGTHS, RESETS, GUESS = range(6)
_AXES = {
    STATE: ("features",),
    INPUTS: ("time", "features"),
    LENGTHS: (),
    RESETS: ("time",),
    GUESS: ("time", "features"),
}


class Arguments:
    """The arrays of one call, as arrays of the backend that will run it."""

    def __init__(
        self, nested: tuple[Any, ...], backend: str | None, last_group: str, opens_params: bool = False
    ) -> None:
        """Unless this `opens_params`, an object in params goes to the step as it is, as if the step closed over it."""
        self.trees, self.labels = nested, ("h0", "xs", "params", "lengths", "resets", last_group)
        self.groups: list[list[Any]] = []
        self.structures: tuple[trees.Structure, ...] = ()
        for group, tree in enumerate(nested):
            leaves, structure = ([], None) if tree is None else trees.flatten(tree, opens_params or group != PARAMS)
            self.groups.append(leaves)
            self.structures += (structure,)
        if not self.groups[0] or not is_array(self.groups[0][0]):
            found = type(self.groups[0][0]).__name__ if self.groups[0] else "nothing"
            raise InputError(f"h0 must be an array, or nested arrays, but it holds {found}.")
        self.example = self.groups[0][0]
        xp = namespace(self.example)
        self.library = library_name(xp)
        self.backend_name, kind, self.home = select(self.library, backend)
        self.converts = kind.capabilities.library not in (None, self.library)
        self.kind = kind
        for group, leaves in enumerate(self.groups):
            for at, leaf in enumerate(leaves):
                if not (type(leaf) is np.ndarray and xp is np and kind is self.home and leaf.dtype.isnative):
                    leaves[at] = self.admit(leaf, group, at)
        self.state, self.inputs, self.params, self.lengths, self.resets, self.guess = self.groups
        self.backend: Backend = kind(namespace(self.state[0]) if self.converts else xp, device_of(self.state[0]))

    @property
    def home_name(self) -> str:
        """Of the backend for the caller's own library."""
        return "reference" if self.home is Backend else self.library

    def name(self, group: int, at: int) -> str:
        if group < 0:
            return "an array that the step closes over"
        return trees.paths(self.structures[group], self.labels[group])[at]

    def admit(self, leaf: Any, group: int = -1, at: int = 0) -> Any:
        """A leaf, checked to be where the state is, and converted for the backend."""
        if not is_array(leaf):
            if group == PARAMS:
                return leaf
            raise InputError(f"{self.name(group, at)} must be an array, not {type(leaf).__name__}.")
        if type(leaf) is not type(self.example) and library_name(namespace(leaf)) != self.library:
            found = library_name(namespace(leaf))
            raise InputError(f"{self.name(group, at)} is an array of {found}, but h0 is one of {self.library}.")
        if isinstance(leaf, np.ndarray):
            if type(leaf) is not np.ndarray and hasattr(leaf, "mask"):
                raise InputError(f"{self.name(group, at)} is a masked array. Fill it, and pass the mask as an input.")
            leaf = np.asarray(leaf, None if leaf.dtype.isnative else leaf.dtype.newbyteorder("="))
        elif not self.home.same_device(leaf, self.example):
            raise InputError(f"{self.name(group, at)} is on {device_of(leaf)}, but h0 is on {device_of(self.example)}.")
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
        if steps is not None and (isinstance(steps, (bool, float)) or not hasattr(steps, "__index__") or steps < 0):
            raise InputError(f"steps must be an integer that is not negative, not {steps!r}.")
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
