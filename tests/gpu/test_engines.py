import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, replace
from functools import cache
from threading import Event
from time import sleep

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.compilable import all_in_int8, compilable
from tests.engines.graph.test_rows import as_rows
from tests.engines.test_preprocessing import MEAN, STD, trained_on
from tests.image_forms import encode
from trtserve.calibration.graph.network import attribute
from trtserve.calibration.graph.sessions import Session
from trtserve.detection.errors import BadImageError, TrtserveError, UnavailableError
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.image.pictures import Picture, picture_from_file, picture_from_pixels
from trtserve.detection.results import Options
from trtserve.detection.truth.scoring import Truth, score
from trtserve.engines.check.batches import batch_fault
from trtserve.engines.graph.lowering import lower
from trtserve.engines.graph.preprocessing import with_normalisation
from trtserve.engines.runtime.backends import open_backend
from trtserve.engines.runtime.cpu import CpuBackend
from trtserve.engines.runtime.ladder import batch_ladder
from trtserve.engines.runtime.memory import CONTEXT_BYTES, NoRoomError
from trtserve.engines.runtime.protocol import PlanOptions, ReplicatedEngine
from trtserve.engines.trt.builder import plan_for_tracing
from trtserve.engines.trt.concessions import Concessions
from trtserve.engines.trt.versions import is_strongly_typed
from trtserve.service.demo.scenes import draw_scene

pytestmark = pytest.mark.gpu

MAX_BATCH = 20
OPTIONS = [Options(), Options(conf=0.001, multi_label=True), Options(iou=0.1, agnostic=True), Options(max_det=2)]


@pytest.fixture(scope="module")
def built(backend, tmp_path_factory):
    """Builds each model and precision once."""

    @cache
    def build(name, precision):
        graph, spec = compilable(name, precision, tmp_path_factory.mktemp("photos"))
        fractions = []
        options = PlanOptions(precision, MAX_BATCH, 0, tmp_path_factory.getbasetemp() / "timings")
        return graph, spec, backend.compile(graph, spec, options, fractions.append), fractions

    return build


@pytest.fixture
def load(backend):
    engines = []
    yield lambda plan, spec: engines.append(backend.load(plan.data, spec)) or engines[-1]
    for engine in engines:
        engine.close()


def mixed_pictures(spec, count):
    """JPEGs of several samplings, which hardware decodes, among PNGs, which it does not."""
    forms = [("JPEG", {"subsampling": 0}), ("PNG", {}), ("JPEG", {"subsampling": 2})]
    files = [encode(Image.fromarray(draw_scene(n).pixels), forms[n % 3][0], **forms[n % 3][1]) for n in range(count)]
    return [picture_from_file(data, spec, keep_jpeg=True) for data in files]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_demo_engine_finds_what_the_cpu_finds(built, load, precision):
    graph, spec, plan, _ = built("demo", precision)
    pictures = mixed_pictures(spec, MAX_BATCH)
    found = load(plan, spec).detect(pictures, [Options(conf=0.1)] * MAX_BATCH)
    expected = CpuBackend().load(graph.SerializeToString(), spec).detect(pictures, [Options(conf=0.5)] * MAX_BATCH)
    accuracy = score(found.results, [Truth(each.boxes, each.class_ids) for each in expected.results])
    assert accuracy.map50 > 0.97
    assert accuracy.map50_95 > (0.9 if precision == "int8" else 0.95)
    assert min(found.seconds.decode, found.seconds.preprocess, found.seconds.inference, found.seconds.nms) > 0


@pytest.mark.parametrize("name", ["yolov5", "yolox", "end2end", "head_kept"])
def test_each_layout_gives_the_cpus_best_box(built, load, name):
    graph, spec, plan, _ = built(name, "fp16")
    assert_gives_the_cpus_best_box(load(plan, spec), graph, spec, slack=0.02)


def test_rows_for_each_cell_go_through_nms(backend, load):
    graph, spec = compilable(as_rows("head_kept"), "fp32", None)
    assert spec.head.coding == "rows" and not spec.head.nms_free
    engine = load(backend.compile(graph, spec, PlanOptions("fp32", 2, 0), lambda _: None), spec)
    pictures = [picture_from_pixels(draw_scene(0).pixels, spec)]
    for options in ([Options(conf=0.001, iou=0.3)], [Options(conf=0.001, iou=1, max_det=1000)]):
        (found,) = engine.detect(pictures, options).results
        (expected,) = CpuBackend().load(graph.SerializeToString(), spec).detect(pictures, options).results
        assert len(found.rows) == len(expected.rows) > 0
    assert_gives_the_cpus_best_box(engine, graph, spec, slack=0.002)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_model_with_a_mean_finds_what_the_cpu_finds(backend, load, tmp_path, precision):
    model = onnx.load(trained_on(tmp_path / "a.onnx", MEAN, STD))
    graph, spec = compilable(with_normalisation(model, MEAN, STD), precision, tmp_path / "photos")
    engine = load(backend.compile(graph, spec, PlanOptions(precision, 8, 0), lambda _: None), spec)
    pictures = mixed_pictures(spec, 8)
    expected = CpuBackend().load(graph.SerializeToString(), spec).detect(pictures, [Options(conf=0.5)] * 8)
    found = engine.detect(pictures, [Options(conf=0.1)] * 8)
    assert score(found.results, [Truth(each.boxes, each.class_ids) for each in expected.results]).map50 > 0.97


def test_engines_that_share_workspaces_keep_their_own_answers(built, load):
    engines = []
    for name, precision in (("demo", "int8"), ("demo", "fp16"), ("yolov5", "fp16")):
        _, spec, plan, _ = built(name, precision)
        engine, pictures = load(plan, spec), mixed_pictures(spec, 3)
        engines.append((engine, pictures, engine.detect(pictures, OPTIONS[:3]).results))

    def check(turn):
        engine, pictures, expected = engines[turn % len(engines)]
        for ours, theirs in zip(engine.detect(pictures, OPTIONS[:3]).results, expected, strict=True):
            np.testing.assert_array_equal(ours.rows, theirs.rows)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(300)))


def test_under_a_cap_a_swap_still_fits_and_what_cannot_fit_is_refused(built):
    from trtserve.engines.runtime.cuda.pool import SMALL_POOL_BYTES

    _, spec, plan, _ = built("demo", "int8")
    with (
        closing(open_backend("tensorrt", max_gpu_bytes=CONTEXT_BYTES + SMALL_POOL_BYTES + 10**6)) as tiny,
        pytest.raises(NoRoomError, match="TRTSERVE_MAX_GPU_BYTES"),
    ):
        tiny.load(plan.data, spec)
    with (
        closing(open_backend("tensorrt", max_gpu_bytes=CONTEXT_BYTES + 5 * SMALL_POOL_BYTES)) as small,
        closing(small.load(plan.data, spec)) as old,
        closing(small.load(plan.data, spec)) as new,
    ):
        assert small.lanes == 1 and new.replicas == old.replicas
        assert batch_fault(new, spec, scene_files()) is None
        large = encode(Image.fromarray(draw_scene(0).pixels).resize((6000, 5000)), "JPEG")
        pictures = [picture_from_file(data, spec, keep_jpeg=True) for data in (scene_files()[0], large)]
        found = new.detect(pictures, [Options()] * 2)
        assert found.cpu_decoded == 1 and all(len(each.rows) for each in found.results)


def test_lanes_that_share_one_workspace_keep_their_own_answers(built, monkeypatch):
    monkeypatch.setattr("trtserve.engines.runtime.cuda.engine.GpuEngine._has_room_for", lambda *_: False)
    _, spec, plan, _ = built("demo", "int8")
    pictures = mixed_pictures(spec, 6)
    with closing(open_backend("tensorrt", lanes=3)) as backend, closing(backend.load(plan.data, spec)) as engine:
        alone = [engine.detect([picture], [Options()]).results for picture in pictures]
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda picture: engine.detect([picture], [Options()]).results, pictures * 100))
    assert found == alone * 100


def assert_gives_the_cpus_best_box(engine, graph, spec, slack):
    pictures = [picture_from_pixels(draw_scene(seed).pixels, spec) for seed in range(min(3, engine.max_batch))]
    options = [Options(conf=0.001, iou=1, max_det=1000)] * len(pictures)
    found = engine.detect(pictures, options).results
    expected = CpuBackend().load(graph.SerializeToString(), spec).detect(pictures, options).results
    for ours, theirs in zip(found, expected, strict=True):
        # A pixel of the model's input is several of the photo's.
        close = np.abs(ours.rows - theirs.rows[0]) <= [*[200 * slack] * 4, slack, 0]
        assert close.all(axis=1).any()


def test_an_images_answer_in_a_mixed_batch_is_its_answer_alone(built, load):
    _, spec, plan, _ = built("demo", "int8")
    engine, pictures = load(plan, spec), mixed_pictures(spec, MAX_BATCH)
    options = [OPTIONS[index % len(OPTIONS)] for index in range(MAX_BATCH)]
    alone = [engine.detect([picture], [wanted]).results[0] for picture, wanted in zip(pictures, options, strict=True)]
    assert all(len(each.rows) for each in alone)

    def check(seed):
        chosen = np.random.default_rng(seed).permutation(MAX_BATCH)[: 1 + seed % MAX_BATCH]
        found = engine.detect([pictures[i] for i in chosen], [options[i] for i in chosen]).results
        for index, each in zip(chosen, found, strict=True):
            np.testing.assert_array_equal(each.rows, alone[index].rows)

    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(check, range(20 * MAX_BATCH))
        # Loading captures graphs, which must not disturb the batches in flight.
        load(plan, spec)
        list(batches)


def scene_files():
    return [encode(Image.fromarray(draw_scene(seed).pixels), "JPEG") for seed in range(4)]


@pytest.mark.parametrize(
    ("name", "precision"),
    [("demo", "fp32"), ("demo", "fp16"), ("demo", "int8"), ("yolov5", "fp16"), ("yolox", "fp16"), ("end2end", "fp16")],
)
def test_every_captured_graph_gives_the_same_answers(built, load, name, precision):
    _, spec, plan, _ = built(name, precision)
    engine = load(plan, spec)
    assert isinstance(engine, ReplicatedEngine) and engine.replicas > 1
    assert batch_fault(engine, spec, scene_files()) is None


def test_one_wrong_graph_on_one_lane_is_found(built, load):
    _, spec, plan, _ = built("demo", "int8")
    engine = load(plan, spec)
    # The graph for 17 and 18 images now runs only 16, which leaves the last two places without an answer.
    graphs, ladder = engine._replicas[-1]._graphs, batch_ladder(MAX_BATCH)
    graphs[ladder.index(18)] = graphs[ladder.index(16)]
    fault = batch_fault(engine, spec, scene_files())
    assert f"In a batch of 18 on lane {engine.replicas}, the known image in place 17 " in fault


def test_checking_every_graph_disturbs_no_engine_that_serves(backend, built, load):
    _, spec, plan, _ = built("demo", "int8")
    serving, new, pictures, files = load(plan, spec), load(plan, spec), mixed_pictures(spec, 3), scene_files()
    expected = serving.detect(pictures, [Options()] * 3).results
    checked = Event()

    def serve():
        while not checked.is_set():
            found = serving.detect(pictures, [Options()] * 3).results
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours.rows, theirs.rows)
            # As in a runner, which sends the answers here and so lets another thread have the lane.
            sleep(0.0002)

    with ThreadPoolExecutor(backend.lanes) as pool:
        lanes = [pool.submit(serve) for _ in range(backend.lanes)]
        try:
            fault = batch_fault(new, spec, files)
        finally:
            checked.set()
        for lane in lanes:
            lane.result()
    assert fault is None


def test_the_cpu_has_the_last_word_on_a_damaged_jpeg(built, load):
    _, spec, plan, _ = built("demo", "int8")
    engine = load(plan, spec)
    whole = encode(Image.fromarray(draw_scene(0).pixels), "JPEG", restart_marker_rows=1)
    # The standard allows 0xFF as filling before a marker. The audit does not vouch for such a file.
    filled = whole.replace(b"\xff\xd3", b"\xff\xff\xd3")
    files = (whole, whole[: len(whole) // 2] + whole[-2:], filled)
    options = [Options(), Options(), Options(max_det=2)]
    found = engine.detect([picture_from_file(data, spec, keep_jpeg=True) for data in files], options)
    expected = engine.detect([picture_from_file(whole, spec, keep_jpeg=keep) for keep in (True, False)], options[1:])
    np.testing.assert_array_equal(found.results[0].rows, expected.results[0].rows)
    assert isinstance(found.results[1], BadImageError)
    np.testing.assert_array_equal(found.results[2].rows, expected.results[1].rows)
    assert found.cpu_decoded == expected.cpu_decoded + 1
    assert min(astuple(found.seconds)) > 0


def test_the_report_shows_fusion_and_the_build_shows_progress(built):
    graph, _, plan, fractions = built("demo", "int8")
    layers = plan.fusion.layers
    convolutions = {node.name for node in graph.graph.node if node.op_type == "Conv"}
    assert convolutions <= {node for layer in layers for node in layer.nodes}
    in_int8 = {node for layer in layers if layer.precision == "int8" for node in layer.nodes}
    assert len(convolutions & in_int8) > 0.8 * len(convolutions)
    assert len(layers) < plan.fusion.onnx_nodes / 2
    assert fractions == sorted(fractions)
    assert len(set(fractions)) > 5


def test_tracing_gives_the_tensors_inside_an_engine(backend, tmp_path):
    graph, spec = compilable("yolov8", "int8", tmp_path)
    inner = next(node.output[0] for node in graph.graph.node if node.op_type == "Mul")
    graph.graph.output.append(onnx.helper.make_tensor_value_info(inner, onnx.TensorProto.FLOAT, None))
    image = letterbox(draw_scene(0).pixels, spec)[None]
    (found,) = backend.trace(graph, "int8", [image])
    np.testing.assert_allclose(found[inner], Session(graph).run(image)[inner], atol=0.02, rtol=0.02)


def test_a_graph_for_which_tensorrt_may_lack_a_kernel_is_built_all_the_same(backend, load):
    graph, spec = all_in_int8("yolo11")
    plan = backend.compile(graph, spec, PlanOptions("int8", 3, 0), lambda _: None)
    if "TensorRT 8.6" in backend.target:
        in_attention = next(node for node in graph.graph.node if attribute(node, "group", 1) > 1)
        assert plan.concessions == Concessions(float_layers=(in_attention.name,))
    assert_gives_the_cpus_best_box(load(plan, spec), graph, spec, slack=0.05)


def test_plain_layouts_give_the_same_answers(backend, built, load):
    import tensorrt

    from trtserve.engines.runtime.cuda.device import Device

    graph, spec, _, _ = built("demo", "int8")
    typed = is_strongly_typed(tensorrt)
    plain, _ = lower(graph, spec, "int8", typed=typed, concessions=Concessions(plain_layouts=True, fp32_scales=typed))
    with Device(0).current():
        plan = plan_for_tracing(tensorrt, plain, "int8")
    assert_gives_the_cpus_best_box(load(plan, spec), graph, spec, slack=0.05)


def test_a_damaged_plan_is_an_error(backend, built):
    _, spec, plan, _ = built("demo", "int8")
    with pytest.raises(TrtserveError, match="could not load the plan"):
        backend.load(plan.data[: len(plan.data) // 2], spec)


def test_a_damaged_timing_cache_is_replaced_and_never_fails_a_build(backend, tmp_path):
    graph, spec = compilable("yolov8", "fp32", tmp_path)
    cache = tmp_path / "timings"
    cache.write_bytes(b"not a timing cache" * 100)
    assert backend.compile(graph, spec, PlanOptions("fp32", 1, 0, cache), lambda _: None).fusion.layers
    assert not cache.read_bytes().startswith(b"not a timing cache")


def test_files_in_shared_memory_give_the_same_answers_pinned_or_not(backend, built, load):
    from trtserve.engines.runtime.cuda.shared_files import PINNED_BYTES

    _, spec, plan, _ = built("demo", "int8")
    engine, pictures = load(plan, spec), mixed_pictures(spec, 3)
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(2 * PINNED_BYTES)
        shared = backend.map_files(file.fileno())
    for picture in pictures:
        (expected,) = engine.detect([picture], [Options()]).results
        for start in (1001, PINNED_BYTES - 100, PINNED_BYTES + 100):
            view = shared[start : start + len(picture.data)]
            view[:] = picture.data
            found = engine.detect([replace(picture, data=view)], [Options()])
            np.testing.assert_array_equal(found.results[0].rows, expected.rows)
            assert found.cpu_decoded == 0 or not backend.decodes_jpeg


def test_a_frame_whose_gpu_memory_is_gone_fails_alone(backend, built, load):
    from trtserve.engines.runtime.cuda.surfaces import _COLOURS, _PLACE

    _, spec, plan, _ = built("demo", "int8")
    engine, pictures = load(plan, spec), mixed_pictures(spec, 2)
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(1 << 20)
        unknown_handle = backend.map_files(file.fileno())[: _PLACE.size + _COLOURS.size]
    frame = Picture(unknown_handle, 640, 360, 640, 360, on_device=True)
    first, gone, last = engine.detect([pictures[0], frame, pictures[1]], [Options()] * 3).results
    assert isinstance(gone, UnavailableError)
    assert [first, last] == engine.detect(pictures, [Options()] * 2).results


def test_neither_an_unusable_timing_cache_nor_a_failing_inspector_fails_a_build(backend, load, tmp_path, monkeypatch):
    graph, spec = compilable("yolov8", "fp32", tmp_path)
    monkeypatch.setattr("trtserve.engines.trt.builder.fusion_from_inspector", lambda *_: 1 / 0)
    plan = backend.compile(graph, spec, PlanOptions("fp32", 1, 0, timing_cache=tmp_path), lambda _: None)
    assert plan.fusion is None
    assert_gives_the_cpus_best_box(load(plan, spec), graph, spec, slack=0.02)
