import pytest

from tests.compilable import compilable
from trtserve.engines.pipeline.rehearsal import stand_in


def layers(graph):
    return [(node.op_type, node.input, node.output) for node in graph.graph.node]


@pytest.mark.parametrize("name", ["yolov8", "yolov5", "yolox", "yolo11"])
def test_the_stand_in_has_the_calibrated_graphs_layers(name, tmp_path):
    """Otherwise the timing cache would hold nothing that the real build asks for."""
    calibrated, _ = compilable(name, "int8", tmp_path)
    assert layers(stand_in(*compilable(name, "fp32", None))) == layers(calibrated)
