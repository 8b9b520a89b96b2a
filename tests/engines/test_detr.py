"""DETR-style detectors: their forms, the stretched photo, and what stays out of FP16 and INT8."""

from contextlib import closing

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.engines.graph import exports
from trtserve.calibration.graph.network import with_outputs
from trtserve.calibration.graph.sessions import Session, onnxruntime
from trtserve.detection.errors import InvalidError
from trtserve.detection.image.decoding import decode_image
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.image.pictures import picture_from_pixels
from trtserve.detection.results import Options
from trtserve.engines.graph.editing import Index
from trtserve.engines.graph.half import fp32_nodes, to_half
from trtserve.engines.graph.inspection import inspect_model
from trtserve.engines.graph.lowering import lower
from trtserve.engines.graph.norms import scale_norms
from trtserve.engines.graph.overflow import find_overflows, overflows_of, with_overflows
from trtserve.engines.graph.proofs import noise_images
from trtserve.engines.graph.rewrite import rewrite
from trtserve.engines.pipeline.build import build_engine
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.runtime.cpu import CpuBackend, CpuEngine
from trtserve.engines.store import GRAPH, Store
from trtserve.engines.store.manifest import FORMAT, format_of
from trtserve.engines.trt.concessions import Concessions
from trtserve.service.demo.scenes import draw_scene

LARGE = 3000.0
"""Fits FP16, as its square does not."""


def authors_rows(model, pixels, size):
    """What the file itself gives, fed as its authors feed it."""
    height, width = pixels.shape[:2]
    image = cv2.resize(pixels, size[::-1]).transpose(2, 0, 1)[None].astype(np.float32) / 255
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    ids, boxes, scores = session.run(None, dict(zip(names, [image, np.array([[width, height]])], strict=True)))
    return np.column_stack([boxes[0].clip(0, [width, height] * 2), scores[0], ids[0]])


def our_rows(rewritten, pixels, count):
    with closing(CpuEngine(Session(rewritten.graph), rewritten.spec)) as engine:
        picture = picture_from_pixels(pixels, rewritten.spec)
        return engine.detect([picture], [Options(conf=0.001, max_det=count)]).results[0].rows


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("top-k", {}),
        ("top-k", {"classes": 4}),
        ("top-k", {"batch": 2}),
        ("rows", {"classes": 2}),
        ("table", {"classes": 2}),
        ("logits", {"classes": 4}),
    ],
)
def test_each_form_gives_the_authors_rows_in_the_photos_pixels(form, options):
    pixels = draw_scene(0).pixels[:100]
    rewritten = rewrite(inspect_model(exports.detr(form, **options)))
    expected = authors_rows(exports.detr(classes=options.get("classes", 3)), pixels, exports.SIZE)
    assert rewritten.spec.layout == "detr"
    assert rewritten.batchable == ("batch" not in options)
    np.testing.assert_allclose(our_rows(rewritten, pixels, exports.QUERIES), expected, atol=0.01)


def test_deim_gives_its_authors_rows(shared_data):
    model = onnx.load(shared_data / "models" / "deimv2_atto.onnx")
    pixels = decode_image(min((shared_data / "coco" / "eval" / "images").iterdir()).read_bytes())
    rewritten = rewrite(inspect_model(model))
    assert rewritten.batchable
    np.testing.assert_allclose(our_rows(rewritten, pixels, 10), authors_rows(model, pixels, (320, 320))[:10], atol=0.02)


def test_a_step_that_changes_the_boxes_is_not_cut_off():
    with pytest.raises(InvalidError, match="looks like a DETR, but"):
        inspect_model(exports.detr(spoil=1.2))


@pytest.mark.parametrize("layout", ["yolov8", "end2end", "rows"])
def test_no_other_layout_can_be_forced_on_it(layout):
    with pytest.raises(InvalidError, match=f"has the detr layout, not {layout}"):
        inspect_model(exports.detr("rows", classes=2), layout=layout)


def test_only_a_stretched_engine_has_the_format_that_the_first_release_refuses():
    plain = inspect_model(exports.standard()).spec
    assert format_of(inspect_model(exports.detr()).spec) > FORMAT == format_of(plain)
    assert "stretched" not in plain.model_dump_json()


def in_fp16(graph, image):
    """Runs the typed graph. A node at a time, or ONNX Runtime would carry its FP16 tensors in FP32."""
    half = to_half(graph)
    index = Index(half)
    values = {name: index.array(name) for name in index.constants} | {"images": image.astype(np.float16)}
    with np.errstate(all="ignore"):
        for node in half.graph.node:
            given = {name: values[name] for name in node.input if name}
            inputs = [helper.make_tensor_value_info(name, index.types[name], None) for name in given]
            outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
            step = helper.make_model(
                helper.make_graph([node], "step", inputs, outputs), ir_version=8, opset_imports=half.opset_import
            )
            results = onnxruntime.InferenceSession(step.SerializeToString()).run(None, given)
            values.update(zip(node.output, results, strict=True))
    return values[half.graph.output[0].name]


@pytest.mark.slow
def test_fp16_gives_the_right_answer_only_with_the_overflowing_nodes_in_fp32():
    graph = rewrite(inspect_model(exports.detr(gain=LARGE))).graph
    images = noise_images(3, *exports.SIZE)
    overflows = find_overflows(graph, images[:2])
    marked = with_overflows(graph, overflows)
    (expected,) = Session(graph).run(images[2:]).values()
    assert not np.allclose(in_fp16(graph, images[2:]), expected, atol=0.2)
    np.testing.assert_allclose(in_fp16(marked, images[2:]), expected, atol=0.2)

    operators = {node.name: node.op_type for node in graph.graph.node}
    held = {operators[name] for name in fp32_nodes(marked)}
    assert {"Pow", "ReduceMean"} <= held
    assert held.isdisjoint({"Conv", "MatMul", "Sigmoid"})
    half = to_half(marked)
    assert {Index(half).types[node.output[0]] for node in half.graph.node if node.op_type == "MatMul"} == {
        TensorProto.FLOAT16
    }


@pytest.mark.slow
def test_for_int8_without_types_a_norm_is_right_even_in_fp16():
    rewritten = rewrite(inspect_model(exports.detr(gain=LARGE)))
    images = noise_images(3, *exports.SIZE)
    marked = with_overflows(rewritten.graph, find_overflows(rewritten.graph, images[:2]))
    lowered, _ = lower(marked, rewritten.spec, "int8", typed=False, concessions=Concessions(plain_layouts=True))
    (expected,) = Session(marked).run(images[2:]).values()
    np.testing.assert_allclose(in_fp16(with_overflows(lowered, []), images[2:]), expected, atol=0.2)


@pytest.mark.parametrize("opset", [17, 18])
def test_a_scaled_norm_is_the_same_for_large_small_and_empty_rows(opset):
    mean = "ReduceMean(squares, axes)" if opset == 18 else "ReduceMean<axes = [-1]>(squares)"
    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": {opset}]>
        norm (float[4, 2] x) => (float[4, 1] root) <float two = {{2}}, float e = {{0.5}}, int64[1] axes = {{-1}}> {{
            [square] squares = Pow(x, two)
            mean = {mean}
            padded = Add(e, mean)
            root = Sqrt(padded)
        }}""")
    rows = np.array([[-3000, 40], [2, -3], [0.01, 0.02], [0, 0]], np.float32)
    scaled = scale_norms(with_overflows(graph, ["square"]))
    values = Session(with_outputs(scaled, ["squares", "root"])).run(rows)
    assert values["squares"].max() == 1
    np.testing.assert_allclose(values["root"], Session(graph).run(rows)["root"], rtol=1e-6)


def test_small_values_keep_nothing_in_fp32():
    rewritten = rewrite(inspect_model(exports.detr()))
    assert find_overflows(rewritten.graph, [letterbox(draw_scene(0).pixels, rewritten.spec)]) == []


@pytest.mark.slow
def test_an_int8_build_quantizes_the_backbone_and_stores_the_overflows(tmp_path, scenes):
    onnx.save(exports.detr(gain=LARGE), tmp_path / "detr.onnx")
    store = Store(tmp_path / "store")
    built = build_engine(store, CpuBackend(), tmp_path / "detr.onnx", BuildOptions(search=False), scenes)
    _, *backbone, merged = built.report.quantization.layers
    assert {layer.precision for layer in backbone} == {"int8"}
    assert (merged.precision, merged.reason) == ("float", "encoder")
    assert overflows_of(onnx.load_model_from_string(store.read(built.manifest.id, GRAPH)))
    assert store.manifest(built.manifest.id).spec.preprocessing.stretched
    assert built.manifest.format > FORMAT


@pytest.mark.slow
def test_the_check_rejects_a_deim_that_loses_more_than_a_yolos_errors_would_cost(tmp_path, shared_data):
    """By its labels, this engine loses over 1.5 points."""
    model, photos = shared_data / "models" / "deimv2_atto.onnx", shared_data / "coco" / "calibration"
    verdict = build_engine(Store(tmp_path), CpuBackend(), model, BuildOptions(search=False), photos).manifest.verdict
    assert not verdict.passed
    assert verdict.loss > 1.5
