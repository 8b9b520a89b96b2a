"""Looks things up in an ONNX graph, and keeps it tidy after an edit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from trtserve.detection.errors import InvalidError

Shape = tuple[int, ...]


class Index:
    """Who makes and who reads each tensor, as the graph stood when this was made."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = self._graph = model.graph
        self.producer = {name: node for node in graph.node for name in node.output if name}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.shapes: dict[str, Shape] = {name: tuple(tensor.dims) for name, tensor in self.constants.items()}
        self.types = {name: tensor.data_type for name, tensor in self.constants.items()}
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.shapes[value.name] = shape_of(value)
            self.types[value.name] = value.type.tensor_type.elem_type
        self._taken = {*self.producer, *self.shapes}

    def array(self, name: str) -> NDArray[Any]:
        """The value of an initializer."""
        return numpy_helper.to_array(self.constants[name])

    def new_name(self, wanted: str) -> str:
        """A tensor name that is not yet in use."""
        return _unused(wanted, self._taken)

    def add_constant(self, wanted: str, value: NDArray[Any]) -> str:
        """Adds an initializer to the graph, and returns its name."""
        name = self.new_name(wanted)
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        self.constants[name] = self._graph.initializer[-1]
        return name

    def add_node(self, wanted: str, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Adds a node to the end of the graph, and returns the name that it shares with its output."""
        name = self.new_name(wanted)
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """A deep copy."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def shape_of(value: onnx.ValueInfoProto) -> Shape:
    """The declared shape, with 0 for each axis that is not fixed."""
    return tuple(max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim)


def drop_attribute(node: onnx.NodeProto, name: str) -> None:
    """Removes an attribute, if the node has it."""
    replace(node.attribute, [item for item in node.attribute if item.name != name])


def replace(field: Any, items: Iterable[Any]) -> None:
    """Sets the contents of a repeated protobuf field."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def set_input_shape(model: onnx.ModelProto, shape: Sequence[int | str]) -> None:
    """Declares the input's shape, and forgets the shapes that followed from the old one."""
    image = model.graph.input[0]
    image.CopyFrom(helper.make_tensor_value_info(image.name, image.type.tensor_type.elem_type, shape))
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")


def set_outputs(model: onnx.ModelProto, names: Iterable[str]) -> None:
    """Makes these tensors the graph's outputs. Their types are left to be inferred."""
    replace(model.graph.output, [onnx.ValueInfoProto(name=name) for name in names])


def sort_and_prune(model: onnx.ModelProto) -> None:
    """Orders the nodes so that each follows its inputs, and drops what the outputs don't need."""
    graph = model.graph
    nodes = list(graph.node)
    made_by = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = [[made_by[name] for name in node.input if name in made_by] for node in nodes]
    live: set[int] = set()
    pending = [made_by[output.name] for output in graph.output if output.name in made_by]
    while pending:
        if (position := pending.pop()) not in live:
            live.add(position)
            pending += needs[position]
    replace(graph.node, [nodes[position] for position in _in_order(sorted(live), needs)])
    used = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]


def with_shapes(model: onnx.ModelProto, *, strict: bool = True) -> onnx.ModelProto:
    """The model, sorted and pruned, with every node named uniquely and every tensor's type and shape inferred."""
    sort_and_prune(model)
    taken: set[str] = set()
    for position, node in enumerate(model.graph.node):
        node.name = _unused(node.name or f"{node.op_type}_{position}", taken)
    del model.graph.value_info[:]
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=strict)
    outputs = {output.name for output in inferred.graph.output}
    replace(inferred.graph.value_info, [value for value in inferred.graph.value_info if value.name not in outputs])
    return inferred


def _in_order(positions: list[int], needs: list[list[int]]) -> list[int]:
    """A topological order that leaves an already sorted graph as it is."""
    done: dict[int, None] = {}
    entered: set[int] = set()
    pending = positions[::-1]
    while pending:
        position = pending[-1]
        if missing := [other for other in needs[position] if other not in done]:
            if position in entered:
                raise InvalidError("The model is damaged: its graph has a cycle. Export it again.")
            entered.add(position)
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def _unused(wanted: str, taken: set[str]) -> str:
    name = wanted
    number = 1
    while name in taken:
        name = f"{wanted}_{number}"
        number += 1
    taken.add(name)
    return name
