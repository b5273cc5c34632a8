"""Runs a graph on any library's arrays, mapped over leading axes.

A value's shape is `lead + node.shape`. The leading axes (sequences, time, channels) broadcast against
each other from the right, so a parameter may have none.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from .._arrays import Array, Shape, dtype_named, is_number
from . import portable
from .graph import Graph
from .node import Node
from .operations import ELEMENTWISE

Matmul = Callable[[Array, Array], Array]  # Of two matrices, or of stacks of them.


def _lead(value: Array, node: Node) -> Shape:
    return tuple(value.shape[: value.ndim - len(node.shape)])


def _ranked(xp: Any, value: Array, node: Node, rank: int) -> Array:
    """Pads the node's own axes to `rank`, so that leading axes cannot meet another operand's own."""
    if len(node.shape) == rank or value.ndim == len(node.shape):
        return value
    return xp.reshape(value, _lead(value, node) + (1,) * (rank - len(node.shape)) + node.shape)


def _slice(xp: Any, node: Node) -> Callable[[Array], Array]:
    rank, key, flipped = len(node.shape), [], []
    for axis, ((start, step), count) in enumerate(zip(node.attr, node.shape, strict=True)):
        if step < 0:  # torch has no negative steps.
            start, step = start + (count - 1) * step, -step
            flipped.append(axis - rank)
        key.append(slice(start, start + (count - 1) * step + 1, step))
    index = (..., *key)
    return (lambda x: xp.flip(x[index], axis=tuple(flipped))) if flipped else (lambda x: x[index])


def _permute(xp: Any, node: Node) -> Callable[[Array], Array]:
    def permute(x: Array) -> Array:
        lead = x.ndim - len(node.shape)
        return xp.permute_dims(x, (*range(lead), *(lead + axis for axis in node.attr)))

    return permute


def _concat(xp: Any, node: Node, *of: Node) -> Callable[..., Array]:
    def concat(*args: Array) -> Array:
        leads = {_lead(x, each) for x, each in zip(args, of, strict=True)}
        if len(leads) > 1:
            lead = np.broadcast_shapes(*leads)
            args = tuple(xp.broadcast_to(x, lead + each.shape) for x, each in zip(args, of, strict=True))
        return xp.concat(args, axis=node.attr - len(node.shape))

    return concat


def _matmul(product: Matmul, xp: Any, node: Node, left: Node, right: Node) -> Callable[[Array, Array], Array]:
    rank, inner = len(node.shape), left.shape[-1]

    def matmul(x: Array, y: Array) -> Array:
        if hasattr(xp, "tape"):
            return xp.matmul(_ranked(xp, x, left, rank), _ranked(xp, y, right, rank), node.attr)
        if y.ndim == 2 and x.ndim > 2 and not (inner == 1 and node.attr):  # One product, not a stack of thin ones.
            rows = xp.reshape(x, (prod(x.shape[:-1]), inner))
            return xp.reshape(product(rows, y), (*x.shape[:-1], y.shape[-1]))
        x, y = _ranked(xp, x, left, rank), _ranked(xp, y, right, rank)
        if inner == 1:
            return portable.chain(xp, x, y) if node.attr else x * y
        return product(x, y)

    return matmul


def _operation(xp: Any, device: Any, product: Matmul, node: Node, of: list[Node]) -> Callable[..., Array]:
    """The node as a function of its arguments' values."""
    rank, dtype = len(node.shape), dtype_named(xp, node.dtype)
    if hasattr(xp, "tape") and node.op in ("const", "eye", "call"):
        return lambda *args: xp.tape.copy(node, args)
    match node.op:
        case "const":
            return lambda: xp.full(node.shape, node.attr, dtype=dtype, device=device)
        case "eye":
            return lambda: xp.eye(node.shape[0], dtype=dtype, device=device)
        case "cast":
            return lambda x: xp.astype(x, dtype)
        case "reshape":
            return lambda x: xp.reshape(x, _lead(x, of[0]) + node.shape)
        case "broadcast":
            return lambda x: xp.broadcast_to(_ranked(xp, x, of[0], rank), _lead(x, of[0]) + node.shape)
        case "sum":
            return lambda x: xp.sum(x, axis=tuple(axis - rank for axis in node.attr), dtype=dtype, keepdims=True)
        case "call":
            return node.attr
        case "slice":
            return _slice(xp, node)
        case "permute":
            return _permute(xp, node)
        case "concat":
            return _concat(xp, node, *of)
        case "matmul":
            return _matmul(product, xp, node, *of)
    if node.op not in ELEMENTWISE:
        raise KeyError(node.op)
    if hasattr(xp, "tape"):  # Mapping a graph over a new axis gives a graph of the same operations.
        function = partial(xp.chain, guarded=node.attr) if node.op == "chain" else getattr(xp, node.op)
    elif node.op == "chain" and not node.attr:
        function = xp.multiply
    elif node.op in portable.FOR_ARRAYS:
        function = partial(portable.FOR_ARRAYS[node.op], xp)
    else:
        function = getattr(xp, node.op)
    if all(len(arg.shape) == rank for arg in of):
        return function
    return lambda *args: function(*[_ranked(xp, x, each, rank) for x, each in zip(args, of, strict=True)])


def _instructions(
    graph: Graph, xp: Any, device: Any, product: Matmul, varying: tuple[int, ...]
) -> tuple[list[Any], list[Any]]:
    """What to do once, and what to do on each call: (node, function, arguments, values now dead)."""
    moving = graph.dependents(graph.inputs[position] for position in varying)
    last_use = {arg: index for index, node in enumerate(graph.nodes) for arg in node.args}
    once: list[Any] = []
    each: list[Any] = []
    for index, node in enumerate(graph.nodes):
        if node.op != "input":
            function = _operation(xp, device, product, node, [graph.nodes[arg] for arg in node.args])
            dead = [arg for arg in node.args if last_use[arg] == index and arg in moving and arg not in graph.outputs]
            (each if index in moving else once).append((index, function, node.args, dead))
    return once, each


_cached_instructions = lru_cache(maxsize=512)(_instructions)


def _execute(instructions: list[Any], values: list[Array]) -> None:
    for index, function, args, dead in instructions:
        values[index] = function(*[values[arg] for arg in args])
        for arg in dead:
            values[arg] = None


def bind(
    graph: Graph, xp: Any, device: Any, fixed: Mapping[int, Array], product: Matmul = operator.matmul
) -> Callable[..., list[Array]]:
    """The graph as a function of its other inputs. What follows from the fixed ones is computed once."""
    varying = tuple(position for position in range(len(graph.inputs)) if position not in fixed)
    transient = hasattr(xp, "tape") or graph.opaque  # Caching either would keep the caller's objects alive.
    once, each = (_instructions if transient else _cached_instructions)(graph, xp, device, product, varying)
    known: list[Array] = [None] * len(graph.nodes)
    for position, value in fixed.items():
        node = graph.nodes[graph.inputs[position]]
        if is_number(value):
            value = xp.full(node.shape, value, dtype=dtype_named(xp, node.dtype), device=device)
        known[graph.inputs[position]] = value
    _execute(once, known)

    def call(*args: Array) -> list[Array]:
        values = known.copy()
        for position, value in zip(varying, args, strict=True):
            values[graph.inputs[position]] = value
        _execute(each, values)
        return [values[index] for index in graph.outputs]

    return call


def evaluate(
    graph: Graph, xp: Any, device: Any, inputs: Sequence[Array], product: Matmul = operator.matmul
) -> list[Array]:
    numbers = {position: value for position, value in enumerate(inputs) if is_number(value)}
    with np.errstate(all="ignore"):  # A branch that `where` drops, or an iterate, may overflow harmlessly.
        return bind(graph, xp, device, numbers, product)(*[value for value in inputs if not is_number(value)])
