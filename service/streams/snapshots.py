"""A stream's latest frame as a JPEG."""

from dataclasses import dataclass, field

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from trtserve.detection.image.drawing import draw
from trtserve.detection.image.sources import DeviceFrame, pixels_in
from trtserve.detection.results import Detections, Pixels
from trtserve.service.video.drawing import draw_regions, draw_tracks
from trtserve.service.video.records import Counts
from trtserve.service.video.regions import Regions


@dataclass(frozen=True, slots=True)
class LatestFrame:
    """It has no detections while there is no engine."""

    image: Pixels | DeviceFrame
    time: float
    detections: Detections = field(default_factory=lambda: Detections(np.zeros((0, 6), np.float32)))
    track_ids: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    labels: tuple[str, ...] = ()


def snapshot(latest: LatestFrame, overlay: tuple[Regions, Counts] | None, width: int | None) -> bytes:
    """Without `overlay` nothing is drawn. It is scaled down to `width`, and never up."""
    pixels = pixels_in(latest.image)
    if overlay is None:
        image = Image.fromarray(pixels)
    else:
        image = draw(pixels, latest.detections, latest.labels)
        draw_tracks(image, latest.detections.boxes, latest.track_ids)
        draw_regions(image, *overlay)
    if width:
        image.thumbnail((width, image.height))
    return jpeg_of(np.asarray(image))


def jpeg_of(pixels: Pixels, quality: int = 85) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420"))
