"""The GPU's JPEG engines, through nvJPEG's batched API. NVIDIA has no Python binding for it."""

import ctypes
import logging
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from queue import SimpleQueue

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.planes import Planes
from trtserve.engines.runtime.protocol import DeviceError

_HARDWARE_BACKEND = 3
_OUTPUT_YUV = 1
_IMAGE = struct.Struct("4Q4Q")
_BATCHES_AT_ONCE = 2
"""With one, the hardware waits for the CPU between batches. With more, they finish together and their lanes fall into
step: all decode, then all infer."""

_log = logging.getLogger(__name__)


@cache
def library() -> ctypes.CDLL:
    """Raises `DynamicLibNotFoundError` if nvJPEG is not installed."""
    found = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    found.nvjpegCreateEx.argtypes = [integer, pointer, pointer, ctypes.c_uint, pointer]
    found.nvjpegDecodeBatchedInitialize.argtypes = [pointer, pointer, integer, integer, integer]
    found.nvjpegDecodeBatched.argtypes = [pointer] * 6
    return found


class JpegEngines:
    """A card's hardware decoders. Any thread may use them."""

    def __init__(self, resources: ExitStack, handle: ctypes.c_void_p, batches: int) -> None:
        self._idle: SimpleQueue[_Decoder] = SimpleQueue()
        for _ in range(batches):
            self._idle.put(_Decoder(resources, handle))

    def decode(self, files: Sequence[int], sizes: Sequence[int], targets: Sequence[Planes], stream: int) -> bool:
        """Decodes the baseline JPEGs at these host addresses to Y, Cb and Cr planes. False if any file was refused.

        The files must stay in place until the stream has finished. The hardware does not wait for the stream's earlier
        work, so nothing may still be reading the targets. Success does not show that a file is whole: see `audit`.
        """
        decoder = self._idle.get()
        try:
            return decoder.decode(files, sizes, targets, stream)
        finally:
            self._idle.put(decoder)


def open_hardware(resources: ExitStack, lanes: int = 1) -> JpegEngines | None:
    """None if this card has no JPEG engine or nvJPEG is missing."""
    handle = ctypes.c_void_p()
    try:
        status = library().nvjpegCreateEx(_HARDWARE_BACKEND, None, None, 0, ctypes.byref(handle))
    except DynamicLibNotFoundError:
        _log.warning("nvJPEG is not installed, so the GPU's JPEG engines are not used. Install nvidia-nvjpeg.")
        return None
    if status:
        _log.info("This GPU has no JPEG engine (nvJPEG status %d).", status)
        return None
    resources.callback(library().nvjpegDestroy, handle)
    return JpegEngines(resources, handle, min(lanes, _BATCHES_AT_ONCE))


class _Decoder:
    """What nvJPEG needs for one batch at a time."""

    def __init__(self, resources: ExitStack, handle: ctypes.c_void_p) -> None:
        self._library = library()
        self._handle = handle
        self._state = ctypes.c_void_p()
        if status := self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(self._state)):
            raise DeviceError(f"nvJPEG could not make a decoder (status {status}). Are too many processes on this GPU?")
        resources.callback(self._library.nvjpegJpegStateDestroy, self._state)
        self._batch_size = 0
        self._finished = device.Event(resources)

    def decode(self, files: Sequence[int], sizes: Sequence[int], targets: Sequence[Planes], stream: int) -> bool:
        count = len(files)
        addresses = struct.pack(f"{count}Q", *files)
        lengths = struct.pack(f"{count}Q", *sizes)
        images = b"".join([_IMAGE.pack(y, cb, cr, 0, luma, chroma, chroma, 0) for y, cb, cr, luma, chroma in targets])
        # The call returns before its last images are decoded. Until then they need the state.
        self._finished.wait()
        if count != self._batch_size:
            status = self._library.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _OUTPUT_YUV)
            if status:
                raise DeviceError(f"nvJPEG could not prepare a batch of {count} (status {status}).")
        status = self._library.nvjpegDecodeBatched(self._handle, self._state, addresses, lengths, images, stream)
        self._finished.record(stream)
        # A failed batch leaves the state unusable until it is initialised again.
        self._batch_size = 0 if status else count
        return not status
