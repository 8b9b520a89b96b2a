import numpy as np
import pytest

from calibration.agreement import CHECK_OPTIONS, DEFAULT_MAX_LOSS
from detection.results import Detections
from engines import gate
from engines.exam import Exam

PHOTOS = 40
ROWS = np.array([[10, 10, 60, 80, 0.9, 0], [100, 20, 180, 90, 0.7, 1], [30, 100, 90, 190, 0.6, 1]], np.float32)


def verdict_on(rows, max_loss=DEFAULT_MAX_LOSS, **exam):
    exam = Exam([b""] * PHOTOS, CHECK_OPTIONS, "key", **{"held_out": PHOTOS} | exam)
    baseline, found = [Detections(ROWS)] * PHOTOS, [Detections(np.float32(rows))] * PHOTOS
    return gate.judge(gate.measure(exam, baseline, found, ("cat", "dog"), max_loss), baseline, found, "Try this.")


def test_the_same_answers_pass():
    verdict = verdict_on(ROWS)
    assert verdict.passed and verdict.loss == pytest.approx(0, abs=0.01)
    assert "40 held-out photos" in verdict.message


def test_overlap_with_calibration_is_stated():
    assert "30 of which overlap with calibration" in verdict_on(ROWS, held_out=10).message


@pytest.mark.parametrize("rows", [ROWS[:0], ROWS[:1], ROWS + np.array([15, 0, 15, 0, 0, 0])], ids=str)
def test_lost_or_moved_boxes_are_rejected_with_the_remedy(rows):
    verdict = verdict_on(rows)
    assert not verdict.passed and verdict.message.endswith("Try this.")


def test_the_same_boxes_with_lower_scores_are_rejected_unless_the_limit_is_raised():
    faded = ROWS - np.array([0, 0, 0, 0, 0.12, 0])
    assert not verdict_on(faded).passed
    assert "thresholds would stop working" in verdict_on(faded).message
    assert verdict_on(faded, max_loss=100).passed


def test_a_blind_engine_is_rejected_on_drawn_images_too():
    assert verdict_on(ROWS, synthetic=True).passed
    assert not verdict_on(ROWS[:0], synthetic=True).passed
