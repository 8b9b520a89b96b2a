import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

from trtserve.detection.image.decoding import turn_upright
from trtserve.detection.image.sources import DeviceFrame
from trtserve.detection.image.yuv import Colours


@pytest.mark.parametrize(
    ("colours", "levels"),
    [
        (Colours.of(0.299, 0.114, full_range=True), [(76, 85, 255), (150, 44, 21), (29, 255, 107)]),
        (Colours.of(0.299, 0.114, full_range=False), [(81, 90, 240), (145, 54, 34), (41, 240, 110)]),
        (Colours.of(0.2126, 0.0722, full_range=False), [(63, 102, 240), (173, 42, 26), (32, 240, 118)]),
    ],
    ids=["JPEG", "BT.601", "BT.709"],
)
def test_the_standards_levels_for_red_green_and_blue(colours, levels):
    rgb = np.column_stack([levels, np.ones(3)]) @ colours.matrix().T
    np.testing.assert_allclose(rgb, 255 * np.eye(3), atol=1.5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_orientation_means_what_it_does_in_exif(orientation):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    np.testing.assert_array_equal(turn_upright(pixels, orientation), ImageOps.exif_transpose(image))


def test_a_frame_is_pickled_as_its_pixels():
    class Grey(DeviceFrame):
        picture = None

        def pixels(self, step=1):
            return np.full((2, 3, 3), 7, np.uint8)

    np.testing.assert_array_equal(pickle.loads(pickle.dumps(Grey())), Grey().pixels())
