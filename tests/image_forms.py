"""One picture saved in every way that people really send it, and files that are not whole pictures."""

import io
import struct
import zlib
from dataclasses import dataclass

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, TiffImagePlugin

# What a camera stores for each EXIF orientation, given the upright picture.
_STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
_LOSSY = 4.0
# Orientation 6, and a resolution that is text.
_EXIF_6_WITH_A_MISTYPED_TAG = b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


@dataclass(frozen=True)
class Form:
    """A file, named with its usual suffix, and the upright RGB pixels that it shows."""

    name: str
    data: bytes
    pixels: np.ndarray
    tolerance: float = 0.0
    """The mean absolute error, in grey levels, that its compression may cause."""


@dataclass(frozen=True)
class Corrupt:
    """A file that must be refused with this HTTP status, by a message that holds `cause`."""

    name: str
    data: bytes
    status: int
    cause: str


def image_forms(pixels):
    """Every form of an RGB picture. Greyscale and palette forms show other `pixels` than those given."""
    return [*_jpeg_forms(pixels), *_png_forms(pixels), *_other_forms(pixels)]


def odd_sizes(pixels):
    """The picture stretched to sizes that tend to break resizing and chroma handling, as JPEG and as PNG."""
    forms = []
    for width, height in ((1, 1), (4000, 50), (50, 4000), (641, 479)):
        image = Image.fromarray(pixels).resize((width, height))
        forms.append(Form(f"{width}x{height}.jpg", encode(image, "JPEG", quality=98), np.asarray(image), 2 * _LOSSY))
        forms.append(Form(f"{width}x{height}.png", encode(image, "PNG"), np.asarray(image)))
    return forms


def corrupt_files(pixels):
    """Files that every decoder must refuse."""
    image = Image.fromarray(pixels)
    jpeg, png = encode(image, "JPEG"), encode(image, "PNG")
    frame, start = jpeg.index(b"\xff\xc0"), jpeg[: len(jpeg) // 3]
    with_thumbnail = _with_segment(jpeg, 0xE1, b"Exif\0\0" + encode(image.resize((32, 32)), "JPEG"))
    progressive = encode(image, "JPEG", progressive=True)
    return [
        Corrupt("empty.jpg", b"", 400, "empty"),
        Corrupt("text.jpg", b"<html><body>404 Not Found</body></html>", 415, "not an image"),
        Corrupt("noise.jpg", np.random.default_rng(0).bytes(4096), 415, "not an image"),
        Corrupt("signature-only.jpg", jpeg[:3], 400, "truncated"),
        Corrupt("half-header.jpg", jpeg[: frame + 6], 400, "truncated"),
        Corrupt("half.jpg", jpeg[: len(jpeg) // 2], 400, "truncated"),
        Corrupt("half-with-thumbnail.jpg", with_thumbnail[: -len(jpeg) // 2], 400, "truncated"),
        Corrupt("half-progressive.jpg", progressive[: len(progressive) // 2], 400, "truncated"),
        Corrupt("cut-then-end-marker.jpg", start + jpeg[-2:], 400, "damaged or truncated"),
        Corrupt("cut-then-next-frame.jpg", start + jpeg, 400, "damaged or truncated"),
        Corrupt("middle-lost.jpg", start + jpeg[-len(jpeg) // 4 :], 400, "damaged or truncated"),
        Corrupt("no-width.jpg", _overwrite(jpeg, frame + 7, b"\0\0"), 400, "damaged"),
        Corrupt("bad-huffman-table.jpg", _overwrite(jpeg, jpeg.index(b"\xff\xc4") + 5, b"\xff" * 16), 400, "damaged"),
        Corrupt("half.png", png[: len(png) // 2], 400, "truncated"),
        Corrupt("half.webp", encode(image, "WEBP")[:400], 400, "truncated"),
        Corrupt("deep-planes.tiff", _tiff((2, 2), 16, 2, [bytes(8)] * 3), 415, "interleaved"),
        Corrupt("huge.jpg", _overwrite(jpeg, frame + 5, struct.pack(">HH", 30_000, 30_000)), 413, "megapixels"),
        Corrupt("huge.png", _png(30_000, 30_000, 8, b""), 413, "megapixels"),
    ]


def encode(image, kind, **settings):
    """A Pillow image as the bytes of a file."""
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def _jpeg_forms(pixels):
    image = Image.fromarray(pixels)
    grey = image.convert("L")

    def jpeg(source=image, **settings):
        return encode(source, "JPEG", quality=95, **settings)

    def sampled(factor):
        settings = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
        return cv2.imencode(".jpg", pixels[..., ::-1], settings)[1].tobytes()

    files = {
        "420": jpeg(),
        "422": jpeg(subsampling="4:2:2"),
        "444": jpeg(subsampling="4:4:4"),
        "411": sampled(cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411),
        "440": sampled(cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440),
        "progressive": jpeg(progressive=True),
        "optimized-tables": jpeg(optimize=True),
        "restart-markers": jpeg(restart_marker_rows=1),
        "cmyk": jpeg(image.convert("CMYK")),
        "rgb": jpeg(keep_rgb=True, subsampling="4:4:4"),
        "motion-photo": jpeg() + b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(20_000),
        "mpo": encode(image, "MPO", quality=95, save_all=True, append_images=[image.reduce(4).rotate(90)]),
        "damaged-exif": _with_segment(jpeg(), 0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        "webcam-with-padding": jpeg()[:-2] + bytes(40) + b"\xff\xd9",
        "webcam-without-tables": _without_huffman_tables(jpeg()),
        "progressive-orientation-6": jpeg(_stored(image, 6), exif=_exif(6), progressive=True),
    }
    files |= {f"orientation-{turn}": jpeg(_stored(image, turn), exif=_exif(turn)) for turn in range(1, 9)}
    forms = [Form(f"{name}.jpg", data, pixels, _LOSSY) for name, data in files.items()]
    return [*forms, Form("grey.jpg", jpeg(grey), _shown(grey), _LOSSY)]


def _png_forms(pixels):
    image = Image.fromarray(pixels)
    grey, palette = image.convert("L"), image.quantize(255)
    faded = image.convert("RGBA")
    faded.putalpha(Image.linear_gradient("L").resize(image.size))
    rows = b"".join(b"\0" + row.tobytes() for row in (pixels.astype(np.uint16) * 257).astype(">u2"))
    return [
        Form("rgb.png", encode(image, "PNG"), pixels),
        Form("alpha.png", encode(faded, "PNG"), pixels),
        Form("orientation-6.png", encode(_stored(image, 6), "PNG", exif=_exif(6)), pixels),
        Form("mistyped-tag.png", encode(_stored(image, 6), "PNG", exif=_EXIF_6_WITH_A_MISTYPED_TAG), pixels),
        Form("damaged-exif.png", encode(image, "PNG", exif=b"Exif\0\0no TIFF header"), pixels),
        Form("large-profile.png", encode(image, "PNG", icc_profile=bytes(1_500_000)), pixels),
        Form("16-bit.png", _png(*image.size, 16, rows), pixels),
        Form("grey.png", encode(grey, "PNG"), _shown(grey)),
        Form("grey-alpha.png", encode(grey.convert("LA"), "PNG"), _shown(grey)),
        Form("grey-16-bit.png", encode(_deep(grey), "PNG"), _shown(grey)),
        Form("palette.png", encode(palette, "PNG"), _shown(palette)),
        Form("palette-alpha.png", encode(palette, "PNG", transparency=bytes(range(255))), _shown(palette)),
    ]


def _other_forms(pixels):
    image = Image.fromarray(pixels)
    grey, palette = image.convert("L"), image.quantize(255)
    return [
        Form("lossy.webp", encode(image, "WEBP", quality=95, method=0), pixels, _LOSSY),
        Form("lossless.webp", encode(image, "WEBP", lossless=True, method=0), pixels),
        Form("orientation-6.webp", encode(_stored(image, 6), "WEBP", lossless=True, method=0, exif=_exif(6)), pixels),
        Form("rgb.bmp", encode(image, "BMP"), pixels),
        Form("lzw.tiff", encode(image, "TIFF", compression="tiff_lzw"), pixels),
        Form("orientation-8.tiff", encode(_stored(image, 8), "TIFF", exif=_exif(8)), pixels),
        Form("grey-16-bit.tiff", encode(_deep(grey), "TIFF"), _shown(grey)),
        Form("grey-12-bit.tiff", _tiff(image.size, 12, 1, [_packed_in_12_bits(grey)]), _shown(grey)),
        Form("white-is-zero.tiff", _tiff(image.size, 16, 0, [(~np.asarray(_deep(grey))).tobytes()]), _shown(grey)),
        Form("planes.tiff", _tiff(image.size, 8, 2, [band.tobytes() for band in image.split()]), pixels),
        Form(
            "animated.gif", encode(palette, "GIF", save_all=True, append_images=[palette.rotate(90)]), _shown(palette)
        ),
        Form("rgb.avif", encode(image, "AVIF", quality=95, speed=10, max_threads=1), pixels, _LOSSY),
        Form("rgb.heic", _heic(image, 1), pixels, _LOSSY),
        Form("orientation-6.heic", _heic(image, 6), pixels, _LOSSY),
    ]


def _heic(image, orientation):
    file = io.BytesIO()
    stored = _stored(image, orientation)
    settings = {"quality": 90, "exif": _exif(orientation).tobytes(), "enc_params": {"preset": "ultrafast"}}
    pillow_heif.encode("RGB", stored.size, stored.tobytes(), file, **settings)
    return file.getvalue()


def _stored(image, orientation):
    return image.transpose(_STORED_AS[orientation]) if orientation > 1 else image


def _exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def _shown(image):
    return np.asarray(image.convert("RGB"))


def _deep(grey):
    return Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)


def _overwrite(data, at, replacement):
    return data[:at] + replacement + data[at + len(replacement) :]


def _with_segment(jpeg, marker, body):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + jpeg[2:]


def _without_huffman_tables(jpeg):
    """Motion-JPEG frames leave out the standard tables, which Pillow writes just before the scan."""
    return jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]


def _png(width, height, bits, rows):
    """Pillow writes neither 16-bit colour nor a header that promises more than follows."""
    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def _packed_in_12_bits(grey):
    bits = np.unpackbits(np.asarray(grey)[..., None], axis=2)
    return np.packbits(np.dstack([bits, bits[..., :4]]).reshape(grey.height, -1), axis=1).tobytes()


def _tiff(size, bits, photometric, planes):
    """Pillow writes neither separate planes nor 12 bits."""
    tags, count = TiffImagePlugin.ImageFileDirectory_v2(), len(planes)
    tags.update({256: size[0], 257: size[1], 258: (bits,) * count, 262: photometric, 277: count, 284: min(count, 2)})
    tags.update({273: tuple(len(planes[0]) * index for index in range(count)), 279: tuple(map(len, planes))})
    tags.save(file := io.BytesIO())
    return file.getvalue() + b"".join(planes)
