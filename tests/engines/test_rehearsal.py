import signal
import threading
import time
from types import SimpleNamespace

import pytest

from tests.compilable import compilable
from trtserve.engines.pipeline.rehearsal import Rehearsal, stand_in
from trtserve.engines.runtime.protocol import PlanOptions


def layers(graph):
    return [(node.op_type, node.input, node.output) for node in graph.graph.node]


@pytest.mark.parametrize("name", ["yolov8", "yolov5", "yolox", "yolo11"])
def test_the_stand_in_has_the_calibrated_graphs_layers(name, tmp_path):
    """Otherwise the timing cache would hold nothing that the real build asks for."""
    calibrated, _ = compilable(name, "int8", tmp_path)
    assert layers(stand_in(*compilable(name, "fp32", None))) == layers(calibrated)


def test_ctrl_c_while_waiting_does_not_leave_the_thread_in_the_builder(request):
    # A test run that was started in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    waiting, finished = threading.Event(), threading.Event()

    def interrupted_compile(*_):
        waiting.wait()
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        finished.set()

    backend = SimpleNamespace(name="tensorrt", compile=interrupted_compile)
    rehearsal = Rehearsal(backend, *compilable("yolov8", "fp32", None), PlanOptions("int8", 1, 0))
    with pytest.raises(KeyboardInterrupt), rehearsal:
        rehearsal.start()
        rehearsal.wait(lambda _: waiting.set())
    assert finished.is_set()
