"""One lane's GPU memory for pictures, and the decoder that fills it."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

from trtserve.detection.image.letterbox import Placement
from trtserve.detection.image.pictures import HARDWARE_BYTES, HARDWARE_PIXELS, Picture
from trtserve.engines.runtime.cuda import device, jpeg
from trtserve.engines.runtime.cuda.hardware_jpeg import HardwareJpegDecoder
from trtserve.engines.runtime.cuda.nvjpeg import JpegEngines
from trtserve.engines.runtime.cuda.planes import JpegDecoder, Planes
from trtserve.engines.runtime.cuda.shared_files import pinned_addresses
from trtserve.engines.runtime.cuda.surfaces import planes_of_frame

MAX_PICTURES = 1024
_PADDED_PIXELS = HARDWARE_PIXELS + (2 << 20)
POOL_BYTES = 3 * _PADDED_PIXELS + jpeg.room_bytes(_PADDED_PIXELS, HARDWARE_BYTES)
"""It holds the largest JPEG that reaches the GPU. A larger batch goes in parts."""
SMALL_POOL_BYTES = 64_000_000
"""It holds 32 everyday photos, one of 20 megapixels, or the pixels of the largest input."""


class PicturePool:
    """For one thread at a time. All its work is done in the order of `stream`."""

    def __init__(
        self,
        resources: ExitStack,
        architecture: int,
        stream: Any,
        nvjpeg: JpegEngines | None,
        cuda_jpeg: bool,
        size: int,
    ) -> None:
        self._stream = stream
        self._decoder: JpegDecoder | None = None
        if cuda_jpeg:
            self._decoder = jpeg.CudaJpegDecoder(resources, architecture, stream, MAX_PICTURES)
        elif nvjpeg is not None:
            self._decoder = HardwareJpegDecoder(resources, architecture, stream, MAX_PICTURES, nvjpeg)
        self._size = size
        self._memory = device.device_memory(resources, size, stream)
        self._staging = device.pinned_memory(resources, HARDWARE_BYTES)[0].ctypes.data if self._decoder else 0
        self._jpegs: list[int] = []
        self._left_out = False

    def load(self, pictures: Sequence[Picture], placements: Sequence[Placement]) -> list[Planes]:
        """Starts to decode or upload as many of the pictures as fit, in place of the last. The stream must be idle."""
        planes = self._allot(pictures)
        self._left_out = not planes
        if self._left_out:
            if not (pictures[0].encoded or pictures[0].on_device):
                raise ValueError("A picture is larger than the decoding pool. Make pictures with picture_from_file.")
            # With no pitch, the letterbox reads only the pool's first bytes for it.
            return [(self._memory, self._memory, self._memory, 0, 0)]
        self._jpegs = [index for index in range(len(planes)) if pictures[index].encoded]
        if self._jpegs and self._decoder:
            jpegs = [pictures[index] for index in self._jpegs]
            files = pinned_addresses([each.data for each in jpegs], self._staging)
            targets = [planes[index] for index in self._jpegs]
            self._decoder.enqueue(jpegs, files, targets, [placements[index] for index in self._jpegs])
        for picture, where in zip(pictures, planes, strict=False):
            if not (picture.encoded or picture.on_device):
                device.upload(where[0], picture.data, self._stream)
        return planes

    def undecoded(self) -> list[int]:
        """Once the stream has finished: the positions of the last load's JPEGs that were refused or may be damaged."""
        if self._left_out:
            return [0]
        return list(compress(self._jpegs, self._decoder.doubts())) if self._decoder else self._jpegs

    def _allot(self, pictures: Sequence[Picture]) -> list[Planes]:
        """Ends before a picture that does not fit or is out of reach. After a JPEG's planes is its decoder's room."""
        planes: list[Planes] = []
        address = self._memory
        end = self._memory + self._size
        file_bytes = 0
        for picture in pictures[:MAX_PICTURES]:
            pitch = (picture.stored_width + 63) & ~63
            size = pitch * ((picture.stored_height + 15) & ~15)
            if picture.encoded:
                chroma = size // (picture.subsampling[1] or 1)
                where = (address, address + size, address + size + chroma, pitch, pitch)
                address += size + 2 * chroma + jpeg.room_bytes(size, len(picture.data))
                file_bytes += len(picture.data)
            elif picture.on_device:
                if (frame := planes_of_frame(picture.data)) is None:
                    break
                where = frame
            else:
                where = (address, 0, 0, 3 * picture.stored_width, 0)
                address += 3 * size
            if address > end or file_bytes > HARDWARE_BYTES:
                break
            planes.append(where)
        return planes
