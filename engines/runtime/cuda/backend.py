"""The TensorRT back end: one GPU and its lanes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from queue import LifoQueue
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorrt as trt
from numpy.typing import NDArray

from trtserve.detection.errors import InvalidError
from trtserve.detection.results import Floats
from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.cuda import device, nvjpeg
from trtserve.engines.runtime.cuda.context import TensorRtContext
from trtserve.engines.runtime.cuda.engine import GpuEngine, Lane
from trtserve.engines.runtime.cuda.pool import POOL_BYTES, SMALL_POOL_BYTES
from trtserve.engines.runtime.cuda.shared_files import SharedFiles
from trtserve.engines.runtime.cuda.workspaces import Workspace
from trtserve.engines.runtime.decoders import JpegChoice
from trtserve.engines.runtime.memory import MemoryBudget
from trtserve.engines.runtime.protocol import BackendName, Plan, PlanOptions, Precision, Progress
from trtserve.engines.trt.builder import plan_for_serving, plan_for_tracing
from trtserve.engines.trt.timings import Timings

if TYPE_CHECKING:
    import onnx

_LANES = 3
"""While one batch infers, one decodes and one is answered. More make each batch smaller, and no faster."""
_LANES_WITH_CPU_DECODING = 2
_POOLS_SHARE = 0.22
"""Of the GPU memory that there is room for. The rest is for engines."""


class GpuBackend:
    name: BackendName = "tensorrt"

    def __init__(
        self, index: int = 0, lanes: int | None = None, jpeg: JpegChoice = "auto", max_bytes: int | None = None
    ) -> None:
        self._gpu = gpu = device.Device(index)
        self.description = f"{gpu.name}, TensorRT {trt.__version__}"
        self._timings: dict[Path | None, Timings] = {}
        """Kept between builds, since TensorRT 8.6.0 refuses its own files. A running build has one to itself."""
        self.target = f"{gpu.name} sm_{gpu.architecture} TensorRT {trt.__version__}"
        with gpu.current(), ExitStack() as resources:
            engines = nvjpeg.open_hardware(resources, lanes or _LANES) if jpeg == "hardware" else None
            if jpeg == "hardware" and engines is None:
                raise InvalidError(
                    f"TRTSERVE_JPEG is hardware, but nvJPEG is missing or the {gpu.name} has no JPEG engine. "
                    "Set it to auto."
                )
            self.decodes_jpeg = jpeg != "cpu"
            budget = MemoryBudget(max_bytes, device.free_bytes)
            for_pools = int(_POOLS_SHARE * budget.room())
            affordable = max(1, for_pools // SMALL_POOL_BYTES)
            self.lanes = lanes or min(_LANES if self.decodes_jpeg else _LANES_WITH_CPU_DECODING, affordable)
            pool_bytes = min(max(for_pools // self.lanes, SMALL_POOL_BYTES), POOL_BYTES)
            budget.claim(resources, self.lanes * pool_bytes)
            self._workspaces = [Workspace(resources, budget) for _ in range(self.lanes)]
            self._lanes: LifoQueue[Lane] = LifoQueue(self.lanes)
            for number in range(self.lanes):
                self._lanes.put(
                    Lane(resources, number, gpu.architecture, engines, jpeg in ("auto", "cuda"), pool_bytes)
                )
            self._resources = resources.pop_all()

    def compile(self, graph: "onnx.ModelProto", spec: ModelSpec, options: PlanOptions, progress: Progress) -> Plan:
        timings = self._timings.pop(options.timing_cache, None) or Timings(options.timing_cache)
        with self._gpu.current():
            plan = plan_for_serving(trt, graph, spec, options, progress, timings)
        self._timings[options.timing_cache] = timings
        return plan

    def load(self, plan: bytes, spec: ModelSpec) -> GpuEngine:
        return GpuEngine(self._gpu, self._lanes, plan, spec, self._workspaces)

    def map_files(self, descriptor: int) -> memoryview:
        return memoryview(SharedFiles(self._gpu, descriptor))

    def trace(
        self, graph: "onnx.ModelProto", precision: Precision, inputs: Iterable[Floats]
    ) -> Iterator[dict[str, NDArray[Any]]]:
        with self._gpu.current(), ExitStack() as resources:
            stream = device.new_stream()
            context = TensorRtContext(resources, plan_for_tracing(trt, graph, precision).data, stream)
            for tensor in inputs:
                device.upload(context.input.address, np.ascontiguousarray(tensor, context.input.dtype), stream)
                context.enqueue(stream)
                values = {name: np.empty((1, *out.shape), out.dtype) for name, out in context.outputs.items()}
                for name, array in values.items():
                    device.download(array, context.outputs[name].address, stream)
                yield values

    def close(self) -> None:
        with self._gpu.current():
            self._resources.close()
            self._lanes.queue.clear()
