"""Keeps costly arrays on disk, under a key made of everything that decided them."""

import hashlib
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_FORMAT = 1
"""Raise this when the same inputs should give other arrays."""


def cached(folder: Path, kind: str, inputs: list[str], compute: Callable[[], Arrays]) -> tuple[Arrays, bool]:
    """The arrays for these inputs, and whether they were already there. A damaged file is computed again."""
    key = hashlib.sha256("\0".join([str(_FORMAT), *inputs]).encode()).hexdigest()[:32]
    path = folder / f"{kind}-{key}.npz"
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return dict(stored), True
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        pass
    arrays = compute()
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{uuid.uuid4().hex}.npz"
    try:
        np.savez(partial, **arrays)  # type: ignore[arg-type]
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return arrays, False
