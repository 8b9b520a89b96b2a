"""The loss of mAP50-95 that errors in scores, boxes and shapes cause, estimated without labels.

The check and the search both use this, so that what the search accepts is what the check passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trtserve.detection.boxes.overlap import class_ious
from trtserve.detection.results import Detections, Floats, Options
from trtserve.detection.spec import Head
from trtserve.detection.tasks import Task, task_of

LOWEST_SCORE = 0.05
"""Boxes under this are left out, and the others count by their score."""
CHECK_OPTIONS = Options(conf=LOWEST_SCORE, iou=0.7, max_det=300)
"""Both sides run with these. Scores far under the serving threshold tell a box that faded from one that vanished."""
SAME_OBJECT_IOU = 0.5
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
"""COCO's ranges of area."""

_TIGHTNESS = 4
"""A confident box is tight, so the same shift costs it much more: by this power of its score."""
_SMALL_SHIFT = 0.05
"""In 1 - IoU. The box of the next cell, which NMS may as well keep, differs by about this."""
_WELL_SEEN = 8
"""The sum of scores from which a class's own median is steady."""


class Errors(NamedTuple):
    """The ways in which answers depart from the float model's, each relative to the sum of that model's scores."""

    scores: float
    """Squared changes of score, with lost and invented boxes. Any change of their order is in here."""
    twins: float
    """Further boxes on an object, beyond the float model's own. Each counts by the share of boxes that it outranks."""
    typical_shift: float
    """The squared median of 1 - IoU in each size of box. A few boxes that NMS took from another cell leave it alone."""
    far_shift: float
    """The mean square of what 1 - IoU has beyond `_SMALL_SHIFT`. This sees a minority of boxes that moved far."""

    def points(self, prices: "Errors | None" = None) -> tuple[float, float]:
        """What the scores and the twins cost, and what the boxes cost by the dearer of their two measures."""
        scores, twins, *shifts = np.multiply(self, prices or PRICES).tolist()
        return scores + twins, max(shifts)

    def loss(self, prices: "Errors | None" = None) -> float:
        return min(sum(self.points(prices)), 100.0)


PRICES = Errors(scores=53, twins=11, typical_shift=1610, far_shift=2000)
"""In points. `python -m benchmarks.accuracy.prices` fits them."""
_DETR_MARKUP = 2.5
"""A DETR's many faint boxes swell the sum of scores, so its errors look smaller. The same program measures this."""


def markup_for(head: Head) -> float:
    """The factor by which this head's errors cost more than `PRICES` say."""
    return _DETR_MARKUP if head.has_queries else 1.0


@dataclass(frozen=True, slots=True)
class _Side:
    """One side's boxes in all photos. Each is held against the best that covers it on the other side."""

    rows: Floats
    surplus: Floats
    """How far its score is above that box's."""
    shifts: Floats
    is_twin: NDArray[np.bool_]

    @classmethod
    def of(cls, own: Sequence[Detections], other: Sequence[Detections]) -> Self:
        photos = [_compare(ours.rows, theirs.rows) for ours, theirs in zip(own, other, strict=True)]
        return cls(*(np.concatenate(column) for column in zip(*photos, strict=True)))

    def of_class(self, class_id: int) -> "_Side":
        members = self.rows[:, 5] == class_id
        return _Side(self.rows[members], self.surplus[members], self.shifts[members], self.is_twin[members])

    def typical_shift(self) -> float:
        scores = self.rows[:, 4].astype(np.float64)
        weights = scores**_TIGHTNESS
        areas = (self.rows[:, 2:4] - self.rows[:, :2]).prod(axis=1)
        sizes = [members for low, high in SIZES.values() if (members := (areas >= low) & (areas < high)).any()]
        squares = sum(weights[size].sum() * _median(self.shifts[size], weights[size]) ** 2 for size in sizes)
        return float(squares / scores.sum())


class Departure:
    """An engine's detections beside the float model's, photo by photo. The float model must have found something."""

    def __init__(self, reference: Sequence[Detections], found: Sequence[Detections], markup: float = 1.0) -> None:
        self._markup = markup
        self._exact = _Side.of(reference, found)
        self._found = _Side.of(found, reference)
        self.task = task_of(reference[0])
        self.similarities = np.zeros(0, np.float32)
        """For each of the float model's detections, how alike the engine's shape is. NaN where it has no such box."""
        if self.task:
            photos = zip(reference, found, strict=True)
            self.similarities = np.concatenate([_similarities(self.task, *photo) for photo in photos])

    def loss(self) -> float:
        """In points: that of the boxes or that of the task's shapes, whichever is more."""
        return max(self.errors().loss(), self.errors(shapes=True).loss())

    def errors(self, class_id: int | None = None, *, shapes: bool = False) -> Errors:
        """In all classes together, or in one. With `shapes`, the shifts are those of the task's shapes, if any."""
        exact = self._exact
        found = self._found
        if shapes and self.task:
            exact = replace(exact, shifts=np.nan_to_num(self.task.shift(self.similarities)))
        if class_id is not None:
            exact = exact.of_class(class_id)
            found = found.of_class(class_id)
        scores = exact.rows[:, 4].astype(np.float64)
        total = scores.sum() / self._markup
        weights = scores**_TIGHTNESS
        twins = _outranked(found.rows[found.is_twin, 4], scores) - _outranked(scores[exact.is_twin], scores)
        return Errors(
            scores=float((np.square(exact.surplus).sum() + np.square(found.surplus).sum()) / total),
            twins=float(max(twins, 0) / total),
            typical_shift=self._markup * _typical_shift(exact),
            far_shift=float((weights * (exact.shifts - _SMALL_SHIFT).clip(0) ** 2).sum() / total),
        )

    def added_twins(self, above: float) -> int:
        """How many more twins the engine gives than the float model, with a score over `above`."""
        found, exact = (int((side.rows[side.is_twin, 4] > above).sum()) for side in (self._found, self._exact))
        return max(found - exact, 0)


def _typical_shift(exact: _Side) -> float:
    """Over all boxes, or with the classes counted alike, as mAP counts them: the rare ones may be the large ones."""
    overall = exact.typical_shift()
    classes = [exact.of_class(class_id) for class_id in np.unique(exact.rows[:, 5]).tolist()]
    by_class = [side.typical_shift() if side.rows[:, 4].sum() >= _WELL_SEEN else overall for side in classes]
    return max(overall, float(np.mean(by_class)))


def _compare(rows: Floats, others: Floats) -> tuple[NDArray[Any], ...]:
    """The fields of `_Side` for one photo."""
    ious = class_ious(rows, others)
    covers = ious >= SAME_OBJECT_IOU
    surplus = rows[:, 4] - (covers * others[:, 4]).max(axis=1, initial=LOWEST_SCORE)
    shifts = (1 - ious.max(axis=1, initial=0)) * covers.any(axis=1)
    rank = np.argsort(np.argsort(-rows[:, 4], kind="stable"))
    is_twin = ((class_ious(rows, rows) >= SAME_OBJECT_IOU) & (rank[:, None] > rank)).any(axis=1)
    return rows, surplus.clip(0), shifts, np.asarray(is_twin)


def _similarities(task: Task, exact: Detections, found: Detections) -> Floats:
    covers = class_ious(exact.rows, found.rows) >= SAME_OBJECT_IOU
    alike = np.nan_to_num(task.similarity(exact, found)) if task.is_in(found) else np.zeros(covers.shape)
    return np.where(covers.any(axis=1), (alike * covers).max(axis=1, initial=0), np.nan).astype(np.float32)


def _outranked(twins: NDArray[Any], scores: NDArray[np.float64]) -> float:
    """A false box costs precision only for the true ones under it. This sums their share over all `twins`."""
    ordered = np.sort(scores)
    below = (np.cumsum(ordered) - ordered) / ordered.sum()
    return float(np.interp(twins, ordered, below).sum())


def _median(values: Floats, weights: NDArray[np.float64]) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
