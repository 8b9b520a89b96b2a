"""Makes the masks, keypoints or corners of the boxes that NMS kept, on the GPU. The structs match `kernels/`."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtserve.detection.errors import TooLargeError, TrtserveError
from trtserve.detection.image.letterbox import Placement
from trtserve.detection.masks import Masks
from trtserve.detection.results import MAX_DETECTIONS, Detections, Options
from trtserve.detection.spec import Head
from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.heads import is_half, pack_channels
from trtserve.engines.runtime.cuda.nvrtc import shape_threads, shapes_cubin
from trtserve.engines.runtime.cuda.tensors import DeviceTensor

POOL_WORDS = 1 << 20
"""Several times what the masks of 32 everyday photos take. A batch that needs more is fetched in rounds."""

_POOL = struct.Struct("4Q2i")
_USED_OFFSET = _POOL.size - 4
_PROTOTYPES_TAIL = struct.Struct("2ifi")
_NO_ROOM, _NEVER_FITS = -1, -2
_BLOCKS = 128
MASK_BYTES = 4 * POOL_WORDS + 4 * _BLOCKS * 160 * 160
"""The GPU memory in which masks are made, for a model of 640 x 640."""


def wants_shapes(head: Head, options: Options) -> bool:
    return head.extra is not None and (options.masks or head.task != "segment")


class GpuShapes:
    """`tables` are the addresses of the levels, requests and scratch memory of the NMS that this follows."""

    def __init__(
        self,
        resources: ExitStack,
        architecture: int,
        head: Head,
        outputs: Mapping[str, DeviceTensor],
        max_batch: int,
        tables: tuple[int, int, int],
        stream: Any,
    ) -> None:
        assert head.extra is not None
        self._head = head
        self._keypoints = head.extra.keypoints
        self._tables = tables
        tensor = outputs[head.extra.prototypes] if head.extra.prototypes else None
        half_prototypes = tensor is not None and tensor.dtype == np.float16
        cubin = shapes_cubin(architecture, head, is_half(head, outputs), half_prototypes)
        (self._kernel,) = device.kernels(cubin, {"write_shapes": "PPPPii"})

        words, device_words = device.pinned_memory(resources, 4 * POOL_WORDS)
        spans, device_spans = device.pinned_memory(resources, 8 * max_batch * MAX_DETECTIONS)
        self._words = words.view(np.uint32)
        self._spans = spans.view(np.int32).reshape(-1, 2)
        edges = sums = 0
        prototypes = b""
        if tensor is not None:
            _, rows, columns = tensor.shape
            edges = device.device_memory(resources, 4 * POOL_WORDS, stream)
            sums = device.device_memory(resources, 4 * _BLOCKS * rows * columns, stream)
            prototypes = pack_channels(tensor) + _PROTOTYPES_TAIL.pack(rows, columns, head.extra.prototype_stride, 0)
        pool = _POOL.pack(device_words, device_spans, edges, sums, POOL_WORDS, 0) + prototypes
        self._pool = device.device_memory(resources, len(pool), stream)
        device.upload(self._pool, pool, stream)

    def enqueue(self, batch: int, stream: Any, again: bool = False) -> None:
        """May be captured in a graph."""
        device.clear(self._pool + _USED_OFFSET, 4, stream)
        block = (shape_threads(self._head), 1, 1)
        self._kernel.prepared_async_call((_BLOCKS, 1), block, stream, *self._tables, self._pool, batch, again)

    def attach(
        self, found: Sequence[Detections], options: Sequence[Options], placements: Sequence[Placement], stream: Any
    ) -> list[Detections | TrtserveError]:
        """Once the stream has finished, and while the engine's outputs are still those of this batch."""
        wanted = [wants_shapes(self._head, asked) for asked in options]
        counts = [len(each.rows) if shaped else 0 for each, shaped in zip(found, wanted, strict=True)]
        words, spans = self._fetch(sum(counts), len(found), stream)
        parts = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        if self._head.task == "segment":
            listed = spans.tolist()
            return [
                _with_masks(each, words, listed[part], at) if shaped else each
                for each, part, at, shaped in zip(found, parts, placements, wanted, strict=True)
            ]
        field, points, values = ("keypoints", self._keypoints, 3) if self._keypoints else ("corners", 4, 2)
        shapes: Any = words.view(np.float32)[spans[:, :1] + np.arange(points * values)].reshape(-1, points, values)
        return [replace(each, **{field: shapes[part]}) for each, part in zip(found, parts, strict=True)]

    def _fetch(self, count: int, batch: int, stream: Any) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """A copy of all the shapes' words, and each one's start and length there."""
        latest = self._spans[:count]
        spans = np.full((count, 2), _NO_ROOM, np.int64)
        rounds: list[NDArray[np.uint32]] = []
        while True:
            fresh = (spans[:, 0] == _NO_ROOM) & (latest[:, 0] != _NO_ROOM)
            placed = fresh & (latest[:, 0] >= 0)
            spans[fresh] = latest[fresh]
            spans[placed, 0] += sum(map(len, rounds))
            rounds.append(self._words[: latest[placed, 1].sum()].copy())
            if not (spans[:, 0] == _NO_ROOM).any():
                return (rounds[0] if len(rounds) == 1 else np.concatenate(rounds)), spans
            self.enqueue(batch, stream, again=True)
            stream.synchronize()


def _with_masks(
    found: Detections, words: NDArray[np.uint32], spans: Sequence[Sequence[int]], at: Placement
) -> Detections | TrtserveError:
    if any(start == _NEVER_FITS for start, _ in spans):
        return TooLargeError(f"A mask of this picture has over {POOL_WORDS:,} runs. Send it smaller, or use mask=none.")
    runs = tuple(words[start : start + length] for start, length in spans)
    return Detections(found.rows, found.truncated, Masks(at.photo_height, at.photo_width, runs))
