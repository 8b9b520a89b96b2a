"""Decodes baseline JPEGs with kernels of our own, on any card. The structs match `kernels/jpeg_index.cuh`."""

import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trtserve.detection.image.letterbox import Placement
from trtserve.detection.image.pictures import Picture
from trtserve.engines.runtime.cuda import audit, device
from trtserve.engines.runtime.cuda.nvrtc import AUDIT_THREADS, JPEG_DECODE_THREADS, JPEG_INDEX_BYTES, jpeg_cubin
from trtserve.engines.runtime.cuda.planes import Planes, room_after
from trtserve.engines.runtime.multiples import blocks_for, round_up

_DECODING = struct.Struct(f"{audit.JOB.size}s6Q3if")
_START_BYTES = 4
_DC_BYTES = 2
_THREAD_BLOCKS = 2048
"""For each component of a batch. This many fill any card, and a large picture's then take several turns each."""


def room_bytes(pixels: int, file_bytes: int) -> int:
    """The memory that either decoder needs after the planes of a file, whose luma has `pixels`."""
    most_blocks = 3 * pixels // 64
    index_bytes = JPEG_INDEX_BYTES + most_blocks * (_START_BYTES + _DC_BYTES)
    return round_up(index_bytes, 256) + audit.room_bytes(pixels, file_bytes)


class CudaJpegDecoder:
    """For one lane. It notices a damaged file by itself."""

    def __init__(self, resources: ExitStack, architecture: int, stream: Any, max_files: int) -> None:
        self._stream = stream
        self._asked, self._asked_address = device.pinned_memory(resources, max_files * _DECODING.size)
        self._copies = device.device_memory(resources, max_files * _DECODING.size, stream)
        self._doubts, self._doubts_address = device.pinned_memory(resources, max_files)
        self._count = 0
        signatures = {"index_blocks": "PPP", "decode_blocks": "P"}
        self._index, self._decode = device.kernels(jpeg_cubin(architecture), signatures)

    def enqueue(
        self, jpegs: Sequence[Picture], files: Sequence[int], targets: Sequence[Planes], placements: Sequence[Placement]
    ) -> None:
        decodings = []
        most_luma_blocks = 0
        for jpeg, file, planes, placement in zip(jpegs, files, targets, placements, strict=True):
            across, down = jpeg.subsampling
            columns, rows = audit.unit_grid(jpeg)
            luma_blocks = columns * rows * (across * down or 1)
            blocks = luma_blocks + 2 * columns * rows * bool(across)
            most_luma_blocks = max(most_luma_blocks, luma_blocks)

            index = room_after(planes)
            starts = index + JPEG_INDEX_BYTES
            dc_sums = starts + blocks * _START_BYTES
            job = audit.JOB.pack(
                file, round_up(dc_sums + blocks * _DC_BYTES, 256), len(jpeg.data), columns * rows, across * down
            )
            scaled_rows = placement.width if jpeg.orientation > 4 else placement.height
            row_step = jpeg.stored_height / scaled_rows
            decodings.append(_DECODING.pack(job, index, starts, dc_sums, *planes[:4], columns, across or 1, row_step))

        self._count = count = len(decodings)
        self._asked.data[: count * _DECODING.size] = b"".join(decodings)
        tables = (self._asked_address, self._copies, self._doubts_address)
        self._index.prepared_async_call((count, 1), (AUDIT_THREADS, 1, 1), self._stream, *tables)
        per_component = min(blocks_for(most_luma_blocks, JPEG_DECODE_THREADS), blocks_for(_THREAD_BLOCKS, count))
        grid = (per_component, 3, count)
        self._decode.prepared_async_call(grid, (JPEG_DECODE_THREADS, 1, 1), self._stream, self._copies)

    def doubts(self) -> Sequence[int]:
        return self._doubts.data[: self._count]
