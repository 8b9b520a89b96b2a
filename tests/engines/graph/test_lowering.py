import numpy as np
import onnx
import pytest

from tests.compilable import compilable
from trtserve.calibration.graph.network import attribute
from trtserve.calibration.graph.sessions import Session
from trtserve.detection.image.letterbox import letterbox
from trtserve.engines.graph.editing import Index
from trtserve.engines.graph.half import fp16_nodes, to_half
from trtserve.engines.graph.lowering import Boundary, lower
from trtserve.engines.graph.stem import tile_stem, tiles_from
from trtserve.engines.graph.tiles import tile_convolution
from trtserve.service.demo.scenes import draw_scene


def scenes_for(spec):
    return np.stack([letterbox(draw_scene(seed).pixels, spec) for seed in (100, 101)])


def relative_error(found, expected):
    found, expected = (np.concatenate([v.ravel() for v in outputs.values()]) for outputs in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean())


def test_a_tiled_stem_computes_the_same(tmp_path):
    graph, spec = compilable("demo", "fp32", tmp_path)
    images = scenes_for(spec)
    tiled = tile_stem(graph, spec, int8=False)
    onnx.checker.check_model(tiled, full_check=True)
    assert relative_error(Session(tiled).run(tiles_from(images)), Session(graph).run(images)) < 1e-5


@pytest.mark.parametrize("name", ["yolov8", "yolox", "head_kept"])
def test_what_is_held_to_fp16_by_flags_is_fp16_by_type_too(name):
    graph, _ = compilable(name, "fp32", None)
    held = [node for node in graph.graph.node if node.name in fp16_nodes(graph)]
    types = Index(to_half(graph)).types
    assert {types[node.output[0]] for node in held} == {onnx.TensorProto.FLOAT16}
    assert {"Conv", "Sigmoid", "Mul"} <= {node.op_type for node in held}


def test_no_int8_layer_is_held_to_fp16(tmp_path):
    graph, _ = compilable("yolo11", "int8", tmp_path)
    (held,) = (node for node in graph.graph.node[1:] if node.op_type == "Conv" and node.name in fp16_nodes(graph))
    assert attribute(held, "group", 1) > 1


def test_a_tiled_stem_of_six_by_six_computes_the_same(tmp_path):
    graph, spec = compilable("demo", "fp32", tmp_path)
    first = graph.graph.node[0]
    weights = next(tensor for tensor in graph.graph.initializer if tensor.name == first.input[1])
    wider = np.random.default_rng(0).normal(0, 0.3, (weights.dims[0], 3, 6, 6)).astype(np.float32)
    weights.CopyFrom(onnx.numpy_helper.from_array(wider, weights.name))
    for item in first.attribute:
        item.ints[:] = {"kernel_shape": [6, 6], "pads": [2] * 4}.get(item.name, list(item.ints))
    images = scenes_for(spec)
    found = Session(tile_stem(graph, spec, int8=False)).run(tiles_from(images))
    assert relative_error(found, Session(graph).run(images)) < 1e-5


@pytest.mark.slow
def test_an_int8_stem_adds_next_to_nothing_to_the_error_of_the_int8_graph(tmp_path):
    exact, spec = compilable("demo", "fp32", tmp_path)
    graph, _ = compilable("demo", "int8", tmp_path)
    images = scenes_for(spec)
    tiled = tile_stem(graph, spec, int8=True)
    assert tiled.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT8
    expected = Session(exact).run(images)
    found = Session(tiled).run(tiles_from(np.rint(images * 255)) - 128)
    assert relative_error(found, expected) < 1.1 * relative_error(Session(graph).run(images), expected)


def test_yolov8ns_narrow_first_stage_is_tiled_too(shared_data, tmp_path):
    model = onnx.load(shared_data / "models" / "yolov8n.onnx")
    (exact, spec), (graph, _) = (compilable(model, precision, tmp_path) for precision in ("fp32", "int8"))
    tiled, images = tile_stem(graph, spec, int8=True), scenes_for(spec)[:1]
    shapes = Index(tiled).shapes
    assert min(shapes[node.output[0]][1] for node in tiled.graph.node if node.op_type == "Conv") == 32
    expected = Session(exact).run(images)
    found = Session(tiled).run(tiles_from(np.rint(images * 255)) - 128)
    assert relative_error(found, expected) < 1.1 * relative_error(Session(graph).run(images), expected)


def test_another_stem_keeps_its_plain_input(tmp_path):
    graph, spec = compilable("demo", "fp16", tmp_path)
    next(item for item in graph.graph.node[0].attribute if item.name == "pads").ints[:] = [0, 0, 1, 1]
    lowered, boundaries = lower(graph, spec, "fp16", typed=False)
    assert lowered == graph
    assert boundaries[graph.graph.input[0].name] == Boundary("HALF", "LINEAR")


@pytest.mark.parametrize("name", ["demo", "head_kept"])
def test_a_half_graph_computes_nearly_the_same(name, tmp_path):
    graph, spec = compilable(name, "fp16", tmp_path)
    half = to_half(graph)
    onnx.checker.check_model(half, full_check=True)
    images = scenes_for(spec)
    found = Session(half).run(images)
    assert {value.dtype.name for value in found.values()} == {"float16" if name == "demo" else "float32"}
    assert relative_error(found, Session(graph).run(images)) < 0.01


@pytest.mark.slow
def test_a_half_int8_graph_is_valid_onnx(tmp_path):
    graph, spec = compilable("demo", "int8", tmp_path)
    lowered, _ = lower(graph, spec, "int8", typed=True)
    onnx.checker.check_model(lowered, full_check=True)
    assert {output.type.tensor_type.elem_type for output in lowered.graph.output} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(
    ("tile_in", "tile_out", "stride", "size"), [(2, 2, 1, 1), (2, 2, 1, 3), (2, 2, 2, 3), (2, 1, 2, 3)]
)
def test_a_tiled_convolution_computes_the_same(tile_in, tile_out, stride, size):
    rng = np.random.default_rng(0)
    values = {"w": rng.normal(size=(5, 3, size, size)), "b": rng.normal(size=5)}
    node = onnx.helper.make_node("Conv", ["x", "w", "b"], ["y"], strides=[stride] * 2, pads=[size // 2] * 4)
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    constants = [onnx.numpy_helper.from_array(value.astype(np.float32), name) for name, value in values.items()]
    graph = onnx.helper.make_graph([node], "one", *ends, constants)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])

    def in_tiles(array, side):
        _, channels, height, width = array.shape
        split = array.reshape(1, channels, height // side, side, width // side, side)
        return split.transpose(0, 1, 3, 5, 2, 4).reshape(1, -1, height // side, width // side)

    image = rng.normal(size=(1, 3, 8, 16))
    expected = in_tiles(Session(model).run(image)["y"], tile_out)
    tile_convolution(model.graph.node[0], Index(model), tile_in, tile_out)
    np.testing.assert_allclose(Session(model).run(in_tiles(image, tile_in))["y"], expected, atol=1e-4)
