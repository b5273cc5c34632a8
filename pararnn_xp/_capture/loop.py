"""The plain loop: the step is called on real arrays, once for each time step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array, cast, dtype_name, library_name, moveaxis, namespace
from .._errors import InputError
from .._program.program import Results
from .arguments import INPUTS, PARAMS, STATE
from .calling import Call, StateForm, grown, masked, nested, state_leaves, storage_types, stored


class PlainLoop(ABC):
    """Its first steps can be taken one by one, to watch what they do. `finish` goes on from there."""

    form: Any
    first: list[Array]

    def __init__(self, call: Call) -> None:
        arguments = call.arguments
        self.call, self.arguments, self.backend, self.xp = call, arguments, arguments.backend, arguments.backend.xp
        # The step gets the caller's own params, so that a change to them lands where it would in the caller's loop.
        self.params = (
            nested(arguments, PARAMS, arguments.params) if arguments.params_changed else arguments.trees[PARAMS]
        )
        self.rest = (self.params,) if arguments.params or arguments.passes_params(call.step) else ()

    @abstractmethod
    def copies(self, arrays: Sequence[Array]) -> list[Array]:
        """The step may write to its arguments, and to its results later."""

    @abstractmethod
    def row(self, taken: int) -> list[Array]:
        """The inputs for the step after this many. A sequence of no steps has zeros."""

    @abstractmethod
    def advance(self, state: list[Array], row: Sequence[Array], settled: bool = True) -> tuple[Any, Any]:
        """The next state, and what to store. Only the first step, before it has `settled`, may change their form."""

    @abstractmethod
    def probe(self) -> list[Array]:
        """The first step once more. Only a step without effects may be probed."""

    @abstractmethod
    def finish(self) -> Results:
        """The last state, and what was stored."""

    def check_untraced(self) -> None:  # noqa: B027
        """Raises if only a graph could have shown that the arguments mean what they seem to."""

    def restart(self) -> None:
        self.state, self.rows = self.copies(self.first), list[list[Array]]()

    def take_step(self) -> None:
        with np.errstate(all="ignore"):  # The step also runs on padding.
            self.state, shown = self.advance(self.state, self.row(len(self.rows)), settled=bool(self.rows))
        self.rows.append(shown)


class Loop(PlainLoop):
    """That of `solve`."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        arguments = call.arguments
        self.timed = [array for array in (*arguments.inputs, *call.masks) if array is not None]
        self.set_form(StateForm.of(call))
        self.restart()

    def set_form(self, form: StateForm) -> None:
        self.form, self.storage = form, storage_types(self.arguments, form)
        self.first = self.fitted(self.arguments.state)
        self.kinds = [(part.shape, part.dtype) for part in self.first]

    def fitted(self, state: Sequence[Array]) -> list[Array]:
        xp, (batch, widths, types) = self.xp, self.form
        parts = [cast(xp, part, dtype) for part, dtype in zip(state, types, strict=True)]
        pairs = zip(parts, [(*batch, width) for width in widths], strict=True)
        return [part if part.shape == shape else xp.broadcast_to(part, shape) for part, shape in pairs]

    def copies(self, arrays: Sequence[Array]) -> list[Array]:
        """An array that stands twice is copied once."""
        made: dict[int, Array] = {}
        for array in arrays:
            if id(array) not in made:
                made[id(array)] = self.xp.concat([array], axis=-1)
        return [made[id(array)] for array in arrays]

    def row(self, taken: int) -> list[Array]:
        if self.call.steps:
            return [array[..., self.call.steps - 1 - taken if self.call.reverse else taken, :] for array in self.timed]
        return [self.backend.zeros((*x.shape[:-2], x.shape[-1]), dtype_name(x.dtype)) for x in self.timed]

    def step(self, state: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        """The user's step, on flat lists."""
        arguments, inputs = self.arguments, [self.xp.concat([x], axis=-1) for x in inputs]
        result = self.call.step(nested(arguments, STATE, state), nested(arguments, INPUTS, inputs), *self.rest)
        return state_leaves(arguments, result)

    def advance(
        self, state: list[Array], row: Sequence[Array], settled: bool = True
    ) -> tuple[list[Array], list[Array]]:
        count = len(self.arguments.inputs)
        given = iter(row[count:])
        flags = [None if mask is None else next(given) for mask in self.call.masks]
        # Padding keeps the state as it was, and autograd may keep it for the backward pass.
        kept = flags[0] is not None or any(getattr(part, "requires_grad", False) for part in state)
        following = masked(self.step, self.copies(state) if kept else state, list(row[:count]), flags, self.first)
        if [(new.shape, new.dtype) for new in following] == self.kinds and flags[0] is None:
            return following, [self._snapshot(new, dtype) for new, dtype in zip(following, self.storage, strict=True)]
        for new in following:
            if (found := library_name(namespace(new))) != library_name(self.xp) and found != "numpy":
                raise InputError(f"The step returned an array of {found}, but h0 is one of {library_name(self.xp)}.")
        if (form := grown(self.arguments, self.form, following, settled)) != self.form:
            self.set_form(form)
        carry, outputs, _ = stored(self.storage, self.fitted(state), following, flags[0])
        return self.copies(carry), self.copies(outputs)

    def _snapshot(self, array: Array, dtype: str) -> Array:
        narrowed = cast(self.xp, array, dtype)
        return self.xp.concat([array], axis=-1) if narrowed is array else narrowed

    def probe(self, state: Sequence[Array] | None = None) -> list[Array]:
        with np.errstate(all="ignore"):
            return self.step(self.copies(state or self.first), self.row(0)[: len(self.arguments.inputs)])

    def finish(self) -> Results:
        xp, steps, reverse, taken = self.xp, self.call.steps, self.call.reverse, len(self.rows)
        if not steps:
            shapes = [(*self.form.batch, 0, width) for width in self.form.widths]
            final = list(map(self._snapshot, self.first, self.form.types))
            return Results(final, list(map(self.backend.zeros, shapes, self.storage)), [])
        final, pieces = self.state, [[part[..., None, :] for part in row] for row in self.rows]
        if steps > taken:
            left = slice(0, steps - taken) if reverse else slice(taken, steps)
            timed = [moveaxis(xp, array[..., left, :], -2, 0) for array in self.timed]
            with np.errstate(all="ignore"):
                final, rows = self.backend.loop(self.advance, final, timed, steps - taken, reverse)
            pieces.append([moveaxis(xp, row, 0, -2) for row in rows])
        states = [xp.concat(column[::-1] if reverse else column, axis=-2) for column in zip(*pieces, strict=True)]
        return Results([xp.concat([part], axis=-1) for part in final], states, [])

    def check_untraced(self) -> None:
        """Only a graph can show that a part's leading axes are a batch, and not the rows of a matrix."""
        arguments = self.call.arguments
        timed = [array.shape[:-2] for array in (*arguments.inputs, *self.call.masks) if array is not None]
        ranks = [max([part.ndim - 1, *map(len, timed)]) for part in arguments.state]
        if len(set(ranks)) > 1:
            low, high = (
                f"{arguments.name(STATE, at)} has the shape {tuple(arguments.state[at].shape)}"
                for at in (ranks.index(min(ranks)), ranks.index(max(ranks)))
            )
            raise InputError(
                f"{low}, but {high}. All axes but the last are the batch: flatten a matrix into its last axis, and "
                "reshape it in the step; or give both parts the batch's axes."
            )
