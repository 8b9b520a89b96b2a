"""Compiles a graph into a TensorRT plan. The TensorRT module is an argument, since TensorRT-RTX has the same API."""

import logging
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import onnx

from trtserve.detection.errors import InvalidError
from trtserve.detection.spec import ModelSpec
from trtserve.engines.graph.half import fp16_nodes, fp32_nodes, to_half
from trtserve.engines.graph.lowering import Boundary, lower
from trtserve.engines.runtime.protocol import Plan, PlanOptions, Precision, Progress
from trtserve.engines.trt import versions
from trtserve.engines.trt.concessions import Concessions
from trtserve.engines.trt.fusion import Fusion
from trtserve.engines.trt.inspector import fusion_from_inspector
from trtserve.engines.trt.log import shared_log
from trtserve.engines.trt.recovery import BuildFailedError, build_with_concessions
from trtserve.engines.trt.timings import Timings

_WORKSPACE_BYTES = 2 << 30
"""The default is the whole card, which a build shares with the engines that are serving."""

_log = logging.getLogger(__name__)


def plan_for_serving(
    trt: ModuleType,
    graph: onnx.ModelProto,
    spec: ModelSpec,
    options: PlanOptions,
    progress: Progress,
    timings: Timings | None = None,
) -> Plan:
    """A plan whose input and outputs are laid out for the letterbox and NMS kernels."""
    typed = versions.is_strongly_typed(trt)
    builder = _Builder(trt, options, progress, timings)

    def build(attempt: onnx.ModelProto, concessions: Concessions) -> bytes:
        return builder.build(*lower(attempt, spec, options.precision, typed=typed, concessions=concessions))

    plan, concessions = build_with_concessions(
        graph, build, fp16_scales=typed and options.precision == "int8", layouts=options.precision != "fp32"
    )
    return Plan(plan, builder.inspect(plan), concessions)


def plan_for_tracing(trt: ModuleType, graph: onnx.ModelProto, precision: Precision) -> Plan:
    """A quickly built plan for one image, with the graph's own input and outputs."""
    halved = precision != "fp32" and versions.is_strongly_typed(trt)
    builder = _Builder(trt, PlanOptions(precision, max_batch=1, optimization_level=0), lambda _: None)

    def build(attempt: onnx.ModelProto, concessions: Concessions) -> bytes:
        return builder.build(to_half(attempt) if halved and not concessions.fp32_scales else attempt, {})

    plan, concessions = build_with_concessions(graph, build, fp16_scales=halved and precision == "int8", layouts=False)
    return Plan(plan, builder.inspect(plan), concessions)


class _Builder:
    """Makes the attempts at one plan."""

    def __init__(
        self, trt: ModuleType, options: PlanOptions, progress: Progress, timings: Timings | None = None
    ) -> None:
        self._trt = trt
        self._options = options
        self._progress = progress
        self._log = shared_log(trt)
        self._builder = trt.Builder(self._log)
        self._timings = timings or Timings(options.timing_cache)
        self._furthest = 0.0
        self._nodes: list[str] = []

    def build(self, graph: onnx.ModelProto, boundaries: Mapping[str, Boundary]) -> bytes:
        """Raises `BuildFailedError` if TensorRT finds no way to run the graph."""
        try:
            plan = self._attempt(graph, boundaries)
        except BuildFailedError:
            if not self._timings.discard_saved():
                raise
            plan = self._attempt(graph, boundaries)
        self._timings.save()
        self._nodes = [node.name for node in graph.graph.node]
        self._advance(1.0)
        return plan

    def inspect(self, plan: bytes) -> Fusion | None:
        """The layers of the last plan built. They only serve the report, which can do without."""
        if not versions.runs_here(self._builder.create_builder_config()):
            return None
        runtime = self._trt.Runtime(self._log)
        engine = None
        try:
            engine = self._log.require(runtime.deserialize_cuda_engine(plan), "load the engine that it built")
            layers = engine.create_engine_inspector().get_engine_information(self._trt.LayerInformationFormat.JSON)
            return fusion_from_inspector(layers, self._nodes)
        except Exception as error:
            _log.warning("The engine's layers cannot be listed: %s", error)
            return None
        finally:
            del engine  # It must go before its runtime does.

    def _attempt(self, graph: onnx.ModelProto, boundaries: Mapping[str, Boundary]) -> bytes:
        trt = self._trt
        network = versions.create_network(trt, self._builder)
        # The parser owns the weights, so it must outlive the build.
        parser = trt.OnnxParser(network, self._log)
        if not parser.parse(graph.SerializeToString()):
            raise InvalidError(f"TensorRT {trt.__version__} cannot read this model. {_refusal(parser, graph)}")
        _set_boundaries(trt, network, boundaries)
        config = self._configure(network.get_input(0))
        if self._options.precision != "fp32":
            versions.hold_precisions(trt, network, config, fp16_nodes(graph), fp32_nodes(graph))
        self._log.forget_errors()
        with versions.reporting(trt, config, self._advance):
            plan = self._builder.build_serialized_network(network, config)
        return bytes(self._log.require(plan, "build the engine", BuildFailedError))

    def _configure(self, images: Any) -> Any:
        trt = self._trt
        options = self._options
        config = versions.create_config(trt, self._builder, options.precision)
        config.builder_optimization_level = options.optimization_level
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        batch, *shape = images.shape
        if batch < 0:
            profile = self._builder.create_optimization_profile()
            profile.set_shape(images.name, (1, *shape), (options.max_batch, *shape), (options.max_batch, *shape))
            config.add_optimization_profile(profile)
        if versions.runs_here(config):
            self._timings.attach(config)
        return config

    def _advance(self, fraction: float) -> None:
        self._furthest = max(self._furthest, fraction)
        self._progress(self._furthest)


def _refusal(parser: Any, graph: onnx.ModelProto) -> str:
    error = parser.get_error(0)
    nodes = graph.graph.node
    where = f"At {nodes[error.node()].op_type} node {nodes[error.node()].name}: " if error.node() >= 0 else ""
    return f"{where}{error.desc()}. Export it at opset 17, without that operator."


def _set_boundaries(trt: ModuleType, network: Any, boundaries: Mapping[str, Boundary]) -> None:
    for tensor in [network.get_input(0), *map(network.get_output, range(network.num_outputs))]:
        if boundary := boundaries.get(tensor.name):
            if not versions.is_strongly_typed(trt):
                tensor.dtype = getattr(trt.DataType, boundary.dtype)
            tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, boundary.layout))
