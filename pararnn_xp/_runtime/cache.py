"""Compiled kernels on disk."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._files import replacing

_DIGEST = hashlib.sha256().digest_size


def cache_folder() -> Path:
    import platformdirs  # Slow to import.

    return Path(os.environ.get("PARARNN_XP_CACHE") or platformdirs.user_cache_dir("pararnn-xp"))


def cached_binary(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from disk if it is there. `key` must hold all that the result depends on.

    A file begins with a checksum, so a damaged one is rebuilt. One that cannot be written is done without.
    """
    name = hashlib.sha256(key.encode())
    path = cache_folder() / name.hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(name.digest() + stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]
    binary = build()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(name.digest() + binary).digest() + binary)
    return binary
