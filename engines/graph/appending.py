"""Adds steps to the end of a user's graph. The operators used with it must mean the same in every opset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from trtserve.engines.graph.editing import Index, copy_of, replace, sort_and_prune


class Appender:
    """Works on a copy of the model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = copy_of(model)
        self._index = Index(self._model)

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """The output of a new node. An input is a tensor's name, or the value of a constant."""
        names = [
            item if isinstance(item, str) else self._index.add_constant("adapted/constant", item) for item in inputs
        ]
        return self._index.add_node(f"adapted/{operator}", operator, names, **attributes)

    def in_fp32(self, tensor: str) -> str:
        return self.add("Cast", tensor, to=TensorProto.FLOAT)

    def take(self, tensor: str, positions: Sequence[int], axis: int) -> str:
        return self.add("Gather", tensor, np.array(positions, np.int64), axis=axis)

    def reshape(self, tensor: str, *shape: int) -> str:
        """`shape` is without the batch axis."""
        return self.add("Reshape", tensor, np.array([0, *shape], np.int64))

    def ending_at(self, table: str, *kept: str) -> onnx.ModelProto:
        """The model whose outputs are this FP32 tensor of three axes, and those of its own that are `kept`."""
        others = [output for output in self._model.graph.output if output.name in kept]
        first = helper.make_tensor_value_info(table, TensorProto.FLOAT, [None] * 3)
        replace(self._model.graph.output, [first, *others])
        sort_and_prune(self._model)
        return self._model
