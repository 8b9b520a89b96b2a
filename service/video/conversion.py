"""From a decoder's frames to images that an engine takes: upright RGB, or a frame that stays on the GPU."""

from typing import TYPE_CHECKING, cast

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from trtserve.detection.image.decoding import turn_upright
from trtserve.detection.image.sources import DeviceFrame
from trtserve.detection.image.yuv import Colours
from trtserve.detection.results import Pixels

if TYPE_CHECKING:
    from trtserve.engines.runtime.cuda.surfaces import Surfaces

_BT601 = (0.299, 0.114)
_RED_AND_BLUE = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
"""By a stream's matrix coefficients: BT.709, FCC, SMPTE 240M and BT.2020."""
_ORIENTATIONS = {(False, False): (1, 5), (True, False): (2, 8), (True, True): (3, 7), (False, True): (4, 6)}
"""By whether the stored columns and rows are reversed: without and with a transposition."""


class FrameConverter:
    """For one video. It takes each frame's own colour matrix and range, and BT.601 where none is stated."""

    def __init__(self, surfaces: "Surfaces | None" = None) -> None:
        self._surfaces = surfaces
        self._reformatter = VideoReformatter()
        self._rotation: int | None = None
        self._orientation = 1

    def image(self, frame: av.VideoFrame) -> Pixels | DeviceFrame:
        if frame.rotation != self._rotation:
            # Reading side data puts a frame in a reference cycle, so it is not done for each.
            self._rotation = frame.rotation
            self._orientation = _orientation_of(frame)
        if self._surfaces and frame.sw_format and frame.sw_format.name == "nv12":
            return self._on_device(frame, self._surfaces)
        pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return turn_upright(cast(Pixels, pixels), self._orientation)

    def _on_device(self, frame: av.VideoFrame, surfaces: "Surfaces") -> DeviceFrame:
        from trtserve.engines.runtime.cuda.surfaces import Nv12

        luma, chroma = frame.planes
        full_range = frame.color_range == ColorRange.JPEG
        colours = Colours.of(*_RED_AND_BLUE.get(frame.colorspace, _BT601), full_range=full_range)
        planes = (luma.buffer_ptr, chroma.buffer_ptr, luma.line_size)
        return surfaces.copy_of(Nv12(*planes, frame.width, frame.height, colours, self._orientation))


def _orientation_of(frame: av.VideoFrame) -> int:
    """The display matrix takes (x, y) to (a x + c y, b x + d y). Unlike the angle, it tells a mirror from a turn."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(data), np.int32)[:5].tolist()
    transposed: bool = abs(b) > abs(a)
    return _ORIENTATIONS[(b < 0, c < 0) if transposed else (a < 0, d < 0)][transposed]
