"""Everything that differs between TensorRT 8.6, TensorRT 10 and 11, and TensorRT-RTX.

A function whose name ends in `_8`, `_10` or `_rtx` is for that version alone. Any other may use only names that 10 and
11 both have, which tests/engines/test_tensorrt_names.py checks.
"""

import re
from collections.abc import Iterator, Set
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from trtserve.detection.errors import TrtserveError
from trtserve.engines.runtime.protocol import Precision, Progress
from trtserve.engines.trt.log import shared_log

_RTX = "tensorrt_rtx"


def api_version(module: str, version: str) -> int:
    """The major version of TensorRT whose API a module has. TensorRT-RTX counts from 1, and began with 10's."""
    return 10 if _RTX in module else int(version.partition(".")[0])


def is_strongly_typed(trt: ModuleType) -> bool:
    """From 10 on, each layer's precision comes from the types in the graph. In 8.6 it comes from builder flags."""
    return _api(trt) >= 10


def create_network(trt: ModuleType, builder: Any) -> Any:
    if _api(trt) >= 11:
        # It has no other kind of network, and the flag is deprecated.
        return builder.create_network(0)
    return builder.create_network(1 << int(_network_flag_10(trt) if is_strongly_typed(trt) else _network_flag_8(trt)))


def create_config(trt: ModuleType, builder: Any, precision: Precision) -> Any:
    config = builder.create_builder_config()
    if not hasattr(config, "builder_optimization_level"):
        raise TrtserveError(f"TensorRT {trt.__version__} is too old. Install 8.6 or newer.")
    if precision == "fp32":
        # TF32 is on by default, and has only FP16's ten bits of mantissa.
        config.clear_flag(trt.BuilderFlag.TF32)
    elif not is_strongly_typed(trt):
        _allow_precision_8(trt, config, precision)
    if not runs_here(config):
        _name_a_card_rtx(trt, config)
    return config


def hold_precisions(trt: ModuleType, network: Any, config: Any, fp16: Set[str], fp32: Set[str]) -> None:
    """Holds these ONNX nodes' layers to a precision. A strongly typed network has that from its graph."""
    if not is_strongly_typed(trt):
        _constrain_precision_8(trt, network, config, fp16, fp32)


def context_without_memory(trt: ModuleType, engine: Any) -> Any:
    """An execution context that needs `set_scratch`."""
    if _api(trt) < 10:
        return _context_without_memory_8(engine)
    return engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)


def scratch_bytes(trt: ModuleType, engine: Any) -> int:
    """For the activations of the largest batch."""
    return int(_scratch_bytes_8(engine) if _api(trt) < 10 else engine.device_memory_size_v2)


def set_scratch(trt: ModuleType, context: Any, address: int, size: int) -> None:
    if _api(trt) < 10:
        _set_scratch_8(context, address)
    else:
        context.set_device_memory(address, size)


def runs_here(config: Any) -> bool:
    """TensorRT-RTX builds for a named card without one present, which is how graphs are tested with no GPU."""
    return _RTX not in type(config).__module__


@contextmanager
def reporting(trt: ModuleType, config: Any, progress: Progress) -> Iterator[None]:
    """Tells `progress` how far a build is, never going backwards."""
    if _api(trt) >= 10:
        config.progress_monitor = monitor = _monitor(trt, progress)
        yield
        del monitor
        return
    log = shared_log(trt)
    log.listener = _LayerCounter(progress)
    try:
        yield
    finally:
        log.listener = None


def _api(trt: ModuleType) -> int:
    return api_version(trt.__name__, trt.__version__)


def _network_flag_8(trt: ModuleType) -> Any:
    return trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH


def _network_flag_10(trt: ModuleType) -> Any:
    return trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED


def _context_without_memory_8(engine: Any) -> Any:
    return engine.create_execution_context_without_device_memory()


def _scratch_bytes_8(engine: Any) -> Any:
    return engine.device_memory_size


def _set_scratch_8(context: Any, address: int) -> None:
    context.device_memory = address


def _allow_precision_8(trt: ModuleType, config: Any, precision: Precision) -> None:
    config.set_flag(trt.BuilderFlag.FP16)
    if precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)


def _constrain_precision_8(trt: ModuleType, network: Any, config: Any, fp16: Set[str], fp32: Set[str]) -> None:
    """The parser gives a node's name to the layer that does its work. Layers of integers take no float precision."""
    # Unlike OBEY, this still builds where a fusion has no such form. The check shows whether that mattered.
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in fp16:
            layer.precision = trt.DataType.HALF
        elif layer.name in fp32 and layer.get_output(0).dtype in (trt.DataType.FLOAT, trt.DataType.HALF):
            layer.precision = trt.DataType.FLOAT
            layer.set_output_type(0, trt.DataType.FLOAT)


def _name_a_card_rtx(trt: ModuleType, config: Any) -> None:
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)


def _monitor(trt: ModuleType, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined,misc]
        """Phases nest: each fills the step that its parent is at."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._phases: dict[str, tuple[int, int]] = {}
            self._furthest = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self._phases[name] = (0, max(steps, 1))

        def step_complete(self, name: str, step: int) -> bool:
            self._phases[name] = (step + 1, self._phases[name][1])
            done = 0.0
            share = 1.0
            for completed, steps in self._phases.values():
                share /= steps
                done += completed * share
            self._furthest = max(self._furthest, min(done, 1.0))
            progress(self._furthest)
            return True

        def phase_finish(self, name: str) -> None:
            self._phases.pop(name, None)

    return Monitor()


class _LayerCounter:
    """8.6 has no progress callback, but logs how many layers are left after fusion, and then each that it times."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._layers = 1
        self._timed = 0

    def __call__(self, message: str) -> None:
        if counted := re.match(r"After .*: (\d+) layers", message):
            self._layers = max(int(counted[1]), 1)
        elif message.startswith("=============== Computing costs for"):
            self._timed += 1
            self._progress(0.95 * min(self._timed / self._layers, 1))
