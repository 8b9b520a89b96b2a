"""Decodes JPEGs on the card's JPEG engines, while the audit checks the same files."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trtserve.detection.image.letterbox import Placement
from trtserve.detection.image.pictures import Picture
from trtserve.engines.runtime.cuda import audit, device
from trtserve.engines.runtime.cuda.nvjpeg import JpegEngines
from trtserve.engines.runtime.cuda.planes import Planes, room_after


class HardwareJpegDecoder:
    """For one lane. The audit runs on the lane's `stream`, and the hardware on a stream of its own."""

    def __init__(
        self, resources: ExitStack, architecture: int, stream: Any, max_files: int, engines: JpegEngines
    ) -> None:
        self._engines = engines
        # nvJPEG's own small kernels would otherwise queue behind other lanes' convolutions.
        self._lane_stream: int = stream.handle
        self._stream = device.urgent_stream(resources)
        self._audit = audit.GpuAudit(resources, architecture, stream, max_files)
        self._decoded = device.Event(resources)
        self._count = 0
        self._refused: list[int] = []

    def enqueue(
        self, jpegs: Sequence[Picture], files: Sequence[int], targets: Sequence[Planes], placements: Sequence[Placement]
    ) -> None:
        sizes = [len(jpeg.data) for jpeg in jpegs]
        self._count = len(jpegs)
        self._refused = []
        self._audit.enqueue(jpegs, files, [room_after(planes) for planes in targets])
        if not self._engines.decode(files, sizes, targets, self._stream):
            # One bad file fails the whole batch.
            for index, (file, size, target) in enumerate(zip(files, sizes, targets, strict=True)):
                self._decoded.record(self._stream)
                self._decoded.wait()
                if not self._engines.decode([file], [size], [target], self._stream):
                    self._refused.append(index)
        self._decoded.record(self._stream)
        self._decoded.hold(self._lane_stream)

    def doubts(self) -> Sequence[int]:
        doubts = self._audit.doubts[: self._count]
        for index in self._refused:
            doubts[index] = 1
        return doubts
