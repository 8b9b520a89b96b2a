"""What a server does only on a GPU: it cuts tiles there, and takes cameras' frames from another process's memory."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

import trtserve
from tests.cameras import Publisher, moving_scene, rtsp_server, write_clip  # noqa: F401
from tests.gpu.test_python_api import assert_agree
from tests.image_forms import encode, image_forms
from tests.servers import Server, wait_until
from tests.service.streams.steps import EVERYWHERE, Stream
from trtserve.service.demo.scenes import draw_scene

pytestmark = pytest.mark.gpu

SLICED = {"slice": 320}


@pytest.fixture(scope="module")
def server(gpu_store, tmp_path_factory):
    store = shutil.copytree(gpu_store, tmp_path_factory.mktemp("server") / "store")
    with Server(store, backend="tensorrt", workers=1) as server:
        yield server


@pytest.fixture(scope="module")
def reference(demo_store):
    with trtserve.load("demo", store=demo_store.root, backend="cpu") as model:
        yield model


def sliced(server, data):
    (record,) = server.detect(data, **SLICED).raise_for_status().json()["results"]
    return trtserve.Result.from_dict(record, "")


def test_a_jpeg_is_sliced_on_the_gpu_as_the_cpu_slices_it(server, reference):
    mosaic = np.hstack([draw_scene(seed).pixels[:300, :400] for seed in range(4)])
    files = [form.data for form in image_forms(mosaic) if form.name in ("orientation-6.jpg", "orientation-3.jpg")]
    assert_agree([sliced(server, data) for data in files], reference.detect(files, conf=0.5, **SLICED))
    server.wait_for_metrics()
    assert len(files) == 2 and server.metric("trtserve_cpu_decodes_total") == 0


def test_the_cpu_has_the_last_word_on_a_sliced_jpeg(server, reference):
    whole = encode(Image.fromarray(draw_scene(0).pixels), "JPEG", restart_marker_rows=1)
    filled = whole.replace(b"\xff\xd3", b"\xff\xff\xd3")
    assert_agree([sliced(server, filled)], [reference.detect(whole, conf=0.5, **SLICED)])
    assert server.detect(whole[: len(whole) // 2] + whole[-2:], **SLICED).status_code == 400


def test_a_camera_is_decoded_by_nvdec_and_outlives_its_processes(server, reference, rtsp_server, tmp_path):  # noqa: F811
    (pixels,) = moving_scene(1)
    pixels = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2]
    people = len(reference.detect(pixels, conf=0.6))
    stream = Stream(server, "door")

    def status():
        return server.http.get("/v1/streams/door").json()

    with Publisher(rtsp_server.url("door"), write_clip(tmp_path / "a.mp4", [pixels] * 10)):
        stream.put(rtsp_server.url("door"), zones=EVERYWHERE)
        wait_until(lambda: status()["frames"] > 5)
        assert status()["decoder"] == "nvdec"
        assert abs(sum(status()["counts"]["zones"]["all"]["inside"].values()) - people) <= 1 < people
        shown = Image.open(io.BytesIO(server.http.get("/v1/streams/door/snapshot?draw=false").content))
        assert np.abs(np.asarray(shown, int) - pixels).mean() < 5

        runners = server.children("runner")
        server.children("streams")[0].kill()
        wait_until(lambda: server.metric("trtserve_restarts_total", process="streams") == 1)
        frames = status()["frames"]
        wait_until(lambda: status()["frames"] > frames + 5)
        assert server.children("runner") == runners

        runners[0].kill()
        wait_until(lambda: status()["state"] != "running")
        frames = status()["frames"]
        wait_until(lambda: status()["frames"] > frames + 5)
