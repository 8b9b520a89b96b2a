"""Turns an engine's outputs into final detections without leaving the GPU. The structs match `kernels/`."""

import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from trtserve.detection.boxes.heads import labels_every_class
from trtserve.detection.boxes.nms import suppressing_iou
from trtserve.detection.errors import TrtserveError
from trtserve.detection.image.letterbox import Placement
from trtserve.detection.results import MAX_DETECTIONS, Detections, Options
from trtserve.detection.spec import Head
from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.heads import is_half, level_table
from trtserve.engines.runtime.cuda.nvrtc import CANDIDATE_CAPACITY, nms_cubin
from trtserve.engines.runtime.cuda.shapes import MASK_BYTES, GpuShapes, wants_shapes
from trtserve.engines.runtime.cuda.tensors import DeviceTensor

_PLACE, _OPTIONS = struct.Struct("6f"), struct.Struct("2f5i")
"""A request is these two, then a bit for each class."""
_ANSWER = np.dtype([("count", "i4"), ("truncated", "i4"), ("rows", "f4", (MAX_DETECTIONS, 6))])
_FILTER_THREADS = 128
_SUPPRESS_THREADS = 1024


class GpuNms:
    """The buffers and kernels for one set of outputs: `ask`, `enqueue`, wait for the stream, then read `results`."""

    def __init__(
        self,
        resources: ExitStack,
        architecture: int,
        head: Head,
        outputs: Mapping[str, DeviceTensor],
        max_batch: int,
        stream: Any,
    ) -> None:
        self._head = head
        half = is_half(head, outputs)
        signatures = {"filter": "PPP", "suppress": "PPPP"}
        self._filter, self._suppress = device.kernels(nms_cubin(architecture, head, half), signatures)

        table = level_table(head, outputs)
        self._levels = device.device_memory(resources, len(table), stream)
        device.upload(self._levels, table, stream)
        self._mask_bytes = 4 * math.ceil(head.classes / 32)
        request_bytes = _PLACE.size + _OPTIONS.size + self._mask_bytes
        self._requests, _ = device.pinned_memory(resources, max_batch * request_bytes)
        self._device_requests = device.device_memory(resources, len(self._requests), stream)
        self._scratch = device.device_memory(resources, max_batch * _scratch_bytes(head), stream)
        answers, self._device_answers = device.pinned_memory(resources, max_batch * _ANSWER.itemsize)
        self._answers = answers.view(_ANSWER)
        self._tables = (self._levels, self._device_requests, self._scratch)
        self._shapes = None
        if head.extra is not None:
            self._shapes = GpuShapes(resources, architecture, head, outputs, max_batch, self._tables, stream)

    def ask(self, options: Sequence[Options], placements: Sequence[Placement], stream: Any) -> None:
        """Sends each image's options, once the last batch is done. Places in the batch beyond these are skipped."""
        requests: list[bytes] = []
        previous = None
        packed = b""
        for asked, at in zip(options, placements, strict=True):
            if asked is not previous:
                previous = asked
                packed = self._pack_options(asked)
            scale_x, scale_y = at.photo_width / at.width, at.photo_height / at.height
            requests += _PLACE.pack(at.left, at.top, scale_x, scale_y, at.photo_width, at.photo_height), packed
        self._requests.data[:] = b"".join(requests).ljust(len(self._requests), b"\0")
        device.upload_pinned(self._device_requests, self._requests, stream)

    def enqueue(self, batch: int, stream: Any) -> None:
        """May be captured in a graph, whose launches then use the options of the latest `ask`."""
        tables = self._tables
        grid = (math.ceil(self._head.cells / _FILTER_THREADS), batch)
        self._filter.prepared_async_call(grid, (_FILTER_THREADS, 1, 1), stream, *tables)
        self._suppress.prepared_async_call((batch, 1), (_SUPPRESS_THREADS, 1, 1), stream, *tables, self._device_answers)
        if self._shapes is not None:
            self._shapes.enqueue(batch, stream)

    def results(
        self, options: Sequence[Options], placements: Sequence[Placement], stream: Any
    ) -> list[Detections | TrtserveError]:
        """The `answers` to what was asked, with the task's shapes."""
        found = self.answers(len(options))
        return [*found] if self._shapes is None else self._shapes.attach(found, options, placements, stream)

    def answers(self, count: int) -> list[Detections]:
        """The boxes alone."""
        answers = self._answers[:count]
        return [
            Detections(rows[:kept].copy(), bool(truncated))
            for rows, kept, truncated in zip(
                answers["rows"], answers["count"].tolist(), answers["truncated"].tolist(), strict=True
            )
        ]

    def _pack_options(self, asked: Options) -> bytes:
        mask = sum(1 << c for c in asked.classes or () if 0 <= c < self._head.classes)
        filtered = asked.classes is not None
        flags = (asked.agnostic, labels_every_class(self._head, asked), filtered, wants_shapes(self._head, asked))
        packed = _OPTIONS.pack(asked.conf, suppressing_iou(self._head, asked) or 0.0, asked.max_det, *flags)
        return packed + mask.to_bytes(self._mask_bytes, "little")


def memory_bytes(head: Head, max_batch: int) -> int:
    """The GPU memory of a `GpuNms`, near enough."""
    return max_batch * _scratch_bytes(head) + (MASK_BYTES if head.task == "segment" else 0)


def _scratch_bytes(head: Head) -> int:
    box_bytes = 32 if head.task == "obb" else 16
    return 8 * CANDIDATE_CAPACITY + (box_bytes + 8) * (MAX_DETECTIONS + 32) + 16
