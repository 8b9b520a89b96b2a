"""Decodes an image file to upright RGB pixels on the CPU."""

import io
import re
from pathlib import Path
from typing import cast

import numpy as np
import pi_heif
import simplejpeg
from PIL import Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from trtserve.detection.errors import BadImageError, NotAnImageError, TooLargeError, TrtserveError
from trtserve.detection.image import depth, jpeg
from trtserve.detection.image.sources import Source, pixels_in, read_image
from trtserve.detection.results import Pixels

MAX_PIXELS = 100_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"}
)

pi_heif.register_heif_opener()
# Pillow's own limit is lower than `max_pixels`, which is checked before any pixel is decoded.
Image.MAX_IMAGE_PIXELS = None
# Photoshop's edit history alone can be past Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20

_WHITE_IS_ZERO = 0
_TWELVE_BIT_PEAK = 16
"""The high byte of a 12-bit sample is under this."""
_LOST_PIXELS = re.compile(r"Corrupt JPEG data: (?!\d+ extraneous)|Premature end|two SOI markers")
"""Of libjpeg's warnings, those after which it paints grey or noise. Cameras cause the others in whole pictures."""


def decode_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Pixels:
    """The first frame of any of `FORMATS`, turned as its EXIF data says. Alpha is dropped, as YOLO training does."""
    if not data:
        raise BadImageError("The image is empty.")
    try:
        if data.startswith(jpeg.SIGNATURE):
            return _decode_jpeg(data, max_pixels)
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            check_size(image.width, image.height, max_pixels)
            return upright_pixels(image)
    except UnidentifiedImageError:
        kinds = ", ".join(FORMATS)
        raise NotAnImageError(f"This is not an image in a readable format ({kinds}), or it is cut short.") from None
    except (TrtserveError, MemoryError):
        raise
    except Exception as error:  # Each codec has its own exception types for a damaged file.
        raise BadImageError(f"The image is damaged or truncated: {error}") from error


def upright_pixels(image: Image.Image) -> Pixels:
    """A Pillow image of any mode as RGB, turned as its EXIF data says."""
    low_bytes = depth.low_bytes_of(image)
    image.load()
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _decode_tiff(image, low_bytes)
    pixels = _rgb(image) if low_bytes is None else depth.with_low_bytes(_rgb(image), low_bytes)
    return turn_upright(pixels, jpeg.orientation_in(image.getexif))


def pixels_of(source: Source) -> Pixels:
    """Upright RGB."""
    return decode_image(read_image(source)) if isinstance(source, Path | bytes) else pixels_in(source)


def check_size(width: int, height: int, max_pixels: int) -> None:
    """Refuses an image of more than `max_pixels`."""
    if width * height > max_pixels:
        raise TooLargeError(
            f"The image is {width} x {height} pixels, past the limit of {max_pixels / 1e6:g} megapixels. Scale it down."
        )


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    """Applies an EXIF orientation."""
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels.transpose(1, 0, 2) if orientation > 4 else pixels)


def _decode_jpeg(data: bytes, max_pixels: int) -> Pixels:
    header = jpeg.read_header(data)
    check_size(header.width, header.height, max_pixels)
    data = jpeg.tidied(data, header)
    if header.subsampling is not None:
        return turn_upright(_decode_whole(data), header.orientation)
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        return turn_upright(_rgb(image), header.orientation)


def _decode_whole(data: bytes) -> Pixels:
    try:
        return cast(Pixels, simplejpeg.decode_jpeg(data))
    except ValueError as warning:
        if _LOST_PIXELS.search(str(warning)):
            raise
    return cast(Pixels, simplejpeg.decode_jpeg(data, strict=False))


def _decode_tiff(image: TiffImagePlugin.TiffImageFile, low_bytes: Image.Image | None) -> Pixels:
    """Pillow turns a TIFF upright itself, but misreads some that have over 8 bits."""
    tags = image.tag_v2
    bits, *_ = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))
    in_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    if bits > 8 and in_planes and image.info["compression"] == "raw":
        raise NotAnImageError(f"The TIFF has uncompressed {bits}-bit planes. Save it interleaved, or compressed.")
    pixels = _rgb(image, bits)
    if low_bytes is not None and in_planes and 0 < pixels.max() < _TWELVE_BIT_PEAK:
        raise NotAnImageError("The TIFF has 16-bit planes that hold 12 bits or fewer. Save it interleaved.")
    if low_bytes is not None and not in_planes:
        pixels = depth.with_low_bytes(pixels, low_bytes)
    return ~pixels if bits > 8 and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else pixels


def _rgb(image: Image.Image, bits: int = 16) -> Pixels:
    """`bits` is the depth of a greyscale image that has more than 8."""
    if image.mode in ("F", "I"):
        raise NotAnImageError("The image has signed or 32-bit pixels, of unknown range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray(depth.eight_bits(np.asarray(image), bits))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    # Converting copies even an RGB image, which at the size limit is 400 MB.
    return cast(Pixels, np.asarray(image if image.mode == "RGB" else image.convert("RGB")))
