"""Frames on the GPU that a caller is given with its results, and may keep for as long as it likes."""

import weakref
from collections import deque
from typing import TYPE_CHECKING

from trtserve.detection.image.sources import DeviceFrame, pixels_in
from trtserve.detection.results import Pixels

if TYPE_CHECKING:
    from trtserve.detection.image.pictures import Picture


class _LentFrame(DeviceFrame):
    def __init__(self, frame: DeviceFrame) -> None:
        self.width = frame.width
        self.height = frame.height
        self.image: Pixels | DeviceFrame = frame

    def picture(self) -> "Picture":
        assert isinstance(self.image, DeviceFrame)
        return self.image.picture()

    def pixels(self, step: int = 1) -> Pixels:
        return pixels_in(self.image, step)


class LentFrames:
    """One that is still referred to when it is recalled moves to the host. Any other is never fetched."""

    def __init__(self) -> None:
        self._lent: deque[weakref.ref[_LentFrame]] = deque()

    def lend(self, image: Pixels | DeviceFrame) -> Pixels | DeviceFrame:
        if not isinstance(image, DeviceFrame):
            return image
        frame = _LentFrame(image)
        self._lent.append(weakref.ref(frame))
        return frame

    def recall(self, but_last: int = 0) -> None:
        """No engine may be given those frames afterwards."""
        while len(self._lent) > but_last:
            if (frame := self._lent.popleft()()) is not None:
                frame.image = frame.pixels()
