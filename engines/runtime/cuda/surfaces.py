"""Video frames in GPU memory, as NV12. A picture's data then says where its frame lies, to any process on that card."""

import ctypes
import struct
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cache
from typing import cast

import cv2
import numpy as np
from cuda.bindings import driver

from trtserve.detection.image.decoding import turn_upright
from trtserve.detection.image.pictures import Picture
from trtserve.detection.image.sources import DeviceFrame
from trtserve.detection.image.yuv import Colours
from trtserve.detection.results import Pixels
from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.planes import Planes
from trtserve.engines.runtime.cuda.shared_files import HANDLE_BYTES, SharedFiles
from trtserve.engines.runtime.multiples import blocks_for

_PLACE = struct.Struct(f"{HANDLE_BYTES}sQQQ")
"""The buffer's handle for other processes, its address in this one, the pitch, and the offset of the chroma."""
_COLOURS = struct.Struct("6f")
_SMALLEST_BUFFER = 2 << 20
"""CUDA packs smaller ones into one block, whose handle they would share."""
_DEFAULT_STREAM = 0
"""FFmpeg writes its frames in this one's order."""


@dataclass(frozen=True, slots=True)
class Nv12:
    """A decoder's frame: the addresses of its luma and of its interleaved Cb and Cr, which have one pitch."""

    luma: int
    chroma: int
    pitch: int
    width: int
    height: int
    colours: Colours
    orientation: int


@dataclass(frozen=True, slots=True)
class _Buffer:
    address: int
    handle: bytes


class Surfaces:
    """One card's buffers. They are used again and never freed, since a runner keeps each mapped."""

    def __init__(self, index: int) -> None:
        self.gpu = device.Device(index)
        self._free: defaultdict[int, deque[_Buffer]] = defaultdict(deque)

    def copy_of(self, frame: Nv12) -> "Surface":
        """The decoder may then write over its own."""
        luma_bytes = frame.pitch * frame.height
        chroma_bytes = frame.pitch * blocks_for(frame.height, 2)
        # Powers of two keep the pool small, however often a camera changes its resolution.
        size = max(_SMALLEST_BUFFER, 1 << (luma_bytes + chroma_bytes - 1).bit_length())
        free = self._free[size]
        with self.gpu.current():
            try:
                buffer = free.pop()
            except IndexError:
                address = device.checked(driver.cuMemAlloc(size))
                handle = device.checked(driver.cuIpcGetMemHandle(address))
                buffer = _Buffer(int(address), ctypes.string_at(handle.getPtr(), HANDLE_BYTES))
            surface = Surface(self.gpu, frame, buffer, free)
            for offset, plane, length in ((0, frame.luma, luma_bytes), (luma_bytes, frame.chroma, chroma_bytes)):
                device.checked(driver.cuMemcpyDtoDAsync(buffer.address + offset, plane, length, _DEFAULT_STREAM))
            device.checked(driver.cuStreamSynchronize(_DEFAULT_STREAM))
        return surface


@cache
def surfaces_on(index: int) -> Surfaces:
    return Surfaces(index)


class Surface(DeviceFrame):
    """Its buffer goes back to the pool when nothing refers to it any more."""

    def __init__(self, gpu: device.Device, frame: Nv12, buffer: _Buffer, free: deque[_Buffer]) -> None:
        self._gpu = gpu
        self._frame = frame
        self._buffer = buffer
        self._free = free
        self.width, self.height = (frame.height, frame.width) if frame.orientation > 4 else (frame.width, frame.height)

    def __del__(self) -> None:
        self._free.append(self._buffer)

    def picture(self) -> Picture:
        frame = self._frame
        place = _PLACE.pack(self._buffer.handle, self._buffer.address, frame.pitch, frame.pitch * frame.height)
        data = place + _COLOURS.pack(*frame.colours)
        sizes = (self.width, self.height, frame.width, frame.height)
        return Picture(data, *sizes, orientation=frame.orientation, on_device=True)

    def pixels(self, step: int = 1) -> Pixels:
        frame = self._frame
        # Each row of chroma serves two of luma, so a sample takes every second row at most.
        step += step % 2 if step > 1 else 0
        luma = self._rows(0, frame.height, step)[:, : frame.width : step]
        pairs = self._rows(frame.height, blocks_for(frame.height, 2), max(1, step // 2)).reshape(
            -1, frame.pitch // 2, 2
        )
        chroma = pairs.repeat(2, axis=0).repeat(2, axis=1) if step == 1 else pairs[:, :: step // 2]
        levels = np.dstack([luma, chroma[: luma.shape[0], : luma.shape[1]]])
        return turn_upright(cast(Pixels, cv2.transform(levels, frame.colours.matrix())), frame.orientation)

    def _rows(self, first: int, count: int, step: int) -> Pixels:
        pitch = self._frame.pitch
        rows = np.empty((blocks_for(count, step), pitch), np.uint8)
        with self._gpu.current():
            device.download_rows(rows, self._buffer.address + first * pitch, step * pitch)
        return rows


def planes_of_frame(data: bytes | memoryview) -> Planes | None:
    """From the data of a `Surface.picture`, which another process made if it lies in shared memory."""
    handle, address, pitch, chroma = _PLACE.unpack_from(data)
    if isinstance(owner := getattr(data, "obj", None), SharedFiles):
        address = owner.device_address(handle)
    return None if address is None else (address, address + chroma, 0, pitch, pitch)


def colours_of_frame(data: bytes | memoryview) -> bytes:
    """As the letterbox kernel takes them."""
    return bytes(data[_PLACE.size :])
