import numpy as np
import pytest
from PIL import Image

from tests.detection.specs import YOLOX, spec_of
from tests.image_forms import encode, image_forms, odd_sizes
from trtserve.detection.image.decoding import decode_image
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.image.pictures import Picture, picture_from_file
from trtserve.detection.spec import Preprocessing
from trtserve.engines.graph.stem import tiles_from
from trtserve.service.demo.scenes import draw_scene

pytestmark = pytest.mark.gpu
no_decoder = pytest.mark.parametrize("decoder", ["cpu"])

SIZES = [(320, 192), (640, 427), (641, 479), (1, 1), (4000, 50), (50, 4000), (97, 61), (470, 280), (1920, 1080)]


def noise(width, height):
    return np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)


def unscaled(pixels):
    """Unlike `picture_from_pixels`, leaves all the scaling to the kernel."""
    height, width = pixels.shape[:2]
    return Picture(pixels.tobytes(), width, height, width, height)


def reference_levels(images, spec):
    return np.rint(np.stack([letterbox(pixels, spec) for pixels in images]) / spec.preprocessing.scale)


@no_decoder
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("preprocessing", [Preprocessing(), YOLOX], ids=["ultralytics", "yolox"])
def test_within_one_grey_level_of_the_reference(run, preprocessing, dtype):
    spec, images = spec_of(320, 192, preprocessing), [noise(*size) for size in SIZES]
    found, _ = run([unscaled(pixels) for pixels in images], spec, dtype)
    assert np.abs(found - reference_levels(images, spec)).max() <= 1


@no_decoder
@pytest.mark.parametrize(("dtype", "vector", "adjacent"), [("float16", 8, 64), ("int8", 32, 32)])
def test_tiled_inputs_within_one_grey_level_of_the_reference(run, dtype, vector, adjacent):
    spec, images = spec_of(320, 192), [noise(*size) for size in SIZES]
    found, _ = run([unscaled(pixels) for pixels in images], spec, dtype, vector)
    expected = tiles_from(reference_levels(images, spec))
    count, _, rows, columns = expected.shape
    found = found.reshape(count, -1, rows, columns, adjacent).transpose(0, 1, 4, 2, 3).reshape(expected.shape)
    read_by_weights = np.arange(64) % 4 < 3
    assert np.abs(found - expected)[:, read_by_weights].max() <= 1


def assert_like_the_cpu_decoder(found, files, spec):
    """JPEG lets decoders differ by a level in each of Y, Cb and Cr."""
    expected = reference_levels([decode_image(data) for data in files.values()], spec)
    for name, error in zip(files, np.abs(found - expected), strict=True):
        assert error.max() <= 5, name
        assert error.mean() <= 0.5, name


def test_every_image_form_in_one_batch(run):
    spec, pixels = spec_of(320, 192), draw_scene(3).pixels
    files = {form.name: form.data for form in (*image_forms(pixels), *odd_sizes(pixels))}
    pictures = [picture_from_file(data, spec, keep_jpeg=True) for data in files.values()]
    found, undecoded = run(pictures, spec)
    assert_like_the_cpu_decoder(found, files, spec)
    assert {picture.orientation for picture in pictures if picture.encoded} == set(range(1, 9))
    assert not undecoded


@no_decoder
def test_without_a_decoder_every_jpeg_is_left_to_the_cpu(run):
    spec, image = spec_of(320, 192), Image.fromarray(draw_scene(3).pixels)
    files = [encode(image, kind) for kind in ("JPEG", "PNG", "JPEG")]
    found, undecoded = run([picture_from_file(data, spec, keep_jpeg=True) for data in files], spec)
    assert undecoded == [0, 2]
    assert_like_the_cpu_decoder(found[[1]], {"png": files[1]}, spec)


def test_a_batch_larger_than_the_pool_goes_in_parts(run):
    spec = spec_of(320, 192)
    sizes = [(4032, 3024)] * 6 + [(7680, 4320), (640, 480)]
    files = {n: encode(Image.fromarray(draw_scene(n).pixels).resize(size), "JPEG") for n, size in enumerate(sizes)}
    found, undecoded = run([picture_from_file(data, spec, keep_jpeg=True) for data in files.values()], spec)
    assert_like_the_cpu_decoder(found, files, spec)
    assert not undecoded


def test_a_jpeg_that_no_decoder_reads_fails_alone(run):
    spec = spec_of(320, 192)
    files = {seed: encode(Image.fromarray(draw_scene(seed).pixels), "JPEG") for seed in range(2)}
    table = files[0].index(b"\xff\xc4")
    broken = files[0][: table + 5] + b"\xff" * 16 + files[0][table + 21 :]
    pictures = [picture_from_file(data, spec, keep_jpeg=True) for data in (files[0], broken, files[1])]
    found, undecoded = run(pictures, spec)
    assert_like_the_cpu_decoder(found[[0, 2]], files, spec)
    assert undecoded == [1]
