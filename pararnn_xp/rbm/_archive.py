"""A saved model: an `.npz` file of plain arrays, one of which holds a header in JSON."""

import json
import os
from typing import Any

import numpy as np

from .._errors import InputError
from .._files import replacing

FORMAT = 1
Path = str | os.PathLike[str]


def write(path: Path, kind: str, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "kind": kind, **header}, default=lambda scalar: scalar.item())
    with replacing(path) as file:
        np.savez_compressed(file, header=np.asarray(text), **arrays)
        file.flush()
        os.fsync(file.fileno())  # Or a crash could leave an empty file in place of the last checkpoint.


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            version, found = header["format"], header.get("kind")
        except Exception as error:  # Damage makes `zipfile` and NumPy raise errors of many kinds.
            raise InputError(f"{path} is not a saved model, or is damaged: {error!r}") from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, but this version of pararnn-xp reads format {FORMAT}.")
    if found != kind:
        raise InputError(f"{path} holds a model of the class {found}, not {kind}.")
    return header, arrays
