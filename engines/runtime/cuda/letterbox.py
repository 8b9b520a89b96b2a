"""Brings a batch of pictures onto the GPU and letterboxes them into an engine's input."""

import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trtserve.detection.image.letterbox import Placement
from trtserve.detection.image.pictures import Picture
from trtserve.detection.slicing.tiles import Tile
from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.nvjpeg import JpegEngines
from trtserve.engines.runtime.cuda.nvrtc import letterbox_cubin
from trtserve.engines.runtime.cuda.planes import Planes
from trtserve.engines.runtime.cuda.pool import MAX_PICTURES, POOL_BYTES, PicturePool
from trtserve.engines.runtime.cuda.surfaces import colours_of_frame
from trtserve.engines.runtime.cuda.tensors import DeviceTensor
from trtserve.engines.runtime.multiples import blocks_for

_JOB = struct.Struct("3Q16i24s")
_RGB, _GREY, _YCBCR, _NV12 = range(4)
_BLOCK, _PATCH_ROWS = 16, 64

_KERNELS = {
    ("float32", 1): "planar_fp32",
    ("float16", 1): "planar_fp16",
    ("float16", 8): "tiled_fp16",
    ("int8", 32): "tiled_int8",
}


class GpuLetterbox:
    """Owns one lane's decoding memory, which all engines share. For one thread at a time."""

    def __init__(
        self,
        resources: ExitStack,
        architecture: int,
        stream: Any,
        nvjpeg: JpegEngines | None,
        cuda_jpeg: bool = False,
        pool_bytes: int = POOL_BYTES,
    ) -> None:
        self._stream = stream
        self._pool = PicturePool(resources, architecture, stream, nvjpeg, cuda_jpeg, pool_bytes)
        self._jobs, _ = device.pinned_memory(resources, MAX_PICTURES * _JOB.size)
        self._device_jobs = device.device_memory(resources, MAX_PICTURES * _JOB.size, stream)
        self._first = 0
        self._planes: list[Planes] = []
        """Of the pictures that are in the pool, from the batch's `_first` on."""
        self._undecoded: list[int] = []
        functions = device.kernels(letterbox_cubin(architecture), dict.fromkeys(_KERNELS.values(), "PPiiiff"))
        self._kernels = dict(zip(_KERNELS, functions, strict=True))
        self.started = device.Event(resources)
        self.decoded = device.Event(resources, sleeps=True)
        self.filling = device.Event(resources)
        stream.synchronize()

    def enqueue(
        self, pictures: Sequence[Picture], placements: Sequence[Placement], spec: ModelSpec, target: DeviceTensor
    ) -> None:
        """`decode`, and then `fill`."""
        self.decode(pictures, placements)
        self.fill(pictures, placements, spec, target)

    def decode(self, pictures: Sequence[Picture], placements: Sequence[Placement]) -> None:
        """Starts on a batch, or on the part of it that fits in the pool. The lane's stream must be idle."""
        self._undecoded = []
        self.started.record(self._stream.handle)
        self._load(pictures, placements, 0)

    def fill(
        self, pictures: Sequence[Picture], placements: Sequence[Placement], spec: ModelSpec, target: DeviceTensor
    ) -> None:
        """Writes the batch that `decode` began to `target`'s first images. Ask `undecoded` before trusting them."""
        while True:
            self._launch(len(self._planes), spec, target, self._first)
            following = self._first + len(self._planes)
            if following == len(pictures):
                return
            self._stream.synchronize()
            self._undecoded = self.undecoded()
            self._load(pictures, placements, following)

    def fill_tiles(
        self,
        picture: Picture,
        tiles: Sequence[Tile],
        placements: Sequence[Placement],
        spec: ModelSpec,
        target: DeviceTensor,
    ) -> None:
        """Writes tiles of the one picture that `decode` was given. The lane's stream must be idle."""
        for index, (tile, at) in enumerate(zip(tiles, placements, strict=True)):
            self._pack_job(index, picture, self._planes[0], at, tile)
        self._send_jobs(len(tiles))
        self._launch(len(tiles), spec, target, 0)

    def undecoded(self) -> list[int]:
        """Once the stream has finished: the positions of the JPEGs that were refused or may be damaged.

        Their inputs can hold anything, other pictures' pixels too.
        """
        return self._undecoded + [self._first + index for index in self._pool.undecoded()]

    def _load(self, pictures: Sequence[Picture], placements: Sequence[Placement], first: int) -> None:
        self._first = first
        self._planes = self._pool.load(pictures[first:], placements[first:])
        for index, planes in enumerate(self._planes):
            self._pack_job(index, pictures[first + index], planes, placements[first + index])
        self._send_jobs(len(self._planes))
        self.decoded.record(self._stream.handle)

    def _pack_job(self, index: int, picture: Picture, planes: Planes, at: Placement, tile: Tile | None = None) -> None:
        width = picture.stored_width
        height = picture.stored_height
        colours = b""
        if picture.encoded:
            colour = _YCBCR if picture.subsampling[0] else _GREY
        elif picture.on_device:
            colour = _NV12
            colours = colours_of_frame(picture.data)
        else:
            colour = _RGB
        source = (width, height, colour, *picture.subsampling, picture.orientation)
        window = tile or ((0, 0, height, width) if picture.orientation > 4 else (0, 0, width, height))
        place = (at.left, at.top, at.width, at.height)
        _JOB.pack_into(self._jobs.data, index * _JOB.size, *planes, *source, *window, *place, colours)

    def _send_jobs(self, count: int) -> None:
        device.upload_pinned(self._device_jobs, self._jobs[: count * _JOB.size], self._stream)

    def _launch(self, count: int, spec: ModelSpec, target: DeviceTensor, first: int) -> None:
        border = 4 if target.vector > 1 else 0
        grid = (blocks_for(spec.width + border, _BLOCK), blocks_for(spec.height + border, _PATCH_ROWS), count)
        wanted = spec.preprocessing
        canvas = (spec.width, spec.height, wanted.bgr, wanted.grey, wanted.scale)
        kernel = self._kernels[target.dtype.name, target.vector]
        address = target.address + first * target.image_bytes
        self.filling.record(self._stream.handle)
        kernel.prepared_async_call(grid, (_BLOCK, _BLOCK, 1), self._stream, self._device_jobs, address, *canvas)
