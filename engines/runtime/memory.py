"""Keeps count of a process's GPU memory, against the user's cap and what the card has free."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack

from trtserve.detection.errors import TrtserveError

CONTEXT_BYTES = 560_000_000
"""For CUDA and TensorRT themselves, which no call tells. They take 550 MB of an H100, and less of a smaller card."""
_MB = 10**6


class NoRoomError(TrtserveError):
    """The GPU works, but has too little memory for this."""

    status = 503


class MemoryBudget:
    """`free_bytes` asks the card, which other processes use too."""

    def __init__(self, cap: int | None, free_bytes: Callable[[], int]) -> None:
        self.used = CONTEXT_BYTES
        self._cap = math.inf if cap is None else cap
        self._free_bytes = free_bytes
        self._counting = threading.RLock()

    def room(self) -> int:
        return int(min(self._free_bytes(), self._cap - self.used))

    def claim(self, resources: ExitStack, size: int) -> None:
        """Counts `size` bytes until `resources` closes, or raises `NoRoomError`."""
        with self._counting:
            if size > self.room():
                raise NoRoomError(self._refusal(size))
            self.used += size
        resources.callback(self._release, size)

    def _release(self, size: int) -> None:
        with self._counting:
            self.used -= size

    def _refusal(self, size: int) -> str:
        remedies = "build with a lower --max-batch or --size, lower TRTSERVE_LANES, or serve fewer models"
        if self.used + size > self._cap:
            return (
                f"It needs {size / _MB:,.0f} MB of GPU memory beside the {self.used / _MB:,.0f} MB in use, and "
                f"TRTSERVE_MAX_GPU_BYTES allows {self._cap / _MB:,.0f} MB in all. Raise that, {remedies}."
            )
        return (
            f"It needs {size / _MB:,.0f} MB of GPU memory, and the card has {self._free_bytes() / _MB:,.0f} MB free. "
            f"Stop other programs on the card, {remedies}."
        )
