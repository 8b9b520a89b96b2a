import weakref

import numpy as np

from trtserve.detection.image.sources import DeviceFrame
from trtserve.service.video.lent import LentFrames


class Grey(DeviceFrame):
    width, height, picture = 3, 2, None

    def __init__(self, level, fetched):
        self._level, self._fetched = level, fetched

    def pixels(self, step=1):
        self._fetched.append(self._level)
        return np.full((2, 3, 3), self._level, np.uint8)


def test_only_the_frames_that_are_kept_are_fetched_and_none_stays_on_the_device():
    lent, fetched, on_device = LentFrames(), [], weakref.WeakSet()

    def lend(level):
        on_device.add(frame := Grey(level, fetched))
        return lent.lend(frame)

    kept = [lend(level) for level in range(6)][::2]
    lent.recall(but_last=2)
    assert (fetched, len(on_device)) == ([0, 2], 1)
    lent.recall()
    assert [frame.pixels().max() for frame in kept] == fetched == [0, 2, 4]
    assert not on_device
