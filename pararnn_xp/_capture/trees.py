"""Nested arguments: tuples, lists, dicts, dataclasses, and whatever JAX, torch or optree have registered as a pytree.

A framework opens its own types, one level at a time. It cannot do the whole walk: JAX would sort a dict's keys, which
a step can see, and none of them opens a plain dataclass, or lets a step return a list for a tuple.
"""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .._arrays import is_array, is_compiling, is_number

# As in JAX, a None in a tree is a node with no children.
# A structure is None for a leaf. Otherwise it is the node's class, its keys or definition, and its children's.
Structure = Any
_BUILT_IN = (dict, tuple, list)
# One that is not imported has no types to open. Dynamo can read only the first.
_PYTREE_MODULES = ("torch.utils._pytree", "jax.tree_util", "optree")


def _opened(node: Any, objects: bool) -> tuple[Any, Any] | None:
    """A node's keys or definition, and its children. None for a leaf."""
    if isinstance(node, dict):
        return tuple(node), node.values()
    if isinstance(node, (tuple, list)) or node is None:
        return None, node or ()
    if not objects or is_array(node) or is_number(node) or isinstance(node, (str, type)):
        return None
    for pytrees in [sys.modules[name] for name in _PYTREE_MODULES[: 1 if is_compiling() else 3] if name in sys.modules]:
        children, definition = pytrees.tree_flatten(node, lambda value: value is not node)
        if len(children) != 1 or children[0] is not node:
            return definition, children
    if dataclasses.is_dataclass(node):
        # `__post_init__` may add to the fields. Dynamo 2.11 cannot list attributes, so it is asked only then.
        lists = hasattr(node, "__post_init__") if is_compiling() else True
        names = tuple(vars(node) if lists and hasattr(node, "__dict__") else [f.name for f in dataclasses.fields(node)])
        return names, [getattr(node, name) for name in names]
    return None


def flatten(tree: Any, objects: bool = True) -> tuple[list[Any], Structure]:
    """Without `objects`, only tuples, lists and dicts are opened."""
    if hasattr(tree, "__dlpack__"):
        return [tree], None
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, objects)


def _collect(tree: Any, leaves: list[Any], objects: bool) -> Structure:
    if (opened := _opened(tree, objects)) is None:
        leaves.append(tree)
        return None
    children: list[Structure] = []
    for child in opened[1]:  # Most are arrays, and a call for each would be a fifth of a small solve's time.
        if type(child) is float or hasattr(child, "__dlpack__"):
            leaves.append(child)
            children.append(None)
        else:
            children.append(_collect(child, leaves, objects))
    return type(tree), opened[0], tuple(children)


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    """From as many of the first leaves as it takes."""
    return leaves[0] if structure is None else _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    built = [_build(child, leaves) for child in children]
    if kind is type(None):
        return None
    if keys is None:
        return kind(*built) if hasattr(kind, "_fields") else kind(built)
    if issubclass(kind, dict):
        return dict(zip(keys, built, strict=True))
    if not isinstance(keys, tuple):
        return keys.unflatten(built)
    instance = object.__new__(kind)  # Its constructor has run once already, and may check or convert its arguments.
    for name, value in zip(keys, built, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def match(structure: Structure, tree: Any, lenient: bool = False) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is nested differently.

    If this is `lenient`, a None stands for a whole subtree of them.
    """
    if lenient and tree is None:
        return [None] * len(paths(structure, ""))
    if structure is None:
        return None if isinstance(tree, _BUILT_IN) or tree is None else [tree]
    (kind, keys, children), opened = structure, _opened(tree, True)
    if opened is None or (type(tree) is not kind and not (issubclass(kind, _BUILT_IN) and isinstance(tree, _BUILT_IN))):
        return None
    found, subtrees = opened[0], list(opened[1])
    if isinstance(keys, tuple) and isinstance(found, tuple) and set(found) == set(keys):
        subtrees = [subtrees[found.index(key)] for key in keys]
    elif found != keys or len(subtrees) != len(children):
        return None
    leaves = []
    for child, subtree in zip(children, subtrees, strict=True):
        if (matched := match(child, subtree, lenient)) is None:
            return None
        leaves += matched
    return leaves


def paths(structure: Structure, root: str) -> list[str]:
    """A name for each leaf, such as `params['w']` or `h0.mean`."""
    if structure is None:
        return [root]
    kind, keys, children = structure
    labels = [f"[{key!r}]" for key in (keys if isinstance(keys, tuple) else range(len(children)))]
    if isinstance(keys, tuple) and not issubclass(kind, dict):
        labels = [f".{key}" for key in keys]
    return [path for label, child in zip(labels, children, strict=True) for path in paths(child, root + label)]


def classes(structure: Structure) -> list[type]:
    """Those of a tree's nodes that may have methods, which a step could call."""
    inner = [kind for child in structure[2] if child for kind in classes(child)]
    return inner if structure[0] in (*_BUILT_IN, type(None)) else [structure[0], *inner]
