"""A decoded frame, and the clock that gives frames their times."""

import math
from dataclasses import dataclass

from trtserve.detection.image.sources import DeviceFrame, pixels_in
from trtserve.detection.results import Pixels

_LONGEST_STEP_BACK = 1.0
"""Seconds. Less is a stamp out of order, and more is a clock that started again."""
_ROUNDING = 0.002
"""Seconds. Some containers round their stamps to milliseconds."""


@dataclass(frozen=True, slots=True)
class Frame:
    """`number` counts every decoded frame from 1, and `time` is in seconds since the first. `image` is upright."""

    number: int
    time: float
    image: Pixels | DeviceFrame

    @property
    def pixels(self) -> Pixels:
        """A frame on the GPU is fetched each time."""
        return pixels_in(self.image)


class Clock:
    """Turns a stream's time stamps, which may be missing or jump back, into times that start at 0 and always rise."""

    def __init__(self, rate: float) -> None:
        self._step = 1 / rate
        self._origin: float | None = None
        self._last: float | None = None

    def time_of(self, stamp: float | None) -> float:
        time = 0.0 if self._last is None else self._last + self._step
        if stamp is not None:
            if self._origin is None or stamp - self._origin < time - self._step - _LONGEST_STEP_BACK:
                self._origin = stamp - time
            if self._last is not None and stamp - self._origin > self._last:
                time = stamp - self._origin
        self._last = time
        return time


class Sampler:
    """Picks the first frame of each `1 / fps` seconds, or with no `fps` every frame."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._period = -1

    def wants(self, time: float) -> bool:
        if self._fps is None:
            return True
        previous = self._period
        self._period = math.floor((time + _ROUNDING) * self._fps)
        return self._period > previous
