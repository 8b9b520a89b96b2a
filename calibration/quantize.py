"""Turns a float graph and photos into a graph with Q/DQ nodes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import onnx

from calibration.cache import Arrays, cached
from calibration.histograms import Histogram, collect_histograms
from calibration.network import Network
from calibration.photos import PhotoSet
from calibration.placement import place
from calibration.qdq import round_to_nearest, write_qdq
from calibration.ranges import choose_range
from calibration.report import Layer, QuantizationReport, Settings
from detection.errors import InvalidError
from detection.results import Floats
from detection.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Quantized:
    graph: onnx.ModelProto
    report: QuantizationReport
    factors: dict[str, Floats] = field(default_factory=dict)


def is_quantized(graph: onnx.ModelProto) -> bool:
    """Whether the graph already has Q/DQ nodes, from quantization-aware training or another tool."""
    return any(node.op_type == "DequantizeLinear" for node in graph.graph.node)


def keep_quantized(graph: onnx.ModelProto) -> Quantized:
    return Quantized(graph, QuantizationReport(method="model", photos=0, layers=(), int8_share=1))


def quantize(
    graph: onnx.ModelProto,
    spec: ModelSpec,
    photos: PhotoSet,
    settings: Settings,
    cache: Path,
    progress: Callable[[float], None] = lambda _: None,
) -> Quantized:
    if is_quantized(graph):
        return keep_quantized(graph)
    network = Network(graph)
    reasons = dict.fromkeys([] if settings.int8_head else network.last(), "head") | dict.fromkeys(
        network.stem(), "stem"
    )
    for pattern in settings.keep_float:
        names = [name for name in network.convolutions if fnmatchcase(name, f"*{pattern}*")]
        if not names:
            raise InvalidError(f"--keep-float {pattern} matches no convolution.")
        reasons |= dict.fromkeys(names, "pinned")
    widest = place(network, network.convolutions.keys() - network.stem())
    tensors = [t for g in widest.groups for t in g if network.producer[t].op_type not in ("Concat", "Resize")]

    def observe() -> Arrays:
        found = collect_histograms(network, spec, tensors, photos.calibration, progress).values()
        return {"counts": np.array([h.counts for h in found]), "peaks": np.array([h.peak for h in found])}

    key = [hashlib.sha256(graph.SerializeToString()).hexdigest(), spec.model_dump_json(), photos.key]
    arrays, hit = cached(cache, "histograms", key, observe)
    histograms = {t: Histogram(c, float(p)) for t, c, p in zip(tensors, arrays["counts"], arrays["peaks"], strict=True)}
    placement = place(network, network.convolutions.keys() - reasons.keys())
    ranges: dict[str, float] = {}
    for group in placement.groups:
        merged = reduce(add, (histograms[t] for t in group if t in histograms))
        ranges |= dict.fromkeys(group, choose_range(merged, settings.method))
    weights = {name: round_to_nearest(network.convolutions[name]) for name in placement.convolutions}
    layers = tuple(
        Layer(
            name=c.name,
            precision="float" if c.name in reasons else "int8",
            reason=reasons.get(c.name),
            multiply_adds=c.multiply_adds,
            input_channels=c.weights.shape[1] * c.groups,
            output_channels=len(c.weights),
            groups=c.groups,
            input_range=None if c.name in reasons else ranges[c.input],
        )
        for c in network.convolutions.values()
    )
    share = sum(x.multiply_adds for x in layers if x.precision == "int8") / sum(x.multiply_adds for x in layers)
    report = QuantizationReport(
        method=settings.method, photos=len(photos.calibration), layers=layers, int8_share=share, cached=hit
    )
    progress(1.0)
    return Quantized(write_qdq(network, placement, ranges, weights), report)
