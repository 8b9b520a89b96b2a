"""How well an engine's detections agree with the float model's. It needs no labels."""

from collections.abc import Sequence

import numpy as np

from trtserve.calibration.loss.estimate import CHECK_OPTIONS as CHECK_OPTIONS
from trtserve.calibration.loss.estimate import SAME_OBJECT_IOU, SIZES, Departure
from trtserve.calibration.loss.weights import BOX_POINTS, SCORE_POINTS
from trtserve.detection.boxes.overlap import box_areas, class_ious
from trtserve.detection.errors import InvalidError
from trtserve.detection.results import Detections, Floats, Options
from trtserve.detection.spec import Record
from trtserve.detection.truth.scoring import Truth, score

DEFAULT_MAX_LOSS = 1.0
"""In mAP50-95 points."""
SERVING_CONF = Options().conf

_WORST_CLASSES = 5
_FEW_OBJECTS = 5
_ENOUGH_OBJECTS = 10
_VANISHED_RECALL = 0.25
_MOST_CLASS_LOSS = 5
_CHANCE = 100
"""Divided by a class's objects, this is more points than chance has added to the estimate for one class."""


class NothingFoundError(InvalidError):
    """The float model detects nothing, so there is nothing to compare."""


class GroupAgreement(Record):
    """Agreement on one class, or on one size of object."""

    name: str
    objects: int
    recall: float
    score_drift: float
    map50_95: float
    loss: float | None = None
    """Of a class: the estimate for it alone."""


class ShapeAgreement(Record):
    """Agreement on what a task gives beside its boxes."""

    name: str
    """Masks, keypoints or oriented boxes."""
    measure: str
    """IoU or OKS."""
    similarity: float
    """That measure's mean, over the objects whose boxes the engine finds."""
    loss: float
    """The estimated loss of the task's own mAP50-95, in points."""
    box_loss: float


class Agreement(Record):
    """An object is a box to which the float model gives more than 0.25."""

    loss: float
    """The estimated loss of true mAP50-95, in points. The limit applies to it. A task's is the worse of its two."""
    map50_95: float
    """From 0 to 1, with the float model's objects as the truth. It falls much faster than true mAP."""
    recall: float
    """The share of objects that the engine also reports at 0.25."""
    precision: float
    """The share of the engine's boxes at 0.25 that are objects."""
    score_drift: float
    """The mean of the engine's score less the float model's, over matched boxes."""
    mean_iou: float
    photos: int
    objects: int
    worst_classes: tuple[GroupAgreement, ...]
    sizes: tuple[GroupAgreement, ...]
    unseen_classes: tuple[str, ...]
    """The float model found none of these in the photos, so nothing is known about them."""
    twins: int = 0
    """The engine's boxes at 0.25 that repeat a better one, beyond as many as the float model has."""
    mean_score: float | None = None
    """Of the objects."""
    collapsed_classes: tuple[GroupAgreement, ...] = ()
    shapes: ShapeAgreement | None = None


def measure_agreement(
    reference: Sequence[Detections], found: Sequence[Detections], labels: Sequence[str], markup: float = 1.0
) -> Agreement:
    """Compares an engine's detections with the float model's, both made with `CHECK_OPTIONS`, photo by photo."""
    rows = np.concatenate([detections.rows for detections in reference])
    is_object = rows[:, 4] > SERVING_CONF
    if not is_object.any():
        raise NothingFoundError(
            f"The float model finds nothing in {len(reference)} photos, so the layout or the photos are probably "
            "wrong. See what `trtserve inspect` says, and use photos of what the model was trained to find."
        )
    matches = np.concatenate([_match(a.rows, b.rows) for a, b in zip(reference, found, strict=True)])
    objects = rows[is_object]
    (scores, ious) = matches[is_object].T
    truths = [Truth(d.boxes[d.scores > SERVING_CONF], d.class_ids[d.scores > SERVING_CONF]) for d in reference]
    accuracy = score(found, truths) if any(len(d.rows) for d in found) else None

    def part(name: str, members: np.ndarray, map50_95: float, loss: float | None = None) -> GroupAgreement:
        matched = members & (ious > 0)
        return GroupAgreement(
            name=name,
            objects=int(members.sum()),
            recall=float((scores[members] > SERVING_CONF).mean()),
            score_drift=float((scores - objects[:, 4])[matched].mean()) if matched.any() else 0.0,
            map50_95=map50_95,
            loss=loss,
        )

    seen = set(objects[:, 5].astype(int).tolist())
    departure = Departure(reference, found, markup)
    classes = [
        part(labels[c], objects[:, 5] == c, accuracy.by_class[c] if accuracy else 0, _class_loss(departure, c))
        for c in sorted(seen)
    ]
    areas = box_areas(objects)
    by_size = {name: (areas >= low) & (areas < high) for name, (low, high) in SIZES.items()}
    whole = part("all", np.ones(len(objects), bool), accuracy.map50_95 if accuracy else 0)
    reported = sum(int((d.scores > SERVING_CONF).sum()) for d in found)
    # One lost box of a rare class says little, so each class starts with one box that agrees.
    worst_first = sorted(classes, key=lambda c: (c.map50_95 * c.objects + 1) / (c.objects + 1))
    return Agreement(
        loss=departure.loss(),
        map50_95=whole.map50_95,
        recall=whole.recall,
        precision=whole.recall * whole.objects / reported if reported else 0,
        score_drift=whole.score_drift,
        mean_iou=float(ious[ious > 0].mean()) if ious.any() else 0,
        photos=len(reference),
        objects=len(objects),
        worst_classes=tuple(worst_first[:_WORST_CLASSES]),
        sizes=tuple(
            part(name, members, accuracy.by_size.get(name, 0) if accuracy else 0)
            for name, members in by_size.items()
            if members.any()
        ),
        unseen_classes=tuple(label for index, label in enumerate(labels) if index not in seen),
        twins=departure.added_twins(SERVING_CONF),
        mean_score=float(objects[:, 4].mean()),
        collapsed_classes=tuple(part for part in classes if _has_collapsed(part, len(classes))),
        shapes=_shape_agreement(departure, is_object),
    )


def squared_errors(reference: Sequence[Detections], found: Sequence[Detections]) -> tuple[float, float]:
    """The estimate's two parts, scores with twins and boxes, in units of `SCORE_POINTS` and `BOX_POINTS`."""
    in_scores, in_boxes = Departure(reference, found).errors().points()
    return in_scores / SCORE_POINTS, in_boxes / BOX_POINTS


def _shape_agreement(departure: Departure, is_object: np.ndarray) -> ShapeAgreement | None:
    if departure.task is None:
        return None
    similarities = departure.similarities[is_object & ~np.isnan(departure.similarities)]
    return ShapeAgreement(
        name=departure.task.shapes,
        measure=departure.task.similarity_name,
        similarity=float(similarities.mean()) if len(similarities) else 0,
        loss=departure.errors(shapes=True).loss(),
        box_loss=departure.errors().loss(),
    )


def _class_loss(departure: Departure, class_id: int) -> float:
    """Among a class's few boxes, one that NMS took from a far cell would decide the figure. So those are left out."""
    return max(departure.errors(class_id, shapes=shapes)._replace(far_shift=0).loss() for shapes in (False, True))


def _has_collapsed(part: GroupAgreement, classes: int) -> bool:
    """The estimate counts objects, while mAP counts classes alike. So a rare class could be ruined within the limit."""
    if part.objects < _FEW_OBJECTS or part.loss is None:
        return False
    bearable = min(classes * DEFAULT_MAX_LOSS, _MOST_CLASS_LOSS)
    if part.recall < _VANISHED_RECALL:
        return part.objects >= _ENOUGH_OBJECTS or part.loss > bearable
    return part.loss > bearable + _CHANCE / part.objects


def _match(reference: Floats, found: Floats) -> Floats:
    """For each reference row, the score and IoU of the found box that it takes; zeros if none."""
    matches = np.zeros((len(reference), 2), np.float32)
    ious = class_ious(reference, found)
    for index, row in enumerate(ious):
        if row.max(initial=0) >= SAME_OBJECT_IOU:
            best = row.argmax()
            matches[index] = found[best, 4], row[best]
            ious[:, best] = 0
    return matches
