"""Reads the engine inspector's JSON."""

import json
import re
from collections.abc import Sequence
from typing import Any

from engines.fusion import EngineLayer, Fusion

_PRECISIONS = {"int8": r"int8", "fp16": r"fp16|half", "fp32": r"fp32|float"}


def fusion_from_inspector(text: str, onnx_nodes: Sequence[str]) -> Fusion:
    """`onnx_nodes` are the names of the graph's nodes, which TensorRT repeats in its layers' names and metadata."""
    # 8.6 separates metadata with raw control characters.
    layers = json.loads(text, strict=False)["Layers"]
    known = set(onnx_nodes)
    real = (layer for layer in layers if layer.get("LayerType") not in ("NoOp", "Constant", "signal", "wait"))
    return Fusion(onnx_nodes=len(onnx_nodes), layers=tuple(_layer(layer, known) for layer in real))


def _layer(layer: dict[str, Any], known: set[str]) -> EngineLayer:
    name, kind = layer["Name"], layer.get("LayerType", "")
    mentioned = re.findall(r"\[ONNX Layer: (.*?)\]", layer.get("Metadata", ""))
    if not name.startswith("Reformatting CopyNode"):
        mentioned += re.split(r" \+ | \|\| |, |PWN\(|\)", name)
    tensors = layer.get("Inputs") or layer.get("Outputs") or [{}]
    described = str(tensors[0].get("Format/Datatype") or tensors[0].get("Datatype", "")).lower()
    return EngineLayer(
        name=name,
        kind=kind,
        precision=next((key for key, pattern in _PRECISIONS.items() if re.search(pattern, described)), "unknown"),
        nodes=tuple(dict.fromkeys(node for node in mentioned if node in known)),
        reformat=kind == "Reformat",
    )
