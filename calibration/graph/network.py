"""A read-only view of a float graph: its convolutions, and which node makes and reads each tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from trtserve.detection.results import Floats


@dataclass(frozen=True, slots=True)
class Convolution:
    """A two-dimensional convolution with constant weights, `[outputs, inputs / groups, height, width]`."""

    name: str
    input: str
    output: str
    weights: Floats
    bias: Floats
    groups: int
    multiply_adds: int
    node: onnx.NodeProto

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[1] == 1


class Network:
    """The graph must be sorted and FP32, with named nodes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        graph = model.graph
        self.nodes = list(graph.node)
        self.constants: dict[str, NDArray[Any]] = {item.name: numpy_helper.to_array(item) for item in graph.initializer}
        self.input = next(item.name for item in graph.input if item.name not in self.constants)
        self.outputs = [item.name for item in graph.output]
        self.shapes = {
            item.name: tuple(dim.dim_value or 1 for dim in item.type.tensor_type.shape.dim)
            for item in (*graph.input, *graph.value_info, *graph.output)
        }
        """For a batch of one."""
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
        self.convolutions = {node.name: self._convolution(node) for node in self.nodes if self._is_convolution(node)}

    def stem(self) -> set[str]:
        """The convolutions that no other comes before."""
        return self._first_convolutions(self.nodes, forwards=True)

    def last(self) -> set[str]:
        """The convolutions that give the head's logits. DFL's fixed convolution, after a softmax, is no layer."""
        return self._first_convolutions(reversed(self.nodes), forwards=False)

    def backbone(self) -> set[str]:
        """The convolutions before any attention, and before any map is scaled up to be merged with another."""
        mixed: set[str] = set()
        for node in self.nodes:
            if node.op_type in ("Softmax", "Resize") or not mixed.isdisjoint(node.input):
                mixed.update(name for name in node.output if name)
        return {name for name, layer in self.convolutions.items() if layer.output not in mixed}

    def leading_only_to(self, outputs: Set[str]) -> set[str]:
        """The tensors on which these outputs depend, and no other output."""
        return self.leading_to(outputs) - self.leading_to(set(self.outputs) - outputs)

    def share(self, convolutions: Iterable[str]) -> float:
        """Their part of all multiply-adds, from 0 to 1."""
        total = sum(layer.multiply_adds for layer in self.convolutions.values())
        return sum(self.convolutions[name].multiply_adds for name in convolutions) / max(total, 1)

    def activation_bytes(self, tensors: Iterable[str]) -> int:
        """For one image. It is never 0."""
        return 4 * sum(math.prod(self.shapes.get(name, ())) for name in tensors) or 1

    def leading_to(self, tensors: Set[str]) -> set[str]:
        """These tensors, and all on which they depend."""
        found = set(tensors)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.output):
                found.update(node.input)
        return found

    def _first_convolutions(self, nodes: Iterable[onnx.NodeProto], *, forwards: bool) -> set[str]:
        behind_one: set[str] = set()
        first = set()
        for node in nodes:
            near, far = (node.input, node.output) if forwards else (node.output, node.input)
            hidden = not behind_one.isdisjoint(near)
            if node.name in self.convolutions and not hidden:
                first.add(node.name)
            if hidden or node.name in self.convolutions:
                behind_one.update(name for name in far if name and name not in self.constants)
        return first

    def _is_convolution(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Conv" or any(name and name not in self.constants for name in node.input[1:]):
            return False
        source = self.producer.get(node.input[0])
        while source is not None and source.op_type in ("Transpose", "Reshape"):
            source = self.producer.get(source.input[0])
        return self.constants[node.input[1]].ndim == 4 and (source is None or source.op_type != "Softmax")

    def _convolution(self, node: onnx.NodeProto) -> Convolution:
        weights = self.constants[node.input[1]]
        has_bias = len(node.input) > 2 and node.input[2]
        return Convolution(
            name=node.name,
            input=node.input[0],
            output=node.output[0],
            weights=weights,
            bias=self.constants[node.input[2]] if has_bias else np.zeros(len(weights), np.float32),
            groups=attribute(node, "group", 1),
            multiply_adds=weights.size * math.prod(self.shapes.get(node.output[0], ())[2:]),
            node=node,
        )


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    """A node's attribute as a Python value."""
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def with_outputs(model: onnx.ModelProto, tensors: Iterable[str]) -> onnx.ModelProto:
    """A copy of `model` that also returns `tensors`."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    present = {item.name for item in model.graph.output}
    added = (name for name in dict.fromkeys(tensors) if name and name not in present)
    copy.graph.output.extend(map(helper.make_empty_tensor_value_info, added))
    return copy
