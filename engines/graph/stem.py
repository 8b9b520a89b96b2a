"""Rewrites a model's first two convolutions to work on 4 x 4 tiles of pixels.

Tensor Cores take channels in groups of 8 (FP16) or 32 (INT8), so a 3-channel input and a 16-channel first layer, the
two largest tensors, are mostly padding, and each needs a reformat. With the pixels of a tile as 64 channels, the same
sums become two dense 2 x 2 convolutions at a quarter of the width and height. The letterbox kernel writes the tiles.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from detection.results import Floats
from detection.spec import ModelSpec
from engines.graph.editing import Index, attribute, copy_of, drop_attribute, replace, set_input_shape, with_shapes

_TILE = 4
_BORDER = 2
_WIDEST_STEM = 32
"""The rewrite multiplies by zeros too. A wider stem fills the Tensor Cores as it is."""
_PER_ELEMENT = frozenset(
    {"Sigmoid", "HardSigmoid", "HardSwish", "Relu", "LeakyRelu", "Mul", "QuantizeLinear", "DequantizeLinear"}
)


@dataclass(frozen=True, slots=True)
class _Stem:
    first: onnx.NodeProto
    second: onnx.NodeProto
    second_weights: str
    """The initializer, which may lie behind Q/DQ nodes."""


def tile_stem(graph: onnx.ModelProto, spec: ModelSpec, *, int8: bool) -> onnx.ModelProto | None:
    """The graph with the input of `tiles_from`, or None unless it starts with two stride-2 convolutions.

    With `int8`, if the second is quantized, the input is INT8 too: the grey levels less 128, which loses nothing.
    """
    model = with_shapes(copy_of(graph))
    index = Index(model)
    stem = _find_stem(model, index)
    if stem is None or spec.height % _TILE or spec.width % _TILE:
        return None
    first, second = stem.first, stem.second
    weights = index.array(first.input[1])
    bias = index.array(first.input[2]) if len(first.input) > 2 else np.zeros(len(weights), np.float32)
    if int8 and second.input[1] not in index.constants:
        _quantize_first(model, index, first, weights, bias, spec.preprocessing.scale)
    else:
        first.input[1:] = _add_first_layer(index, first, weights, bias)

    kernel = index.array(stem.second_weights)
    tiled = _tiled(kernel, tile=2, start=2 - attribute(second, "pads")[0])
    index.constants[stem.second_weights].CopyFrom(numpy_helper.from_array(tiled, stem.second_weights))
    _set_geometry(first, pads=[0, 0, 0, 0])
    _set_geometry(second, pads=[1, 1, 0, 0])
    batch = model.graph.input[0].type.tensor_type.shape.dim[0]
    set_input_shape(model, [batch.dim_param or 1, 64, spec.height // _TILE + 1, spec.width // _TILE + 1])
    return with_shapes(model)


def tiles_from(images: NDArray[Any]) -> NDArray[Any]:
    """`[n, 3, h, w]` as `[n, 64, h/4 + 1, w/4 + 1]`: the reference for the letterbox kernel's tiled output.

    A black border of two pixels stands for the first convolution's padding. Channels are ordered row, column, colour,
    with an unused fourth colour.
    """
    padded = np.pad(images, ((0, 0), (0, 1), (_BORDER, _BORDER), (_BORDER, _BORDER)))
    count, _, height, width = padded.shape
    split = padded.reshape(count, 4, height // _TILE, _TILE, width // _TILE, _TILE)
    return split.transpose(0, 3, 5, 1, 2, 4).reshape(count, 64, height // _TILE, width // _TILE)


def _find_stem(model: onnx.ModelProto, index: Index) -> _Stem | None:
    first, *others = index.readers[model.graph.input[0].name]
    if others or not _halves(first, index, kernels=(3, 6)) or first.input[1] not in index.constants:
        return None
    if index.shapes[first.input[1]][0] > _WIDEST_STEM:
        return None
    # Nodes are sorted, so one pass finds all that lies between the two convolutions.
    between, ends = set(first.output), []
    for node in model.graph.node:
        if between.isdisjoint(node.input):
            continue
        scalars = all(name in between or index.shapes.get(name) in ((), (1,)) for name in node.input if name)
        if node.op_type in _PER_ELEMENT and scalars:
            between.update(node.output)
        else:
            ends.append(node)
    if len(ends) != 1 or not _halves(ends[0], index, kernels=(3,)):
        return None
    source = ends[0].input[1]
    while source in index.producer and index.producer[source].op_type.endswith("uantizeLinear"):
        source = index.producer[source].input[0]
    if source not in index.constants or len(index.readers[source]) > 1:
        return None
    return _Stem(first, ends[0], source)


def _halves(node: onnx.NodeProto, index: Index, kernels: tuple[int, ...]) -> bool:
    """Whether it is a plain stride-2 convolution with one of these kernel sizes and the usual padding."""
    if node.op_type != "Conv":
        return False
    size = index.shapes.get(node.input[1], (0,))[2:]
    return (
        any(size == (k, k) and attribute(node, "pads") == [(k - 1) // 2] * 4 for k in kernels)
        and attribute(node, "strides") == [2, 2]
        and attribute(node, "dilations", [1, 1]) == [1, 1]
        and attribute(node, "group", 1) == 1
    )


def _tiled(weights: NDArray[Any], tile: int, start: int) -> NDArray[Any]:
    """Weights for a stride-2 convolution whose input is in tiles of `tile` and whose output is in half that.

    `start` is where the first output's window begins within the 2 x 2 tiles that the new kernel sees.
    """
    outputs, inputs, size, _ = weights.shape
    half = tile // 2
    spread = np.zeros((half, half, outputs, inputs, 2 * tile, 2 * tile), weights.dtype)
    for row, column in np.ndindex(half, half):
        top, left = start + 2 * row, start + 2 * column
        spread[row, column, :, :, top : top + size, left : left + size] = weights
    split = spread.reshape(-1, inputs, 2, tile, 2, tile)
    return split.transpose(0, 3, 5, 1, 2, 4).reshape(len(split), -1, 2, 2)


def _add_first_layer(index: Index, first: onnx.NodeProto, weights: Floats, bias: Floats) -> list[str]:
    four_colours = np.pad(weights, ((0, 0), (0, 1), (0, 0), (0, 0)))
    tiled = _tiled(four_colours, _TILE, _BORDER - attribute(first, "pads")[0])
    return [
        index.add_constant(f"{first.name}/tiled_weights", tiled),
        index.add_constant(f"{first.name}/tiled_bias", np.tile(bias, 4).astype(np.float32)),
    ]


def _quantize_first(
    model: onnx.ModelProto, index: Index, first: onnx.NodeProto, weights: Floats, bias: Floats, pixel_scale: float
) -> None:
    scales = np.maximum(np.abs(weights).max(axis=(1, 2, 3)) / 126, 2.0**-14).astype(np.float16).astype(np.float32)
    steps = _round_keeping_sums(weights / scales[:, None, None, None])
    # The exact weights pay back the 128, so that rounding only touches a pixel's distance from mid-grey.
    shifted = bias + 128 * pixel_scale * weights.sum(axis=(1, 2, 3))
    values, new_bias = _add_first_layer(index, first, steps * scales[:, None, None, None], shifted)

    image = model.graph.input[0]
    image.type.tensor_type.elem_type = TensorProto.INT8
    name = first.name
    per_pixel = [
        index.add_constant(f"{name}/pixel_scale", np.array(pixel_scale, np.float32)),
        index.add_constant(f"{name}/pixel_zero", np.array(0, np.int8)),
    ]
    per_channel = [
        index.add_constant(f"{name}/scales", np.tile(scales, 4)),
        index.add_constant(f"{name}/zeros", np.zeros(4 * len(scales), np.int8)),
    ]
    pixels, rounded, restored = (index.new_name(f"{name}/{part}") for part in ("pixels", "q", "dq"))
    added = [
        helper.make_node("DequantizeLinear", [image.name, *per_pixel], [pixels], pixels),
        helper.make_node("QuantizeLinear", [values, *per_channel], [rounded], rounded, axis=0),
        helper.make_node("DequantizeLinear", [rounded, *per_channel], [restored], restored, axis=0),
    ]
    replace(first.input, [pixels, restored, new_bias])
    model.graph.node.extend(added)


def _round_keeping_sums(steps: Floats) -> Floats:
    """Rounds so that each colour's weights keep their sum. Neighbouring pixels are alike, so the errors cancel."""
    flat = steps.reshape(*steps.shape[:2], -1).astype(np.float64)
    # Each colour also takes over what the one before it left, which keeps the sum over all three.
    totals = np.diff(np.rint(flat.sum(axis=2).cumsum(axis=1)), prepend=0)
    floors = np.floor(flat)
    rank = np.argsort(np.argsort(floors - flat, axis=2, kind="stable"), axis=2)
    raised = rank < (totals - floors.sum(axis=2))[:, :, None]
    return (floors + raised).reshape(steps.shape).astype(np.float32)  # type: ignore[no-any-return]


def _set_geometry(node: onnx.NodeProto, pads: list[int]) -> None:
    for name, value in (("kernel_shape", [2, 2]), ("strides", [1, 1]), ("pads", pads)):
        drop_attribute(node, name)
        node.attribute.append(helper.make_attribute(name, value))
