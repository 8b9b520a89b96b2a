"""The last step before TensorRT: chooses the types and memory layouts that spare it reformats at both ends."""

from dataclasses import dataclass
from typing import Literal

import onnx

from trtserve.detection.spec import ModelSpec
from trtserve.engines.graph.editing import Index
from trtserve.engines.graph.half import to_half
from trtserve.engines.graph.norms import scale_norms
from trtserve.engines.graph.stem import tile_stem
from trtserve.engines.runtime.protocol import Precision
from trtserve.engines.trt.concessions import NO_CONCESSIONS, Concessions


@dataclass(frozen=True, slots=True)
class Boundary:
    """An input's or output's type and memory layout, by TensorRT's names."""

    dtype: Literal["HALF", "INT8"]
    layout: Literal["LINEAR", "HWC8", "CHW32"]


def lower(
    graph: onnx.ModelProto,
    spec: ModelSpec,
    precision: Precision,
    *,
    typed: bool,
    concessions: Concessions = NO_CONCESSIONS,
) -> tuple[onnx.ModelProto, dict[str, Boundary]]:
    """The graph to parse, and its boundaries by tensor name. Those not named are linear, of the graph's type."""
    if precision == "fp32":
        return graph, {}
    if precision == "int8" and not typed:
        graph = scale_norms(graph)
    halved = typed and not concessions.fp32_scales
    if concessions.plain_layouts:
        return (to_half(graph) if halved else graph), {}
    tiled = tile_stem(graph, spec, int8=precision == "int8")
    image = (tiled or graph).graph.input[0]
    int8_input = image.type.tensor_type.elem_type == onnx.TensorProto.INT8
    if concessions.fp32_scales:
        # Of the fast layouts, only the INT8 input's does without FP16.
        return (tiled, {image.name: Boundary("INT8", "CHW32")}) if tiled and int8_input else (graph, {})
    graph = tiled or graph
    if int8_input:
        boundaries = {image.name: Boundary("INT8", "CHW32")}
    else:
        boundaries = {image.name: Boundary("HALF", "HWC8" if tiled else "LINEAR")}
    # FP16 convolutions write HWC8, and INT8 ones linear FP32. The kernels read all but prototypes as one type.
    index = Index(graph)
    prototypes = spec.head.extra.prototypes if spec.head.extra else None
    heads = [output.name for output in graph.graph.output if output.name != prototypes]
    last = [index.producer[name] for name in heads]
    if all(node.op_type == "Conv" and node.input[1] in index.constants for node in last):
        boundaries |= dict.fromkeys(heads, Boundary("HALF", "HWC8"))
    return (to_half(graph) if halved else graph), boundaries
