"""Builds the peers' plan: the model as it was exported, in FP16, with FP32 input and outputs.

python -m benchmarks.peers.build MODEL.onnx PLAN [--max-batch N] [--optimization-level N]
"""

import argparse
from pathlib import Path
from types import ModuleType

from trtserve.engines.graph.batching import BATCH, rebatched
from trtserve.engines.graph.half import to_half
from trtserve.engines.graph.inspection import inspect_model
from trtserve.engines.graph.loading import load_model
from trtserve.engines.trt import versions
from trtserve.engines.trt.log import shared_log


def main() -> None:
    import tensorrt

    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--max-batch", type=int, default=1)
    parser.add_argument("--optimization-level", type=int, default=3)
    arguments = parser.parse_args()
    arguments.plan.write_bytes(stock_plan(tensorrt, arguments.model, arguments.max_batch, arguments.optimization_level))


def stock_plan(trt: ModuleType, model: Path, max_batch: int, level: int) -> bytes:
    graph = inspect_model(load_model(model)).plain
    if max_batch > 1:
        graph = rebatched(graph, BATCH)
    if versions.is_strongly_typed(trt):
        graph = to_half(graph)
    log = shared_log(trt)
    builder = trt.Builder(log)
    network = versions.create_network(trt, builder)
    parser = trt.OnnxParser(network, log)
    log.require(parser.parse(graph.SerializeToString()), "read the model")
    config = versions.create_config(trt, builder, "fp16")
    config.builder_optimization_level = level
    if max_batch > 1:
        images = network.get_input(0)
        _, *shape = images.shape
        profile = builder.create_optimization_profile()
        profile.set_shape(images.name, (1, *shape), (max_batch, *shape), (max_batch, *shape))
        config.add_optimization_profile(profile)
    return bytes(log.require(builder.build_serialized_network(network, config), "build the plan"))


if __name__ == "__main__":
    main()
