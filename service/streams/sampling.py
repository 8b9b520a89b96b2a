"""Looks at a few of a camera's frames: for a black or frozen picture, for drift, and for capture."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from trtserve.detection.image.sources import DeviceFrame, pixels_in, size_of
from trtserve.detection.results import Detections, Pixels
from trtserve.service.capture.capturer import Capturer, is_chosen
from trtserve.service.ipc.wire import ServedModel
from trtserve.service.metrics.catalog import SOURCE_IMAGES
from trtserve.service.streams.picture import PictureCheck, grid_of
from trtserve.service.streams.snapshots import jpeg_of
from trtserve.service.worker.answers import Found
from trtserve.service.worker.sampling import Sampler
from trtserve.service.worker.sources import Sources

_LOOK_SECONDS = 0.25
_CAPTURE_SECONDS = 1.0
"""Frames that are closer are all but the same, and each would have to be encoded to find that out."""
_CAPTURE_QUALITY = 95


@dataclass(frozen=True, slots=True)
class Observers:
    """Those that all cameras of a process share."""

    sources: Sources
    sampler: Sampler
    capturer: Capturer
    encoding: ThreadPoolExecutor


class FrameSampling:
    """One camera's."""

    def __init__(self, stream: str, observers: Observers) -> None:
        self.picture = PictureCheck()
        self._source = observers.sources.label(stream)
        self._observers = observers
        self._next_look = 0.0
        self._next_capture = 0.0
        self._encoding: Future[None] | None = None

    def see(
        self, image: Pixels | DeviceFrame, model: ServedModel, detections: Detections, all_classes: bool, now: float
    ) -> None:
        """`detections` are those that a request for this frame would have got."""
        SOURCE_IMAGES.labels(model.name, self._source).inc()
        found = Found(*size_of(image), detections, source=self._source)
        if now >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            grid = grid_of(image)
            self.picture.see(grid, now)
            if all_classes:
                self._observers.sampler.offer(model, jpeg_of(grid), found)
        idle = self._encoding is None or self._encoding.done()
        if idle and now >= self._next_capture and is_chosen(model, found):
            self._next_capture = now + _CAPTURE_SECONDS
            self._encoding = self._observers.encoding.submit(self._capture, image, model, found)

    def _capture(self, image: Pixels | DeviceFrame, model: ServedModel, found: Found) -> None:
        self._observers.capturer.put(model, jpeg_of(pixels_in(image), _CAPTURE_QUALITY), found)
