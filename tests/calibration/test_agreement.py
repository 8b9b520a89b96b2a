import numpy as np
import pytest

from trtserve.calibration.loss.agreement import DEFAULT_MAX_LOSS, NothingFoundError, measure_agreement, squared_errors
from trtserve.detection.results import Detections

LABELS = ("cat", "dog", "never")
NOTHING = Detections(np.zeros((0, 6), np.float32))


def detections(*rows):
    return Detections(np.array(rows, np.float32))


def photos(cat=0.8, dog=0.6, shift=0):
    """A large cat and a small dog in each of ten photos."""
    return [detections([shift, 0, 200 + shift, 200, cat, 0], [300, 300, 320, 320, dog, 1])] * 10


def test_the_same_detections_agree_fully():
    agreement = measure_agreement([*photos(), NOTHING], [*photos(), NOTHING], LABELS)
    assert (agreement.loss, agreement.score_drift) == (0, 0)
    assert (agreement.map50_95, agreement.recall, agreement.precision, agreement.mean_iou) == (1, 1, 1, 1)
    assert (agreement.photos, agreement.objects, agreement.unseen_classes) == (11, 20, ("never",))


def test_a_blind_engine_fails():
    agreement = measure_agreement(photos(), [NOTHING] * 10, LABELS)
    assert agreement.loss > 10 * DEFAULT_MAX_LOSS
    assert (agreement.recall, agreement.map50_95) == (0, 0)


def test_a_blind_float_model_is_blamed_on_the_layout_or_the_photos():
    with pytest.raises(NothingFoundError, match="layout or the photos"):
        measure_agreement(photos(cat=0.1, dog=0.1), photos(), LABELS)


def test_scores_that_sink_together_fail_although_their_order_holds():
    agreement = measure_agreement(photos(), photos(cat=0.6, dog=0.4), LABELS)
    assert agreement.map50_95 == 1
    assert agreement.score_drift == pytest.approx(-0.2)
    assert agreement.loss > DEFAULT_MAX_LOSS


def test_invented_boxes_and_swapped_classes_fail():
    invented = [detections(*found.rows, [500, 0, 600, 90, 0.5, 0]) for found in photos()]
    agreement = measure_agreement(photos(), invented, LABELS)
    assert agreement.loss > DEFAULT_MAX_LOSS and agreement.precision == pytest.approx(2 / 3)
    swapped = [detections(*([*row[:5], 1 - row[5]] for row in found.rows)) for found in photos()]
    assert measure_agreement(photos(), swapped, LABELS).loss > DEFAULT_MAX_LOSS


def test_a_twin_under_every_object_costs_no_map_but_is_counted():
    twins = [detections(*found.rows, [40, 0, 240, 200, 0.5, 0]) for found in photos()]
    agreement = measure_agreement(photos(), twins, LABELS)
    assert (agreement.loss, agreement.twins) == (0, 10)


def test_a_twin_that_outranks_objects_is_a_loss_unless_the_float_model_has_it_too():
    twins = [detections(found.rows[0], [1, 0, 201, 200, 0.79, 0], found.rows[1]) for found in photos()]
    assert measure_agreement(photos(), twins, LABELS).loss > DEFAULT_MAX_LOSS
    assert squared_errors(photos(), twins)[0] > 0
    for found in (twins, photos()):
        agreement = measure_agreement(twins, found, LABELS)
        assert agreement.twins == 0 and agreement.loss < DEFAULT_MAX_LOSS / 10


def test_a_shift_costs_a_confident_box_more():
    sure, unsure = (measure_agreement(photos(cat), photos(cat, shift=8), LABELS).loss for cat in (0.95, 0.5))
    assert unsure < DEFAULT_MAX_LOSS and sure > 8 * unsure > 2 * DEFAULT_MAX_LOSS


def test_the_worst_class_and_size_are_named():
    without_dogs = [Detections(found.rows[:1]) for found in photos()]
    agreement = measure_agreement(photos(), without_dogs, LABELS)
    assert [(part.name, part.recall) for part in agreement.worst_classes] == [("dog", 0), ("cat", 1)]
    assert {part.name: part.map50_95 for part in agreement.sizes} == {"small": 0, "large": 1}


def test_one_class_and_boxes_without_area():
    reference = [detections([0, 0, 50, 50, 0.9, 0], [10, 0, 30, 0, 0.4, 0])]
    agreement = measure_agreement(reference, reference, ["only"])
    assert (agreement.loss, agreement.recall, agreement.unseen_classes) == (0, 1, ())


def test_a_markup_raises_the_loss_of_the_whole_and_of_each_class():
    plain, marked = (measure_agreement(photos(), photos(cat=0.85), LABELS, markup) for markup in (1, 2.5))
    assert marked.loss == pytest.approx(2.5 * plain.loss) and plain.loss > 0
    assert [part.loss for part in marked.worst_classes] == pytest.approx([2.5 * p.loss for p in plain.worst_classes])
