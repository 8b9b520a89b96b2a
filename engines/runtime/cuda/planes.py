"""Where a decoded picture lies in GPU memory, and what a decoder of JPEGs offers."""

from collections.abc import Sequence
from typing import Protocol

from trtserve.detection.image.letterbox import Placement
from trtserve.detection.image.pictures import Picture

Planes = tuple[int, int, int, int, int]
"""The addresses of Y, Cb and Cr, then the luma and chroma pitches."""


def room_after(planes: Planes) -> int:
    """The address that follows them. Cb and Cr are of one size."""
    _, cb, cr, _, _ = planes
    return cr + (cr - cb)


class JpegDecoder(Protocol):
    """One lane's way from JPEG files to planes, which are ready in the order of the lane's stream."""

    def enqueue(
        self, jpegs: Sequence[Picture], files: Sequence[int], targets: Sequence[Planes], placements: Sequence[Placement]
    ) -> None:
        """Starts on the `files` in pinned memory. Rows that the letterbox will not read may be left unwritten."""

    def doubts(self) -> Sequence[int]:
        """Once the lane's stream has finished, for each of those files: 0 if its planes hold its own picture."""
