"""Has TensorRT time its kernels while the CPU calibrates. The real build then finds most in the timing cache."""

import logging
import threading
from collections import defaultdict
from typing import Self

import onnx

from trtserve.calibration.graph.network import Network
from trtserve.calibration.graph.placement import buildable, float_stem, place
from trtserve.calibration.graph.qdq import round_to_nearest, write_qdq
from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.protocol import Backend, PlanOptions, Progress

_ANY_RANGE = 6.0
_log = logging.getLogger(__name__)


class Rehearsal:
    """Builds a `stand_in` for the calibrated graph, and throws the plan away."""

    def __init__(self, backend: Backend, graph: onnx.ModelProto, spec: ModelSpec, options: PlanOptions) -> None:
        self._backend = backend
        self._fraction = 0.0
        self._idle = threading.Event()
        """Ctrl-C during `Thread.join` makes a running thread look finished."""
        self._idle.set()
        self._thread = threading.Thread(target=self._build, args=(graph, spec, options), name="rehearse", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """TensorRT 8.6 cannot be stopped, and Python aborts if it ends while a thread is in there."""
        if not self._idle.is_set():
            _log.warning("The build stops once TensorRT has timed its kernels.")
            self._idle.wait()

    def start(self) -> None:
        """Does nothing the second time, or on the CPU."""
        if self._backend.name == "tensorrt" and self._thread.ident is None:
            self._idle.clear()
            self._thread.start()

    def wait(self, progress: Progress) -> None:
        while not self._idle.wait(0.2):
            progress(self._fraction)

    def _advance(self, fraction: float) -> None:
        self._fraction = fraction

    def _build(self, graph: onnx.ModelProto, spec: ModelSpec, options: PlanOptions) -> None:
        try:
            self._backend.compile(stand_in(graph, spec), spec, options, self._advance)
        except Exception as error:
            _log.debug("The rehearsal of the build failed: %s", error)
        finally:
            self._idle.set()


def stand_in(graph: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    """The layers that calibration gives if it keeps none in float, with made-up ranges."""
    network = Network(graph)
    layers = network.backbone() if spec.head.has_queries else network.convolutions.keys()
    placement = place(network, buildable(network, layers - float_stem(network)))
    weights = {name: round_to_nearest(network.convolutions[name]) for name in placement.convolutions}
    return write_qdq(network, placement, defaultdict(lambda: _ANY_RANGE), weights)
