"""Rewrites the normalisations whose squares overflow FP16, so that they need no FP32.

In a graph with Q/DQ nodes, TensorRT 8.6 runs a decoder's layers in FP16 even if they are held to FP32.
"""

import numpy as np
import onnx
from onnx import helper

from trtserve.calibration.graph.network import attribute
from trtserve.engines.graph.editing import Index, copy_of, with_shapes
from trtserve.engines.graph.overflow import overflows_of


def scale_norms(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Each overflowing sqrt(mean(x²) + e) becomes p · sqrt(mean((x / p)²) + e / p²), where p is the largest |x|."""
    overflows = overflows_of(graph)
    if not overflows:
        return graph
    model = copy_of(graph)
    index = Index(model)
    for node in list(model.graph.node):
        if node.name in overflows and (norm := _norm_from(node, index)):
            _scale(norm, model, index)
    return with_shapes(model)


def _norm_from(square: onnx.NodeProto, index: Index) -> list[onnx.NodeProto] | None:
    """Pow, ReduceMean, maybe Add, and Sqrt, if nothing else reads what lies between them."""
    if square.op_type != "Pow" or square.input[1] not in index.constants or np.any(index.array(square.input[1]) != 2):
        return None
    nodes = [square]
    for op_type in ("ReduceMean", "Add", "Sqrt"):
        readers = index.readers[nodes[-1].output[0]]
        if [reader.op_type for reader in readers] == [op_type]:
            nodes += readers
        elif op_type != "Add":
            return None
    return nodes if attribute(nodes[1], "keepdims", 1) else None


def _scale(norm: list[onnx.NodeProto], model: onnx.ModelProto, index: Index) -> None:
    square, mean, *adds, root = norm

    def new(op_type: str, *inputs: str) -> str:
        return index.add_node(f"{square.name}/{op_type}", op_type, inputs)

    largest = new("ReduceMax", new("Abs", square.input[0]), *mean.input[1:])
    model.graph.node[-1].attribute.extend(mean.attribute)
    # A row of zeros must not be divided by its peak.
    peak = new("Max", largest, index.add_constant(f"{square.name}/one", np.array(1, np.float32)))
    square.input[0] = new("Div", square.input[0], peak)
    for add in adds:
        epsilon = 1 if add.input[0] == mean.output[0] else 0
        add.input[epsilon] = new("Div", new("Div", add.input[epsilon], peak), peak)
    scaled_root = index.new_name(f"{root.output[0]}/scaled")
    model.graph.node.append(helper.make_node("Mul", [scaled_root, peak], root.output))
    root.output[0] = scaled_root
