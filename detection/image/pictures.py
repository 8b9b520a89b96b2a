"""An image made ready for a back end: JPEG bytes for a GPU to decode, pixels, or a frame that is on the GPU."""

from dataclasses import dataclass

import numpy as np

from trtserve.detection.errors import UnavailableError
from trtserve.detection.image import jpeg
from trtserve.detection.image.decoding import MAX_PIXELS, check_size, decode_image
from trtserve.detection.image.letterbox import place, resize
from trtserve.detection.results import Pixels
from trtserve.detection.spec import ModelSpec

HARDWARE_SIDES = range(32, 16_384 + 1)
HARDWARE_PIXELS = 34_000_000
"""An 8K frame. Larger JPEGs are decoded on the CPU, which keeps the GPU's decoding memory bounded."""
HARDWARE_BYTES = 32 << 20


@dataclass(slots=True)
class Picture:
    """`width` and `height` are those of the upright original, which boxes refer to."""

    data: bytes | memoryview
    width: int
    height: int
    stored_width: int
    stored_height: int
    """The size of what `data` holds: a JPEG before its orientation, or pixels that may have been scaled down."""
    encoded: bool = False
    """`data` is a baseline JPEG. Otherwise it is upright, packed RGB."""
    orientation: int = 1
    subsampling: tuple[int, int] = (1, 1)
    """As in `JpegHeader`."""
    on_device: bool = False
    """`data` says where a video frame lies in GPU memory."""

    def pixels(self) -> Pixels:
        """Upright RGB, decoded on the CPU if need be."""
        if self.on_device:
            raise UnavailableError("The frame's GPU memory is out of the runner's reach. Set TRTSERVE_NVDEC=false.")
        if self.encoded:
            return decode_image(bytes(self.data))
        return np.frombuffer(self.data, np.uint8).reshape(self.stored_height, self.stored_width, 3)


def picture_from_file(data: bytes, spec: ModelSpec, *, keep_jpeg: bool, max_pixels: int = MAX_PIXELS) -> Picture:
    """Checks an image file. With `keep_jpeg`, a JPEG that hardware can decode is left encoded."""
    if keep_jpeg and (picture := picture_from_header(data, max_pixels)):
        return picture
    return picture_from_pixels(decode_image(data, max_pixels), spec)


def picture_from_header(data: bytes, max_pixels: int = MAX_PIXELS) -> Picture | None:
    """The still encoded picture if the file is a JPEG that hardware can decode. Takes microseconds."""
    if not data.startswith(jpeg.SIGNATURE):
        return None
    header = jpeg.read_header(data)
    width, height = header.width, header.height
    check_size(width, height, max_pixels)
    fits = width in HARDWARE_SIDES and height in HARDWARE_SIDES and width * height <= HARDWARE_PIXELS
    if not fits or len(data) > HARDWARE_BYTES or not header.baseline or header.stray or header.subsampling is None:
        return None
    return Picture(data, *header.upright_size, width, height, True, header.orientation, header.subsampling)


def picture_from_pixels(pixels: Pixels, spec: ModelSpec) -> Picture:
    """Scales a large photo down at once, so that no more than one model input of pixels is queued or copied."""
    height, width = pixels.shape[:2]
    if width > spec.width or height > spec.height:
        pixels = resize(pixels, place(width, height, spec))
    return Picture(np.ascontiguousarray(pixels).reshape(-1).data, width, height, pixels.shape[1], pixels.shape[0])
