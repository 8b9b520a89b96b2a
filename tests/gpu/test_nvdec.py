"""Frames that NVDEC decodes and that stay on the GPU, held to the CPU's."""

from contextlib import closing

import numpy as np
import pytest
from av.video.reformatter import ColorRange, Colorspace

from tests.cameras import moving_scene, write_clip
from tests.detection.specs import spec_of
from tests.gpu.test_letterbox_kernel import reference_levels
from trtserve.detection.image.sources import DeviceFrame, size_of
from trtserve.service.video.source import SourceOptions, VideoSource

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("decoder", ["cpu"])]


def read(clip, gpu):
    with closing(VideoSource(str(clip), SourceOptions(gpu=gpu))) as source:
        return list(source.frames()), source.notes()


def scene(frames=6, width=400, height=300):
    return [pixels[:height, :width] for pixels in moving_scene(frames)]


def assert_like_the_cpu(run, clip, largest=4):
    """FFmpeg's conversion on the CPU is off by up to three levels."""
    (found, notes), (expected, expected_notes) = read(clip, 0), read(clip, None)
    assert notes == expected_notes
    assert [(each.number, each.time) for each in found] == [(each.number, each.time) for each in expected]
    assert all(isinstance(each.image, DeviceFrame) for each in found)
    spec = spec_of(320, 192)
    levels, _ = run([each.image.picture() for each in found], spec)
    errors = [levels - reference_levels([each.pixels for each in expected], spec)]
    errors += [ours.pixels.astype(int) - theirs.pixels for ours, theirs in zip(found, expected, strict=True)]
    assert max(np.abs(error).max() for error in errors) <= largest
    assert max(np.abs(error).mean() for error in errors) < 1.5
    return found


@pytest.mark.parametrize(
    ("codec", "name", "largest"),
    [
        ("libx264", "a.mp4", 4),
        ("libx264", "a.ts", 4),
        ("libx265", "a.mkv", 4),
        ("libvpx-vp9", "a.webm", 4),
        # These two standards leave the inverse DCT's rounding open.
        ("mpeg4", "a.avi", 10),
        ("mjpeg", "a.avi", 10),
    ],
)
def test_each_codec(run, tmp_path, codec, name, largest):
    options = {"bf": "2"} if codec == "libx264" else None
    assert_like_the_cpu(run, write_clip(tmp_path / name, scene(), codec, options=options), largest)


@pytest.mark.parametrize("matrix", [Colorspace.ITU601, Colorspace.ITU709])
@pytest.mark.parametrize("levels", [ColorRange.MPEG, ColorRange.JPEG])
def test_the_colour_matrix_and_range_are_the_streams(run, tmp_path, matrix, levels):
    assert_like_the_cpu(run, write_clip(tmp_path / "a.mkv", scene(1), colour=(matrix, levels)))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_frame_is_turned_upright(run, tmp_path, degrees, mirrored):
    assert_like_the_cpu(run, write_clip(tmp_path / "a.mp4", scene(1), rotation=(degrees, mirrored)))


def test_the_resolution_may_change(run, tmp_path):
    parts = [write_clip(tmp_path / f"{side}.ts", scene(5, side, 270)).read_bytes() for side in (322, 400)]
    (clip := tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert [size_of(frame.image) for frame in assert_like_the_cpu(run, clip)] == [(322, 270)] * 5 + [(400, 270)] * 5


def test_a_sample_is_every_few_of_the_frames_pixels(run, tmp_path):
    (frame,), _ = read(write_clip(tmp_path / "a.mp4", scene(1)), 0)
    np.testing.assert_array_equal(frame.image.pixels(6), frame.pixels[::6, ::6])


@pytest.mark.parametrize(("codec", "side"), [("msmpeg4", 256), ("libx265", 32)], ids=["codec", "size"])
def test_the_cpu_decodes_what_the_card_cannot(run, tmp_path, codec, side):
    clip = write_clip(tmp_path / "a.mkv", scene(3, side, side), codec)
    (found, _), (expected, _) = read(clip, 0), read(clip, None)
    assert len(found) == 3
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.image, theirs.image)


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv444p"])
def test_the_cpu_converts_other_pixel_formats(run, tmp_path, pixel_format):
    clip = write_clip(tmp_path / "a.mkv", scene(3), "libx265", pixel_format=pixel_format)
    (found, _), (expected, _) = read(clip, 0), read(clip, None)
    assert len(found) == 3
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours.image.astype(int) - theirs.image).mean() < 1.5


def test_decoding_goes_on_after_damage(run, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", scene(30))
    whole, _ = read(clip, 0)
    data = bytearray(clip.read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    clip.write_bytes(data)
    frames, notes = read(clip, 0)
    np.testing.assert_array_equal(frames[-1].pixels, whole[-1].pixels)
    assert "is damaged" in notes[0]


def test_frames_that_are_let_go_take_no_more_memory(run, tmp_path):
    with closing(VideoSource(str(write_clip(tmp_path / "a.mp4", scene(30))), SourceOptions(gpu=0))) as source:
        places = {frame.image.picture().data for frame in source.frames()}
    assert len(places) <= 2
