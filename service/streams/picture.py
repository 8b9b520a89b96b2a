"""Tells a black or frozen picture from a live one."""

import cv2

from trtserve.detection.image.sources import DeviceFrame, pixels_in, size_of
from trtserve.detection.results import Pixels
from trtserve.service.streams.records import Condition

FROZEN_SECONDS = 30
_GRID_SIDE = 128
_BLACK_LEVEL = 24
_BLACK_SHARE = 0.98
"""Leaves room for a clock that the camera writes over the picture."""
_SAME_LEVELS = 2


def grid_of(image: Pixels | DeviceFrame) -> Pixels:
    """Single pixels and not averages, so that a sensor's noise still shows."""
    return pixels_in(image, max(1, max(size_of(image)) // _GRID_SIDE)).copy()


class PictureCheck:
    def __init__(self) -> None:
        self.condition: Condition | None = None
        self._reference: Pixels | None = None
        self._changed = 0.0

    def see(self, grid: Pixels, now: float) -> None:
        reference = self._reference
        if reference is None or reference.shape != grid.shape or cv2.absdiff(reference, grid).max() > _SAME_LEVELS:
            self._reference = grid
            self._changed = now
        if (grid < _BLACK_LEVEL).mean() >= _BLACK_SHARE:
            self.condition = "black"
        else:
            self.condition = "frozen" if now - self._changed >= FROZEN_SECONDS else "ok"
