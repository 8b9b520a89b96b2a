"""The CUDA decoder's planes, held to libjpeg-turbo's."""

import io
import random
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from PIL import Image

from tests.detection.specs import spec_of
from tests.gpu.jpegs import CODINGS, SAMPLINGS, jpeg, noise, scene
from trtserve.detection.errors import BadImageError
from trtserve.detection.image.decoding import decode_image
from trtserve.detection.image.letterbox import Placement, letterbox
from trtserve.detection.image.pictures import picture_from_header
from trtserve.engines.runtime.multiples import round_up

pytestmark = pytest.mark.gpu

POISON = 77


@pytest.fixture
def decode(gpu):
    """Gives a file's three planes, or None if it is doubted. `rows` is the height that the letterbox will have."""
    from trtserve.engines.runtime.cuda.jpeg import CudaJpegDecoder, room_bytes

    decoder = CudaJpegDecoder(gpu.resources, gpu.architecture, gpu.stream, 1)

    def planes_of(data, rows=None):
        picture = picture_from_header(data)
        pitch = round_up(picture.stored_width, 64)
        planes = np.full((3, round_up(picture.stored_height, 16), pitch), POISON, np.uint8)
        with ExitStack() as resources:
            file, file_address = gpu.device.pinned_memory(resources, len(data))
            file[:] = np.frombuffer(data, np.uint8)
            size = planes[0].size
            y = gpu.device.device_memory(resources, 3 * size + room_bytes(size, len(data)), gpu.stream)
            gpu.device.upload(y, planes, gpu.stream)
            placement = Placement(picture.width, picture.height, 0, 0, picture.width, rows or picture.height)
            decoder.enqueue([picture], [file_address], [(y, y + size, y + 2 * size, pitch, pitch)], [placement])
            gpu.device.download(planes, y, gpu.stream)
        return None if decoder.doubts()[0] else planes

    return planes_of


def doubled(plane, axis):
    """libjpeg's interpolation of subsampled chroma: 3 to 1 towards the nearer sample."""
    near = np.arange(2 * plane.shape[axis]) // 2
    far = np.clip(near + np.resize([-1, 1], len(near)), 0, near[-1])
    return 0.75 * plane.take(near, axis) + 0.25 * plane.take(far, axis)


def assert_within_two_levels(planes, data):
    image = Image.open(io.BytesIO(data))
    image.draft("YCbCr", None)
    expected = np.atleast_3d(image).astype(float)
    height, width, components = expected.shape
    across, down = picture_from_header(data).subsampling
    assert np.abs(planes[0, :height, :width] - expected[..., 0]).max() <= 2
    for component in range(1, components):
        chroma = planes[component, : -(-height // down), : -(-width // across)]
        chroma = doubled(chroma, 0) if down == 2 else chroma
        chroma = doubled(chroma, 1) if across == 2 else chroma
        assert np.abs(chroma[:height, :width] - expected[..., component]).max() <= 2


@pytest.mark.parametrize("coding", [*CODINGS, {"restart_marker_blocks": 7}], ids=str)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_planes_are_within_two_grey_levels(decode, sampling, coding):
    cases = [(scene((32, 32)), 75), (scene(), 5), (scene(), 100), (scene((1001, 563)), 90), (noise(203, 97), 60)]
    for image, quality in cases:
        data = jpeg(image, sampling, quality=quality, **coding)
        assert_within_two_levels(decode(data), data)


def test_photos_from_real_cameras(decode, shared_data):
    files = [path.read_bytes() for path in sorted((shared_data / "coco/eval/images").iterdir())]
    baseline = [data for data in files if picture_from_header(data)]
    assert len(baseline) > 400
    for data in baseline:
        assert_within_two_levels(decode(data), data)


def test_rows_that_the_letterbox_passes_over_are_not_written(decode):
    data = jpeg(noise(64, 1200))
    whole = decode(data)[0]
    sparse = decode(data, rows=100)[0]
    written = (sparse != POISON).any(axis=1)
    assert np.flatnonzero(written).tolist() == [row for row in range(1200) if row % 12 in (5, 6)]
    np.testing.assert_array_equal(sparse[written], whole[written])


@pytest.mark.parametrize("decoder", ["cuda"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_the_letterbox_reads_no_row_that_was_passed_over(run, sampling, orientation):
    spec = spec_of(64, 64)
    exif = Image.Exif()
    exif[0x0112] = orientation
    sizes = [(100, 139), (333, 200), (257, 384), (90, 1001), (777, 640)]
    files = [jpeg(noise(*size), sampling, quality=80, exif=exif) for size in sizes]
    run([picture_from_header(jpeg(Image.new("RGB", size, "white"), sampling)) for size in sizes], spec)
    found, undecoded = run([picture_from_header(data) for data in files], spec)
    expected = np.stack([letterbox(decode_image(data), spec) for data in files]) / spec.preprocessing.scale
    assert undecoded == []
    assert np.abs(found - np.rint(expected)).max() <= 5


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_fuzzed_file_is_doubted_or_has_every_row_written(decode, coding):
    data = jpeg(scene((96, 64)), **coding)
    size_at = data.index(b"\xff\xc0") + 5
    places = [at for at in range(2, len(data) - 2) if not size_at <= at < size_at + 4]
    chance = random.Random(0)
    outcomes = []
    for _ in range(100):
        fuzzed = bytearray(data)
        for at in chance.sample(places, chance.choice((1, 1, 3, 20))):
            fuzzed[at] = chance.randrange(256)
        with suppress(BadImageError):
            if picture_from_header(bytes(fuzzed)):
                outcomes.append(decode(bytes(fuzzed)))
    decoded = [planes for planes in outcomes if planes is not None]
    assert 0 < len(decoded) < len(outcomes)
    assert all((planes[0, :64, :96] != POISON).any(axis=1).all() for planes in decoded)
