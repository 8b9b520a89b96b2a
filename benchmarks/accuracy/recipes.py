"""The table's columns and rows: the models, and the ways to quantize them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from trtserve.calibration.dataset.photos import PhotoSet
from trtserve.calibration.graph.network import Network
from trtserve.calibration.report import QuantizationSettings
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.results import Options
from trtserve.detection.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Model:
    """`options` are those with which its makers measure mAP."""

    title: str
    file: str
    options: Options


@dataclass(frozen=True, slots=True)
class Recipe:
    """Without `settings`, ONNX Runtime does the quantizing."""

    title: str
    settings: QuantizationSettings | None


MODELS = {
    "yolov8n": Model("YOLOv8n", "yolov8n.onnx", Options(conf=0.001, iou=0.7, multi_label=True)),
    "yolov5n": Model("YOLOv5n", "yolov5n_fp16.onnx", Options(conf=0.001, iou=0.65, multi_label=True)),
    "yolox_nano": Model("YOLOX-Nano", "yolox_nano.onnx", Options(conf=0.001, iou=0.65)),
    "yolo11n": Model("YOLO11n", "yolo11n.onnx", Options(conf=0.001, iou=0.7, multi_label=True)),
    "yolo26n": Model("YOLO26n `end2end`", "yolo26n_end2end.onnx", Options(conf=0.001)),
}
DEMO = Model("Demo", "detector.onnx", Options(conf=0.001, iou=0.7, multi_label=True))
"""It stands for models of one narrow scene, which are sure of every object. Only the prices use it."""
DETR = Model("DEIMv2 Atto", "deimv2_atto.onnx", Options(conf=0.001, multi_label=True))
"""It is left out of the prices, and gives the markup on them."""
RECIPES = {
    "default": Recipe("**Defaults**", QuantizationSettings()),
    "mse": Recipe("No search, `mse`", QuantizationSettings(search=False)),
    "entropy": Recipe("No search, `entropy`", QuantizationSettings(search=False, method="entropy")),
    "percentile": Recipe("No search, `percentile`", QuantizationSettings(search=False, method="percentile")),
    "max": Recipe("No search, `max`", QuantizationSettings(search=False, method="max")),
    "onnxruntime": Recipe("ONNX Runtime's `quantize_static`", None),
}


def quantize_with_onnxruntime(
    graph: onnx.ModelProto, spec: ModelSpec, photos: PhotoSet, float_layers: list[str]
) -> onnx.ModelProto:
    """The same graph, photos and INT8 layers as without a search, in the form that TensorRT takes.

    Ranges come from its default calibrator, MinMax. Its others keep every activation of every photo in memory.
    """
    # Imported late, so that calibration.sessions has turned its telemetry off.
    from onnxruntime.quantization import QuantType, quantize_static

    network = Network(graph)
    batches = ({network.input: letterbox(photo.pixels(), spec)[None]} for photo in photos.calibration)

    class Reader:
        def get_next(self) -> object:
            return next(batches, None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=float_layers,
            per_channel=True,
            activation_type=QuantType.QInt8,
            weight_type=QuantType.QInt8,
            extra_options={
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": ["Conv"],
            },
        )
        return onnx.load(target)
