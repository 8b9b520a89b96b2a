"""A plan loaded by TensorRT, with an execution context and its buffers."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import tensorrt as trt

from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.tensors import DeviceTensor
from trtserve.engines.runtime.multiples import round_up
from trtserve.engines.runtime.protocol import DeviceError
from trtserve.engines.trt import versions
from trtserve.engines.trt.log import shared_log

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "INT8": "int8", "INT32": "int32", "INT64": "int64", "BOOL": "bool"}
_VECTORS = {"LINEAR": 1, "HWC8": 8, "CHW32": 32}
_ALIGNMENT = 4096


class TensorRtContext:
    """Each one loads its own copy of the plan, because in TensorRT 8.6 two contexts cannot share a batch profile."""

    def __init__(
        self, resources: ExitStack, plan: bytes, stream: Any, allocate: Callable[[int], int] | None = None
    ) -> None:
        """`allocate` gives the address of so many bytes, which others may use between this one's runs."""
        self._log = shared_log(trt)
        self._runtime = trt.Runtime(self._log)
        resources.callback(self._release)
        self._engine = self._log.require(self._runtime.deserialize_cuda_engine(plan), "load the plan")
        self._context = self._log.require(
            versions.context_without_memory(trt, self._engine), "make an execution context"
        )

        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        (self._input_name,) = (n for n in names if self._engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT)
        self.max_batch, *self._input_shape = self._engine.get_tensor_shape(self._input_name)
        if self.max_batch < 0:
            self.max_batch = self._engine.get_tensor_profile_shape(self._input_name, 0)[2][0]
        self.set_batch(self.max_batch)

        tensors = {name: self._describe(name) for name in names}
        scratch_bytes = versions.scratch_bytes(trt, self._engine)
        sizes = (scratch_bytes, *(self.max_batch * tensor.image_bytes for tensor in tensors.values()))
        *offsets, self.workspace_bytes = accumulate(round_up(size, _ALIGNMENT) for size in sizes)
        size = self.workspace_bytes
        start = allocate(size) if allocate else device.device_memory(resources, size, stream)
        versions.set_scratch(trt, self._context, start, scratch_bytes)
        self.outputs = {
            name: self._bind(name, tensors[name], start + offset) for name, offset in zip(names, offsets, strict=True)
        }
        self.input = self.outputs.pop(self._input_name)

    def set_batch(self, batch: int) -> None:
        shape = (batch, *self._input_shape)
        self._log.require(self._context.set_input_shape(self._input_name, shape), f"take a batch of {batch}")

    def enqueue(self, stream: Any) -> None:
        self._log.require(self._context.execute_async_v3(stream.handle), "run the engine", DeviceError)

    def _describe(self, name: str) -> DeviceTensor:
        _, *shape = self._context.get_tensor_shape(name)
        dtype = np.dtype(_DTYPES[self._engine.get_tensor_dtype(name).name])
        return DeviceTensor(0, tuple(shape), dtype, _VECTORS[self._engine.get_tensor_format(name).name])

    def _bind(self, name: str, tensor: DeviceTensor, address: int) -> DeviceTensor:
        self._log.require(self._context.set_tensor_address(name, address), f"bind {name}")
        return replace(tensor, address=address)

    def _release(self) -> None:
        """TensorRT frees on destruction, and each of these must go before the next."""
        self._context = None
        self._engine = None
        self._runtime = None
