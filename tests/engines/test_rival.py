"""When a DETR's FP16 engine is kept in place of its INT8 one. tests/gpu builds both."""

import pytest

from trtserve.engines.pipeline.progress import Tracker
from trtserve.engines.pipeline.rival import why_fp16
from trtserve.engines.report import read_report


@pytest.fixture
def report(demo_store):
    stored = read_report(demo_store, demo_store.resolve("demo").id)

    def make(milliseconds, passed=True):
        latency = stored.latency[-1].model_copy(update={"inference": milliseconds})
        verdict = stored.verdict.model_copy(update={"passed": passed, "message": "Its evidence."})
        return stored.model_copy(update={"latency": (*stored.latency[:-1], latency), "verdict": verdict})

    return make


def test_int8_is_kept_where_it_is_clearly_faster(report):
    assert why_fp16(report(1.8), report(2)) is None


@pytest.mark.parametrize("milliseconds", [1.95, 2.2])
def test_a_small_gain_or_none_is_not_worth_int8(report, milliseconds):
    assert f"takes 2.00 ms, against {milliseconds:.2f}" in why_fp16(report(milliseconds), report(2))


def test_no_speed_makes_up_for_a_rejection(report):
    assert why_fp16(report(1, passed=False), report(2)).endswith("is rejected. Its evidence.")
    assert why_fp16(report(3), report(2, passed=False)) is None


def test_the_second_engine_never_moves_the_bar_back():
    steps = []
    tracker = Tracker(steps.append)
    tracker.begin("store")
    again = tracker.encore()
    again.begin("build")
    again.note("Built.")
    tracker.finish()
    assert [step.overall for step in steps] == [0.99, 0.99, 0.99, 1]
    assert (steps[2].stage, again.notes, tracker.notes) == ("build", ["Built."], [])
