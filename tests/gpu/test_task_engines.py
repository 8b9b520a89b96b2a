"""Segmentation, pose, OBB and DETR models and other exporters' files, from the ONNX file to their results."""

from contextlib import closing

import numpy as np
import onnx
import pytest

from tests.engines.graph import exports
from tests.engines.test_detr import LARGE
from tests.task_graphs import obb, pose, segment, yolov5_segment
from trtserve.calibration.dataset.photos import scan_photos
from trtserve.calibration.quantize import quantize
from trtserve.calibration.report import QuantizationSettings
from trtserve.detection.boxes.overlap import box_ious
from trtserve.detection.image.pictures import picture_from_pixels
from trtserve.detection.results import Options
from trtserve.detection.tasks import task_of
from trtserve.engines.graph.inspection import inspect_model
from trtserve.engines.graph.overflow import find_overflows, with_overflows
from trtserve.engines.graph.proofs import noise_images
from trtserve.engines.graph.rewrite import rewrite
from trtserve.engines.pipeline.build import build_engine
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.pipeline.rival import why_fp16
from trtserve.engines.report import read_report
from trtserve.engines.runtime.cpu import CpuBackend
from trtserve.engines.runtime.protocol import PlanOptions
from trtserve.engines.store import Store

pytestmark = pytest.mark.gpu

FORMS = {
    "end2end-seg": lambda: inspect_model(segment(end2end=True, bins=1)),
    "end2end-pose": lambda: inspect_model(pose(end2end=True, bins=1, coding="offset")),
    "end2end-obb": lambda: inspect_model(obb(end2end=True, bins=1, coding="plain")),
    "yolov5-seg": lambda: inspect_model(yolov5_segment(), layout="yolov5-seg"),
    "grey": lambda: inspect_model(exports.grey()),
    "uint8-channels-last": lambda: inspect_model(exports.channels_last(uint8=True)),
}


def assert_finds_what_the_cpu_finds(backend, graph, spec, precision):
    """The CPU's ten best, with their shapes, are among the engine's hundred."""
    photos = [(255 * image).astype(np.uint8).transpose(1, 2, 0) for image in noise_images(3, spec.height, spec.width)]
    pictures = [picture_from_pixels(photo, spec) for photo in photos]
    reference = CpuBackend().load(graph.SerializeToString(), spec)
    expected = reference.detect(pictures, [Options(max_det=10, iou=1)] * 3).results

    plan = backend.compile(graph, spec, PlanOptions(precision, 4, 0), lambda _: None)
    with closing(backend.load(plan.data, spec)) as engine:
        results = engine.detect(pictures, [Options(max_det=100, iou=1)] * 3).results
    for found, wanted in zip(results, expected, strict=True):
        assert len(wanted.rows) > 0
        alike = box_ious(wanted.boxes, found.boxes)
        if task := task_of(wanted):
            alike = task.similarity(wanted, found) * (alike > 0.9)
        assert alike.max(axis=1).mean() > 0.95


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [segment, pose, obb])
def test_an_engine_gives_the_shapes_that_the_cpu_gives(backend, make, precision):
    model = rewrite(inspect_model(make()))
    assert_finds_what_the_cpu_finds(backend, model.graph, model.spec, precision)


@pytest.mark.parametrize("form", FORMS)
def test_each_other_form_gives_what_the_cpu_gives(backend, form):
    model = rewrite(FORMS[form]())
    assert_finds_what_the_cpu_finds(backend, model.graph, model.spec, "fp16")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_detr_that_overflows_fp16_gives_what_the_cpu_gives(backend, precision, tmp_path, scenes):
    model = rewrite(inspect_model(exports.detr(gain=LARGE)))
    overflows = find_overflows(model.graph, noise_images(2, *exports.SIZE))
    assert overflows
    graph = model.graph
    if precision == "int8":
        graph = quantize(graph, model.spec, scan_photos(scenes), QuantizationSettings(search=False), tmp_path).graph
    assert_finds_what_the_cpu_finds(backend, with_overflows(graph, overflows), model.spec, precision)


def test_a_detr_is_built_in_int8_and_fp16_and_one_of_them_serves(backend, tmp_path, scenes):
    onnx.save(exports.detr(), tmp_path / "detr.onnx")
    store = Store(tmp_path / "store")
    asked = (store, backend, tmp_path / "detr.onnx", BuildOptions(search=False, optimization_level=0), scenes)
    built = build_engine(*asked)
    reports = [read_report(store, folder.name) for folder in (store.root / "engines").iterdir()]
    fp16, int8 = sorted(reports, key=lambda report: report.precision)
    assert (fp16.precision, int8.precision) == ("fp16", "int8")
    kept = fp16 if why_fp16(int8, fp16) else int8
    assert store.resolve("detr").id == built.report.engine == built.inputs.id == kept.engine
    again = build_engine(*asked)
    assert again.reused and again.manifest == built.manifest and again.report.replacement is None
