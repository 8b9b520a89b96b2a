"""Puts image files where the GPU can fetch them: without a copy, if another process wrote them to shared memory."""

import ctypes
import mmap
import threading
from collections.abc import Iterable
from typing import Self

import numpy as np
from cuda.bindings import driver

from trtserve.engines.runtime.cuda.device import Device

HANDLE_BYTES = 64
"""Of a `CUipcMemHandle`. The bindings for CUDA 12 give no field for them."""
PINNED_BYTES = 16 << 20
"""Workers fill their memory from the start, so under ordinary load every file lies within this much."""


class SharedFiles(mmap.mmap):
    """Its first part is mapped a second time and pinned. CUDA refuses a copy from memory that is only partly pinned."""

    def __new__(cls, gpu: Device, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0)

    def __init__(self, gpu: Device, descriptor: int) -> None:
        self._gpu = gpu
        self._pinned_bytes = 0
        self._opened: dict[bytes, int] = {}
        self._opening = threading.Lock()
        self._twin = mmap.mmap(descriptor, min(len(self), PINNED_BYTES))
        self._start = address_of(self)
        self._twin_start = address_of(self._twin)
        with gpu.current():
            # Memory behind a file on disk cannot be pinned. Its files are then copied.
            if gpu.reads_host_addresses and not driver.cuMemHostRegister(self._twin_start, len(self._twin), 0)[0]:
                self._pinned_bytes = len(self._twin)

    def pinned_address(self, part: bytes | memoryview) -> int | None:
        """Where the bytes of one of its slices lie in pinned memory, if they do."""
        # NumPy takes several times as long to give an address.
        offset = ctypes.addressof(ctypes.c_char.from_buffer(part)) - self._start
        return self._twin_start + offset if offset + len(part) <= self._pinned_bytes else None

    def device_address(self, handle: bytes) -> int | None:
        """Of GPU memory that the other process shares. It stays mapped with these files. None if that process died."""
        with self._opening:
            if handle not in self._opened:
                shared = driver.CUipcMemHandle()
                ctypes.memmove(shared.getPtr(), handle, HANDLE_BYTES)
                flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
                status, address = driver.cuIpcOpenMemHandle(shared, flags)
                if status:
                    return None
                self._opened[handle] = int(address)
            return self._opened[handle]

    def __del__(self) -> None:
        """Runs once no picture refers to this memory."""
        with self._gpu.current():
            if self._pinned_bytes:
                driver.cuMemHostUnregister(self._twin_start)
            for address in self._opened.values():
                driver.cuIpcCloseMemHandle(address)


def pinned_addresses(files: Iterable[bytes | memoryview], staging: int) -> list[int]:
    """Copies the files that are not pinned to the pinned memory at `staging`, which must have room for them all.

    Kernels read no other host memory, and nvJPEG reads it a third slower.
    """
    addresses = []
    for file in files:
        owner = getattr(file, "obj", None)
        address = owner.pinned_address(file) if isinstance(owner, SharedFiles) else None
        if address is None:
            address = ctypes.memmove(staging, address_of(file), len(file))
            staging += len(file)
        addresses.append(address)
    return addresses


def address_of(buffer: bytes | memoryview | mmap.mmap) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
