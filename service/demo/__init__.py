"""The demo: synthetic street scenes, and a small detector that was trained on them and knows nothing else."""

from pathlib import Path

DETECTOR: Path = Path(__file__).with_name("detector.onnx")
LABELS: tuple[str, ...] = ("person", "car", "bus", "traffic light", "stop sign")
