"""Gives a graph the FP16 types from which a strongly typed TensorRT takes its precision."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from trtserve.calibration.graph.network import attribute
from trtserve.engines.graph.editing import Index, copy_of, drop_attribute, replace, with_shapes
from trtserve.engines.graph.opsets import opset_of
from trtserve.engines.graph.overflow import overflows_of
from trtserve.engines.graph.paths import has_decoder

_HALF_SCALES_OPSET = 19
_POINTWISE = frozenset({"Sigmoid", "HardSigmoid", "HardSwish", "Relu", "LeakyRelu", "Clip", "Mul", "Add"})
_LARGEST = float(np.finfo(np.float16).max)


def to_half(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Everything up to the last convolutions becomes FP16, the input included.

    What follows them stays FP32: it is box arithmetic, and FP16 holds a coordinate past 512 only to half a pixel.
    A DETR's decoder is FP16 too, up to its last linear layers. Nodes that were found to overflow stay FP32.
    """
    overflows = overflows_of(graph)
    quantized = any(node.op_type == "DequantizeLinear" for node in graph.graph.node)
    if quantized and opset_of(graph) < _HALF_SCALES_OPSET:
        model = onnx.version_converter.convert_version(graph, _HALF_SCALES_OPSET)
        model.ir_version = max(model.ir_version, 9)
    else:
        model = copy_of(graph)
    model = with_shapes(model)
    index = Index(model)
    halved = _halved_tensors(model, overflows)
    twins: dict[str, str] = {}
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        half = node.output[0] in halved
        for position, name in enumerate(node.input):
            # Resize takes its scales in FP32 whatever the data's type.
            stays = index.types.get(name) != TensorProto.FLOAT or (node.op_type == "Resize" and position > 0)
            if stays or half == (name in halved and name not in index.constants):
                continue
            if name not in twins:
                twins[name] = _twin(name, index, nodes, half)
            node.input[position] = twins[name]
        if half and node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT:
            drop_attribute(node, "to")
            node.attribute.append(helper.make_attribute("to", TensorProto.FLOAT16))
        nodes.append(node)
    replace(model.graph.node, nodes)
    for value in (*model.graph.input, *model.graph.output):
        if value.name in halved and value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return with_shapes(model)


def fp32_nodes(graph: onnx.ModelProto) -> frozenset[str]:
    """For a TensorRT that chooses precisions itself: the nodes of a DETR that `to_half` would leave in FP32."""
    if not has_decoder(Index(graph)):
        return frozenset()
    halved = _halved_tensors(graph, overflows_of(graph))
    # 8.6 may find no kernel for a decoder in which a Sigmoid is held to FP32. Its values cannot overflow.
    floats = (node for node in graph.graph.node if node.output[0] not in halved)
    return frozenset(node.name for node in floats if node.op_type != "Sigmoid")


def fp16_nodes(graph: onnx.ModelProto) -> frozenset[str]:
    """For such a TensorRT too: the float convolutions and their activations, which it would also time in FP32."""
    constants = Index(graph).constants
    halved = _halved_tensors(graph, overflows_of(graph))
    halves: dict[str, str] = {}
    for node in graph.graph.node:
        computed = {name for name in node.input if name and name not in constants}
        is_float_layer = node.op_type == "Conv" and node.input[1] in constants
        follows_one = node.op_type in _POINTWISE and computed and computed <= halves.keys()
        if (is_float_layer or follows_one) and node.output[0] in halved:
            halves[node.output[0]] = node.name
    return frozenset(halves.values())


def _halved_tensors(model: onnx.ModelProto, overflows: frozenset[str]) -> set[str]:
    """Those that a layer makes or depends on, unless their node overflows."""
    layers = {"Conv", "MatMul", "Gemm"} if has_decoder(Index(model)) else {"Conv"}
    found: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in layers or not found.isdisjoint(node.output):
            found.update(node.input, node.output)
    return found.difference(name for node in model.graph.node if node.name in overflows for name in node.output)


def _twin(name: str, index: Index, nodes: list[onnx.NodeProto], half: bool) -> str:
    """A constant's FP16 copy, or an activation's copy in the other precision."""
    if name in index.constants:
        return index.add_constant(f"{name}/half", np.asarray(index.array(name).clip(-_LARGEST, _LARGEST), np.float16))
    twin = index.new_name(f"{name}/half" if half else f"{name}/float")
    nodes.append(helper.make_node("Cast", [name], [twin], twin, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT))
    return twin
