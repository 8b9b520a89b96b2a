"""The GPU's JPEG engines, through nvJPEG's batched API. NVIDIA has no Python binding for it."""

import ctypes
import logging
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from engines.runtime import device
from engines.runtime.protocol import DeviceError
from engines.runtime.shared_files import SharedFiles, address_of

_HARDWARE_BACKEND = 3
_OUTPUT_YUV = 1
_IMAGE = struct.Struct("4Q4Q")
_STAGING_BYTES = 32 << 20

_log = logging.getLogger(__name__)


@cache
def library() -> ctypes.CDLL:
    """Raises `DynamicLibNotFoundError` if nvJPEG is not installed."""
    found = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    found.nvjpegCreateEx.argtypes = [integer, pointer, pointer, ctypes.c_uint, pointer]
    found.nvjpegDecodeBatchedInitialize.argtypes = [pointer, pointer, integer, integer, integer]
    found.nvjpegDecodeBatched.argtypes = [pointer] * 6
    return found


@dataclass(frozen=True, slots=True)
class JpegEngines:
    """A card's hardware decoders."""

    handle: ctypes.c_void_p
    turn: threading.Lock = field(default_factory=threading.Lock)
    """Batches that share the decoders finish together, so their lanes fall into step: all decode, then all infer,
    and the throughput halves. Taking turns keeps them staggered."""


def open_hardware(resources: ExitStack) -> JpegEngines | None:
    """None if this card has no JPEG engine or nvJPEG is missing."""
    handle = ctypes.c_void_p()
    try:
        status = library().nvjpegCreateEx(_HARDWARE_BACKEND, None, None, 0, ctypes.byref(handle))
    except DynamicLibNotFoundError:
        _log.warning("nvJPEG is not installed, so JPEGs are decoded on the CPU. Install nvidia-nvjpeg.")
        return None
    if status:
        _log.info("This GPU has no JPEG engine (nvJPEG status %d), so JPEGs are decoded on the CPU.", status)
        return None
    resources.callback(library().nvjpegDestroy, handle)
    return JpegEngines(handle)


class JpegDecoder:
    """Decodes batches of baseline JPEGs to Y, Cb and Cr planes. For one thread at a time."""

    def __init__(self, resources: ExitStack, engines: JpegEngines) -> None:
        self._library, self._handle, self._turn = library(), engines.handle, engines.turn
        self._state = ctypes.c_void_p()
        if status := self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(self._state)):
            raise DeviceError(f"nvJPEG could not make a decoder (status {status}). Are too many processes on this GPU?")
        resources.callback(self._library.nvjpegJpegStateDestroy, self._state)
        self._batch_size = 0
        self._staging = device.pinned_memory(resources, _STAGING_BYTES)[0].ctypes.data

    def decode(
        self, files: Sequence[bytes | memoryview], targets: Sequence[tuple[int, int, int, int, int]], stream: int
    ) -> bool:
        """Each target is three plane addresses, then the luma and chroma pitches. False if any file was refused.

        The files must stay in place, and this must not be called again, until the stream has finished. The hardware
        does not wait for the stream's earlier work, so nothing may still be reading the targets.
        """
        count = len(files)
        if count != self._batch_size:
            status = self._library.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _OUTPUT_YUV)
            if status:
                raise DeviceError(f"nvJPEG could not prepare a batch of {count} (status {status}).")
        addresses = struct.pack(f"{count}Q", *self._stage(files))
        lengths = struct.pack(f"{count}Q", *map(len, files))
        images = b"".join([_IMAGE.pack(y, cb, cr, 0, luma, chroma, chroma, 0) for y, cb, cr, luma, chroma in targets])
        with self._turn:
            status = self._library.nvjpegDecodeBatched(self._handle, self._state, addresses, lengths, images, stream)
        # A failed batch leaves the state unusable until it is initialised again.
        self._batch_size = 0 if status else count
        return not status

    def _stage(self, files: Sequence[bytes | memoryview]) -> list[int]:
        """The files' addresses in pinned memory, as far as there is room. From any other, nvJPEG is a third slower."""
        addresses, used = [], 0
        for file in files:
            address, size, owner = address_of(file), len(file), getattr(file, "obj", None)
            if isinstance(owner, SharedFiles) and (pinned := owner.pinned_address(address, size)):
                address = pinned
            elif used + size <= _STAGING_BYTES:
                address = ctypes.memmove(self._staging + used, address, size)
                used += (size + 255) & ~255
            addresses.append(address)
        return addresses
