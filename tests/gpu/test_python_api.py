"""`trtserve.build`, `load` and a back-fill on the tensorrt back end, held against the CPU's answers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtserve
from tests.cameras import moving_scene, write_clip
from trtserve.detection.image.decoding import decode_image
from trtserve.detection.image.sources import DeviceFrame
from trtserve.detection.truth.scoring import Truth, score
from trtserve.engines.report import read_report
from trtserve.engines.store import Store
from trtserve.service.backfill.pipeline import MANY_PHOTOS
from trtserve.service.demo.scenes import write_scenes

pytestmark = pytest.mark.gpu

SCENES = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("python-api")


@pytest.fixture(scope="module")
def photos(folder):
    write_scenes(folder / "scenes", SCENES, first_seed=5000)
    return sorted((folder / "scenes").iterdir())


@pytest.fixture(scope="module")
def report(gpu_store):
    store = Store(gpu_store)
    return read_report(store, store.model("demo").engine)


@pytest.fixture(scope="module")
def model(gpu_store):
    with trtserve.load("demo", store=gpu_store, backend="tensorrt") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def expected(demo_store, photos):
    """What the float model is sure of."""
    with trtserve.load("demo", store=demo_store.root, backend="cpu") as reference:
        return reference.detect(photos, conf=0.5)


def assert_agree(results, expected):
    """Boxes of another photo, as from a mistake in order or in sharing memory, would score near 0."""
    assert [(each.width, each.height) for each in results] == [(each.width, each.height) for each in expected]
    truths = [Truth(each.boxes, each.class_ids) for each in expected]
    assert score([each.to_detections() for each in results], truths).map50 > 0.9


def test_a_built_engine_answers_one_photo_and_a_list_of_several_batches(report, model, photos, expected):
    assert (report.backend, model.backend, model.engine) == ("tensorrt", "tensorrt", report.engine)
    assert_agree([model.detect(photo) for photo in photos], expected)
    assert_agree(model.detect(photos * 3), expected * 3)


def test_arrays_and_files_share_a_batch_with_a_bad_one(model, photos, expected):
    pixels = [decode_image(photo.read_bytes()) for photo in photos]
    assert_agree(model.detect([each[:, :, ::-1] for each in pixels], bgr=True), expected)
    forms = [
        (photo, array, Image.fromarray(array), np.asfortranarray(array))
        for photo, array in zip(photos, pixels, strict=True)
    ]
    mixed = [each[index % 4] for index, each in enumerate(forms)]
    bad, *results = model.detect([photos[0].read_bytes()[:2000], *mixed], return_errors=True)
    assert isinstance(bad, trtserve.BadImageError)
    assert_agree(results, expected)


def test_jpegs_are_sliced_as_their_pixels_are(model, photos):
    pixels = [decode_image(photo.read_bytes()) for photo in photos]
    assert_agree(model.detect(photos, slice=160), model.detect(pixels, slice=160, conf=0.5))


@pytest.mark.parametrize("options", [{}, {"slice": 320}], ids=["whole", "sliced"])
def test_a_video_stays_on_the_gpu_and_gives_the_cpus_boxes(model, demo_store, tmp_path, options):
    clip = write_clip(tmp_path / "a.mp4", [pixels[:300, :400] for pixels in moving_scene(40, step=2)])
    with trtserve.load("demo", store=demo_store.root, backend="cpu") as reference:
        expected = list(reference.track(clip, conf=0.5, **options))
    results = list(model.track(clip, **options))
    assert_agree(results, expected)
    first, *_, last = results
    assert isinstance(first._source, DeviceFrame)
    assert not any(isinstance(each._source.image, DeviceFrame) for each in results)
    assert first.plot().size == last.plot().size == (400, 300)


def test_threads_share_the_model(model, photos, expected):
    def turned(items, by):
        return items[by:] + items[:by]

    with ThreadPoolExecutor(8) as pool:
        for by, results in enumerate(pool.map(lambda by: model.detect(turned(photos, by)), range(SCENES))):
            assert_agree(results, turned(expected, by))


def test_a_model_that_is_never_closed_ends_with_its_process(report, gpu_store, photos):
    program = "import sys, trtserve; m = trtserve.load('demo', store=sys.argv[1]); print(m.detect(sys.argv[2]).engine)"
    command = [sys.executable, "-c", program, gpu_store, photos[0]]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()[-1] == report.engine


def test_a_backfill_through_helpers_keeps_each_photos_answer(report, gpu_store, folder, photos, expected):
    count, links = 4 * MANY_PHOTOS, folder / "links"
    links.mkdir()
    for index in range(count):
        if index % 50:
            (links / f"{index:04}.jpg").symlink_to(photos[index % SCENES])
        else:
            Image.fromarray(decode_image(photos[index % SCENES].read_bytes())).save(links / f"{index:04}.png")
    (links / "0500-cut.jpg").write_bytes(photos[0].read_bytes()[:2000])
    options = ("--store", gpu_store, "--backend", "tensorrt", "--output", folder / "out.jsonl")
    command = [sys.executable, "-m", "trtserve", "detect", "demo", links, *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and f"1 of {count + 1} images" in done.stderr, done.stderr
    lines = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    assert {line["engine"] for line in lines} == {report.engine}
    results = [trtserve.Result.from_dict(line, report.engine) for line in lines if "error" not in line]
    assert_agree(results, [expected[index % SCENES] for index in range(count)])
