from dataclasses import replace

import numpy as np
import pytest

from trtserve.detection.boxes.nms import detections_from_outputs
from trtserve.detection.image.letterbox import Placement
from trtserve.detection.results import MAX_DETECTIONS, Options
from trtserve.detection.spec import Channels, Head, Level
from trtserve.engines.runtime.cuda.tensors import DeviceTensor

pytestmark = pytest.mark.gpu

PLACEMENT = Placement(photo_width=1280, photo_height=853, left=0, top=106, width=640, height=427)
MIXED = [
    Options(),
    Options(conf=0.001, multi_label=True),
    Options(conf=0.05, iou=0.3, agnostic=True),
    Options(conf=0.1, classes=frozenset({0, 2, 33, 79}), multi_label=True),
    Options(conf=0.1, classes=frozenset({1})),
    Options(conf=0.0, iou=0.5, max_det=MAX_DETECTIONS),
    Options(conf=0.2, iou=0.0, max_det=7),
    Options(conf=0.01, iou=1.0, max_det=1),
    Options(conf=1.0),
]


def decoded_head(cells, classes):
    level = Level(box=Channels(output="out"), scores=Channels(output="out", first=4), rows=1, columns=cells)
    return Head(coding="xywh", classes=classes, levels=(level,))


def on_device(gpu, array, hwc8):
    stored = array
    if hwc8:
        stored = np.pad(array, ((0, 0), (0, -array.shape[1] % 8), (0, 0), (0, 0)), constant_values=99)
        stored = stored.transpose(0, 2, 3, 1)
    address = gpu.device.device_memory(gpu.resources, stored.nbytes, gpu.stream)
    gpu.device.upload(address, np.ascontiguousarray(stored), gpu.stream)
    return DeviceTensor(address, array.shape[1:], array.dtype, 8 if hwc8 else 1)


def run_kernels(gpu, head, outputs, options, hwc8=(), batch=None, placements=None):
    """Runs twice, since a batch must leave the memory fit for the next. `hwc8` names the outputs in that layout."""
    from trtserve.engines.runtime.cuda.nms import GpuNms

    tensors = {name: on_device(gpu, array, name in hwc8) for name, array in outputs.items()}
    batch = batch or len(options)
    placements = placements or [PLACEMENT] * len(options)
    nms = GpuNms(gpu.resources, gpu.architecture, head, tensors, batch, gpu.stream)
    for asked in (options[::-1], options):
        nms.ask(asked, placements, gpu.stream)
        nms.enqueue(batch, gpu.stream)
        gpu.stream.synchronize()
        results = nms.results(asked, placements, gpu.stream)
    return results + nms.answers(batch)[len(options) :]


def reference(head, outputs, options, placements=None):
    placements = placements or [PLACEMENT] * len(options)
    return [
        detections_from_outputs({name: array[image] for name, array in outputs.items()}, head, wanted, at)
        for image, (wanted, at) in enumerate(zip(options, placements, strict=True))
    ]


def assert_exact(gpu, array, options):
    head, outputs = decoded_head(array.shape[2], array.shape[1] - 4), {"out": array}
    expected = reference(head, outputs, options)
    for found, wanted, asked in zip(run_kernels(gpu, head, outputs, options), expected, options, strict=True):
        np.testing.assert_array_equal(found.rows, wanted.rows, err_msg=str(asked))
        assert found.truncated == wanted.truncated, asked
    return expected


def random_output(seed, images, cells, classes, spread=640, power=40):
    rng = np.random.default_rng(seed)
    centres = 320 + rng.uniform(-spread / 2, spread / 2, (images, 2, cells))
    sizes = rng.uniform(20, 200, (images, 2, cells))
    return np.concatenate([centres, sizes, rng.random((images, classes, cells)) ** power], axis=1).astype(np.float32)


@pytest.mark.parametrize(("cells", "classes"), [(8400, 80), (25200, 3), (1000, 1), (33, 3)])
def test_random_boxes_with_each_images_own_options(gpu, cells, classes):
    expected = assert_exact(gpu, random_output(1, len(MIXED), cells, classes), MIXED)
    assert len(expected[0].rows) > 0


def test_tied_scores_go_to_the_earlier_cell_and_class(gpu):
    array = random_output(2, len(MIXED), 8400, 80, power=8)
    array[:, 4:] = np.round(array[:, 4:] * 4) / 4
    array[:, :4] = np.round(array[:, :4] / 16) * 16
    assert_exact(gpu, array, MIXED)


def test_every_score_the_same(gpu):
    array = random_output(3, len(MIXED), 8400, 80)
    array[:, 4:] = 0.5
    assert_exact(gpu, array, MIXED)


def test_nothing_over_the_threshold(gpu):
    array = random_output(4, len(MIXED), 8400, 80)
    array[:, 4:] = 0
    assert all(len(found.rows) == 0 and not found.truncated for found in assert_exact(gpu, array, MIXED))


@pytest.mark.parametrize(("cells", "classes"), [(8400, 80), (25200, 3)])
def test_a_crowd_in_which_nearly_every_candidate_is_suppressed(gpu, cells, classes):
    options = [Options(conf=0, iou=0.3), Options(conf=0, iou=0.3, multi_label=True, agnostic=True)]
    single, multiple = assert_exact(gpu, random_output(5, 2, cells, classes, spread=30, power=1), options)
    assert len(single.rows) < cells / 20
    assert multiple.truncated
    assert len(multiple.rows) < 300, "the candidate limit cut this list, not max_det"


@pytest.mark.parametrize("count", [1, 31, 32, 33, 300, 301, 1000])
def test_a_list_is_truncated_only_if_a_box_was_left_out(gpu, count):
    array = random_output(6, 1, 1000, 1, power=1)
    array[0, 4, count:] = 0
    (found,) = assert_exact(gpu, array, [Options(conf=0, iou=1)])
    assert (len(found.rows), found.truncated) == (min(count, 300), count > 300)


def test_places_in_the_batch_without_a_picture_are_empty(gpu):
    found = run_kernels(gpu, decoded_head(1000, 1), {"out": random_output(7, 2, 1000, 1)}, [Options()] * 2, batch=4)
    assert [len(each.rows) > 0 for each in found] == [True, True, False, False]


def cut_head(coding, **more):
    """A head of two grids, and its outputs' shapes, in the form that each family of models has."""
    classes, levels, shapes = 11, [], {}
    for stride, (rows, columns) in ((16, (24, 40)), (32, (12, 20))):
        grid = {"rows": rows, "columns": columns, "stride": stride}
        box, scores = f"box{stride}", f"scores{stride}"
        if coding == "distance":
            shapes |= {box: (4 * more.get("bins", 1), rows, columns), scores: (classes, rows, columns)}
            levels.append(Level(box=Channels(output=box), scores=Channels(output=scores), **grid))
            continue
        anchors = [(30, 61), (62, 45), (59, 119)] if coding == "anchor" else [(0, 0)]
        shapes[box] = (len(anchors) * (5 + classes), rows, columns)
        for number, anchor in enumerate(anchors):
            at = [Channels(output=box, first=number * (5 + classes) + offset) for offset in (0, 4, 5)]
            levels.append(Level(box=at[0], objectness=at[1], scores=at[2], anchor=anchor, **grid))
    return Head(coding=coding, classes=classes, levels=tuple(levels), logits=True, **more), shapes


def assert_close(gpu, head, outputs, hwc8=()):
    """CUDA's exp and NumPy's differ in the last bit, so neighbours in score may swap."""
    options = [replace(wanted, conf=max(wanted.conf, 0.3), max_det=MAX_DETECTIONS) for wanted in MIXED]
    expected = reference(head, outputs, options)
    assert len(expected[0].rows) > 10
    for found, wanted in zip(run_kernels(gpu, head, outputs, options, hwc8), expected, strict=True):
        assert found.rows.shape == wanted.rows.shape
        np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-6)
        nearest = np.abs(found.rows[:, None] - wanted.rows).max(axis=2, initial=0).min(axis=0, initial=np.inf)
        assert (nearest < 0.01).all()


@pytest.mark.parametrize("hwc8", [False, True], ids=["linear-fp32", "hwc8-fp16"])
@pytest.mark.parametrize(
    ("coding", "more"),
    [("distance", {"bins": 16}), ("distance", {"nms_free": True}), ("anchor", {}), ("grid", {})],
    ids=["yolov8", "yolo26", "yolov5", "yolox"],
)
def test_heads_cut_at_their_last_convolutions(gpu, coding, more, hwc8):
    head, shapes = cut_head(coding, **more)
    rng = np.random.default_rng(8)
    mean = -3 if coding == "distance" else -2
    dtype = np.float16 if hwc8 else np.float32
    outputs = {name: rng.normal(mean, 1.2, (len(MIXED), *shape)).astype(dtype) for name, shape in shapes.items()}
    assert_close(gpu, head, outputs, outputs if hwc8 else ())


def test_a_head_left_in_the_graph_with_its_channels_last(gpu):
    at = [Channels(output="out", first=first) for first in (0, 4, 5)]
    level = Level(box=at[0], objectness=at[1], scores=at[2], rows=1, columns=2000)
    head = Head(coding="xywh", classes=5, levels=(level,), channels_last=True)
    assert_close(gpu, head, {"out": random_output(9, len(MIXED), 2000, 6, power=4).transpose(0, 2, 1)})


def test_an_nms_free_head_drops_its_twins_in_int8(gpu):
    level = Level(box=Channels(output="out"), scores=Channels(output="out", first=4), rows=1, columns=300)
    head = Head(coding="rows", classes=1, levels=(level,), channels_last=True, nms_free=True, twin_iou=0.8)
    rng = np.random.default_rng(11)
    rows = np.zeros((len(MIXED), 300, 6), np.float32)
    corners = rng.uniform(0, 400, (len(MIXED), 100, 2)).repeat(3, axis=1) + rng.uniform(0, 12, (len(MIXED), 300, 2))
    rows[..., :2], rows[..., 2:4], rows[..., 4] = corners, corners + 80, rng.uniform(0.3, 1, (len(MIXED), 300))
    assert 100 < len(reference(head, {"out": rows}, [Options()] * len(MIXED))[0].rows) < 280
    assert_close(gpu, head, {"out": rows})


@pytest.mark.parametrize("nms_free", [True, False], ids=["finished", "one for each cell"])
def test_rows_of_a_best_score_and_a_class(gpu, nms_free):
    level = Level(box=Channels(output="out"), scores=Channels(output="out", first=4), rows=1, columns=300)
    head = Head(coding="rows", classes=3, levels=(level,), channels_last=True, nms_free=nms_free)
    rows = random_output(10, len(MIXED), 300, 2, spread=200, power=1).transpose(0, 2, 1)
    rows[..., 2:4] += rows[..., :2]
    rows[..., 5] = np.floor(rows[..., 5] * 3)
    (loose, strict) = reference(head, {"out": rows[[0, 0]]}, [Options(iou=1), Options(iou=0.3)])
    assert (len(strict.rows) == len(loose.rows)) == nms_free
    assert_close(gpu, head, {"out": rows})
