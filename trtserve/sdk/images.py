"""What `detect` takes as an image, brought to one of three forms: a path, a file's bytes, or upright RGB pixels."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtserve.detection.errors import BadImageError, NotAnImageError, TrtserveError
from trtserve.detection.image.decoding import MAX_PIXELS, check_size, upright_pixels
from trtserve.detection.image.sources import DeviceFrame, Source, pixels_in, read_image
from trtserve.detection.results import Pixels

ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any] | DeviceFrame

_ONE_IMAGE = (str, bytes, bytearray, memoryview, np.ndarray, io.IOBase)
"""These can be iterated, but are not lists of images."""
_LARGEST_BMP = 48_000_000
"""Just under a server's default limit for an image."""


def is_many(images: object) -> bool:
    """Whether `detect` was given a list, or any other iterable of images."""
    return isinstance(images, Iterable) and not isinstance(images, _ONE_IMAGE)


def source_of(image: object, bgr: bool = False) -> Source:
    """`bgr` applies to an array alone."""
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().absolute()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, DeviceFrame):
        return image
    if isinstance(image, Image.Image):
        return _checked(_from_pillow(image))
    if isinstance(image, np.ndarray):
        return _checked(_from_array(image, bgr))
    raise NotAnImageError(f"An image is a path, bytes, a Pillow image or a NumPy array, not {type(image).__name__}.")


def file_of(source: Source) -> bytes:
    """An image file for a server. Pixels go as BMP, which is lossless and costs little more than a copy."""
    if isinstance(source, Path | bytes):
        return read_image(source)
    pixels = pixels_in(source)
    file = io.BytesIO()
    if pixels.nbytes <= _LARGEST_BMP:
        Image.fromarray(pixels).save(file, "BMP")
    else:
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _from_pillow(image: Image.Image) -> Pixels:
    check_size(image.width, image.height, MAX_PIXELS)
    try:
        return upright_pixels(image)
    except (TrtserveError, MemoryError):
        raise
    except Exception as error:  # Pillow reads a file only now, and each codec has its own exception types.
        cause = str(error) or "its file is closed"
        raise BadImageError(f"The pixels of the Pillow image cannot be read: {cause}") from error


def _from_array(array: NDArray[Any], bgr: bool) -> Pixels:
    if array.dtype != np.uint8:
        raise NotAnImageError(
            f"The array holds {array.dtype}, whose range is unknown. Give uint8 from 0 to 255: "
            "for values from 0 to 1, (array * 255).round().astype('uint8')."
        )
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        remedies = {
            1: " Give an encoded file as bytes: array.tobytes().",
            3: " If its channels come first, give array.transpose(1, 2, 0).",
            4: " Give a batch as a list: list(array).",
        }
        raise NotAnImageError(
            f"The array's shape is {array.shape}, not height x width x 3, 4 or 1.{remedies.get(array.ndim, '')}"
        )
    if array.shape[2] == 1:
        return array.repeat(3, axis=2)
    if array.shape[2] == 3 and not bgr:
        return np.ascontiguousarray(array)
    # Plane by plane takes a quarter of the time that a copy of array[:, :, ::-1] does.
    return np.stack([array[:, :, channel] for channel in ((2, 1, 0) if bgr else (0, 1, 2))], axis=2)


def _checked(pixels: Pixels) -> Pixels:
    height, width, _ = pixels.shape
    if not pixels.size:
        raise BadImageError(f"The image is empty: {width} x {height} pixels.")
    check_size(width, height, MAX_PIXELS)
    return pixels
