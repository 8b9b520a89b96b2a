"""An engine's copy for one lane: TensorRT's context, NMS, and a CUDA graph of both for each batch size."""

from bisect import bisect_left
from contextlib import ExitStack
from functools import partial
from threading import Lock
from typing import Any

from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.context import TensorRtContext
from trtserve.engines.runtime.cuda.nms import GpuNms, memory_bytes
from trtserve.engines.runtime.cuda.workspaces import Workspace
from trtserve.engines.runtime.ladder import batch_ladder

_GRAPH_BYTES = 1_000_000


class Replica:
    def __init__(
        self,
        resources: ExitStack,
        architecture: int,
        plan: bytes,
        spec: ModelSpec,
        stream: Any,
        workspace: Workspace,
    ) -> None:
        self.workspace = workspace
        self.in_use = Lock()
        """Contended only when `detect_on` borrows the replica for another lane."""
        workspace.budget.claim(resources, len(plan))
        self.context = TensorRtContext(resources, plan, stream, partial(workspace.memory, resources, stream))
        max_batch = self.context.max_batch
        self._sizes = batch_ladder(max_batch)
        self.own_bytes = len(plan) + len(self._sizes) * _GRAPH_BYTES + memory_bytes(spec.head, max_batch)
        """Its GPU memory outside the workspace."""
        workspace.budget.claim(resources, self.own_bytes - len(plan))
        self.nms = GpuNms(resources, architecture, spec.head, self.context.outputs, max_batch, stream)
        self.inferred = device.Event(resources)
        self._graphs = []
        for size in self._sizes:
            # TensorRT does set-up work on the first run at a new size, which must not be captured.
            self.context.set_batch(size)
            with workspace.turn(stream.handle):
                self.context.enqueue(stream)
            stream.synchronize()
            graph = device.Graph(resources, stream.handle, partial(self._enqueue, size, stream))
            with workspace.turn(stream.handle):
                graph.launch(stream.handle)
            stream.synchronize()
            self._graphs.append(graph)

    def graph_for(self, count: int) -> device.Graph:
        return self._graphs[bisect_left(self._sizes, count)]

    def _enqueue(self, size: int, stream: Any) -> None:
        self.context.enqueue(stream)
        self.inferred.record_in_graph(stream.handle)
        self.nms.enqueue(size, stream)
