"""Has TensorRT time its kernels while the CPU calibrates. The real build then finds most in the timing cache."""

import logging
import threading
from collections import defaultdict

import onnx

from trtserve.calibration.graph.network import Network
from trtserve.calibration.graph.placement import buildable, float_stem, place
from trtserve.calibration.graph.qdq import round_to_nearest, write_qdq
from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.protocol import Backend, PlanOptions

_ANY_RANGE = 6.0
_log = logging.getLogger(__name__)


class Rehearsal:
    """Builds the graph with every layer in INT8 and made-up ranges, and throws the plan away."""

    def __init__(self, backend: Backend, graph: onnx.ModelProto, spec: ModelSpec, options: PlanOptions) -> None:
        self._backend = backend
        self._thread = threading.Thread(target=self._build, args=(graph, spec, options), name="rehearse", daemon=True)

    def start(self) -> None:
        """Does nothing the second time, or on the CPU."""
        if self._backend.name == "tensorrt" and self._thread.ident is None:
            self._thread.start()

    def wait(self) -> None:
        if self._thread.ident is not None:
            self._thread.join()

    def _build(self, graph: onnx.ModelProto, spec: ModelSpec, options: PlanOptions) -> None:
        try:
            self._backend.compile(_all_in_int8(graph, spec), spec, options, lambda _: None)
        except Exception as error:
            _log.debug("The rehearsal of the build failed: %s", error)


def _all_in_int8(graph: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    network = Network(graph)
    layers = network.backbone() if spec.head.has_queries else network.convolutions.keys()
    placement = place(network, buildable(network, layers - float_stem(network)))
    weights = {name: round_to_nearest(network.convolutions[name]) for name in placement.convolutions}
    return write_qdq(network, placement, defaultdict(lambda: _ANY_RANGE), weights)
