"""Decides whether an engine is accurate enough to serve, by comparing it with the user's untouched model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trtserve.calibration.loss.agreement import (
    CHECK_OPTIONS,
    DEFAULT_MAX_LOSS,
    Agreement,
    GroupAgreement,
    measure_agreement,
)
from trtserve.detection.errors import InvalidError
from trtserve.detection.results import Detections
from trtserve.detection.spec import Record
from trtserve.engines.check.accuracy import TrueAccuracy as TrueAccuracy
from trtserve.engines.check.accuracy import accuracies, true_accuracy
from trtserve.engines.check.dataset import CheckDataset
from trtserve.engines.check.probes import gross_difference
from trtserve.engines.check.shapes import shape_difference
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.store.manifest import Verdict

_MAX_DRIFT = 0.05
"""mAP cannot see scores that all sink together, yet that breaks every threshold. A higher --max-loss raises this."""
_LEAST_MAP50 = 0.05
"""Under this the annotations are not of these photos, and an engine that found nothing would lose nothing."""
_FEW_OBJECTS = 100
_FEW_ANNOTATED = 100
"""On fewer photos than this, true mAP can stand still or rise by chance, so the estimate has to pass too."""
_MAX_TWINS = 0.05
"""Of the objects. A twin with a low score costs little mAP, yet whoever counts objects counts it."""
_LEAST_IOU = 0.85
_LEAST_FITTED_SCORE = 0.4
"""The estimate was fitted to models whose objects score well above this. It takes an unsure box's shift lightly."""
_ESTIMATE_SPREAD = 1.5
"""In its trials, the true loss has been up to about this many times the estimate."""
_CLASSES_NAMED = 3
_UNMEASURED = "The file came with Q/DQ nodes, and its quantization loss was not measured."


class Check(Record):
    """The evidence behind a verdict. On `synthetic` images there is no `agreement`."""

    images: int
    held_out: int
    synthetic: bool
    max_loss: float
    agreement: Agreement | None = None
    accuracy: TrueAccuracy | None = None
    prequantized: bool = False
    """The file came with Q/DQ nodes, so its own quantized graph stands where the float model would."""

    @property
    def reference(self) -> str:
        """What the engine was compared with, in words."""
        return "the file's own quantized graph" if self.prequantized else "the float model"


@dataclass(frozen=True, slots=True)
class _Loss:
    """One measure of the loss: as a number, in words, and what it rests on."""

    points: float
    amount: str
    basis: str


def require_fair(dataset: CheckDataset, baseline: Sequence[Detections], labels: Sequence[str]) -> None:
    """Refuses, before any slow work, photos or annotations that could not tell a good engine from a blind one."""
    if not dataset.synthetic:
        measure_agreement(_confident(baseline), _confident(baseline), labels)
    if dataset.truths and (map50 := min(part.map50 for part in accuracies(baseline, dataset.truths))) < _LEAST_MAP50:
        raise InvalidError(
            f"The model itself scores only {100 * map50:.1f} mAP50 against these annotations, so they "
            "cannot judge an engine. Check that their classes and photos are the right ones, or leave them out."
        )


def measure(
    dataset: CheckDataset,
    baseline: Sequence[Detections],
    found: Sequence[Detections],
    labels: Sequence[str],
    max_loss: float,
    *,
    prequantized: bool = False,
    markup: float = 1.0,
) -> Check:
    """Compares the engine's results with the float model's, and both with the annotations if there are any."""
    agreement = None
    if not dataset.synthetic:
        agreement = measure_agreement(_confident(baseline), _confident(found), labels, markup)
    return Check(
        images=len(dataset.files),
        held_out=dataset.held_out,
        synthetic=dataset.synthetic,
        max_loss=max_loss,
        agreement=agreement,
        accuracy=true_accuracy(dataset.truths, baseline, found) if dataset.truths else None,
        prequantized=prequantized,
    )


def judge(check: Check, baseline: Sequence[Detections], found: Sequence[Detections], remedy: str) -> Verdict:
    """Passes or rejects, in words that give the evidence. `remedy` ends a rejection."""
    agreement = check.agreement
    if agreement is None:
        return _judge_synthetic(check, baseline, found, remedy)
    loss, *others = _losses(check, agreement)
    leeway = max(1, check.max_loss / DEFAULT_MAX_LOSS)
    faults = list(_faults(agreement, leeway))
    # Whoever raises the limit has accepted a loss, and it may fall on one class.
    passed = loss.points <= check.max_loss and not faults and (leeway > 1 or not agreement.collapsed_classes)
    sentences = [
        f"It loses {loss.amount} against {check.reference} (limit {check.max_loss:g}), on {_photos(check)}.",
        *(f"{other.basis} it loses {other.amount}." for other in others),
        f"It finds {agreement.recall:.1%} of the {agreement.objects} objects that {check.reference} finds, "
        f"and their scores move by {agreement.score_drift:+.3f} on average.",
        *_shape_figures(agreement),
        *faults,
        *map(_collapse, agreement.collapsed_classes[:_CLASSES_NAMED]),
        *_doubts(check, agreement),
    ]
    if check.prequantized:
        sentences.insert(0, _UNMEASURED)
    if not passed:
        worst = ", ".join(part.name for part in agreement.worst_classes[:_CLASSES_NAMED])
        sentences += [f"Worst classes: {worst}.", remedy]
    return Verdict(passed=passed, message=" ".join(sentences), loss=None if check.prequantized else loss.points)


def remedy_for(options: BuildOptions, precision: str, *, calibrated: bool) -> str:
    """What to try after a rejection, most promising first."""
    steps = []
    if calibrated:
        if options.range_method != "mse":
            steps.append("--range-method mse")
        if not options.search:
            steps.append("--search")
        steps += ["--keep-float for the layers that `trtserve compare` names", "--precision fp16"]
    elif precision == "int8":
        steps.append("the float export of this model with --calibration")
    elif precision == "fp16":
        steps.append("--precision fp32")
    else:
        steps.append("`trtserve compare` to find the layer that differs")
    return f"Try {', or '.join(steps)}."


def _faults(agreement: Agreement, leeway: float) -> Iterator[str]:
    """What rejects an engine whatever its loss of mAP, which does not show these in full."""
    if abs(agreement.score_drift) > _MAX_DRIFT * leeway:
        yield f"That is past the limit of {_MAX_DRIFT * leeway:.2g}, so thresholds would stop working."
    # Which of two boxes NMS keeps varies by chance, so a few more twins mean nothing.
    if agreement.twins > _MAX_TWINS * leeway * agreement.objects + agreement.objects**0.5 / 2:
        yield f"It gives {agreement.twins} more boxes that only repeat a better one."
    if agreement.recall and 1 - agreement.mean_iou > (1 - _LEAST_IOU) * leeway:
        yield f"Its boxes have moved: their mean IoU with the expected ones is {agreement.mean_iou:.2f}."
    if (shapes := agreement.shapes) and agreement.recall and 1 - shapes.similarity > (1 - _LEAST_IOU) * leeway:
        yield f"Its {shapes.name} are not the expected ones."


def _shape_figures(agreement: Agreement) -> Iterator[str]:
    if shapes := agreement.shapes:
        yield (
            f"Its {shapes.name} have a mean {shapes.measure} of {shapes.similarity:.3f} with the expected ones, and "
            f"lose an estimated {shapes.loss:.2f} points, beside {shapes.box_loss:.2f} for the upright boxes."
        )


def _collapse(part: GroupAgreement) -> str:
    return (
        f"Of the {part.objects} objects of class {part.name} it finds {part.recall:.0%}, "
        f"and that class loses an estimated {part.loss:.0f} points."
    )


def _doubts(check: Check, agreement: Agreement) -> Iterator[str]:
    """Where the figure should not be trusted."""
    if agreement.objects < _FEW_OBJECTS:
        yield "So few objects make this a rough figure: more photos would firm it up."
    if check.accuracy is not None:
        return
    if (agreement.mean_score or 1) < _LEAST_FITTED_SCORE:
        yield "The model is unsure of most objects, so the estimate may read low: give --annotations to measure it."
    elif agreement.loss <= check.max_loss < _ESTIMATE_SPREAD * agreement.loss:
        yield "So near the limit, the true loss may be over it: give --annotations to measure it."


def _losses(check: Check, agreement: Agreement) -> list[_Loss]:
    """The limit applies to the first."""
    estimate = _Loss(agreement.loss, f"an estimated {agreement.loss:.2f} points of mAP50-95", "Judged without labels")
    if check.accuracy is None:
        return [estimate]
    true = [_true_loss(check.accuracy, "Judged by these few annotations")]
    if agreement.shapes:
        true = [_true_loss(check.accuracy, "Judged by the annotated boxes")]
    if agreement.shapes and check.accuracy.shapes:
        true.append(_true_loss(check.accuracy.shapes, "Judged by the annotations", f" of {agreement.shapes.name}"))
        true.sort(key=lambda loss: -loss.points)
    # Annotations of boxes alone cannot speak for a task's shapes.
    insufficient = check.images < _FEW_ANNOTATED or (agreement.shapes and not check.accuracy.shapes)
    if insufficient and agreement.loss > max(check.max_loss, true[0].points):
        return [estimate, *true]
    return [*true, estimate]


def _true_loss(accuracy: TrueAccuracy, basis: str, of_what: str = "") -> _Loss:
    before, after = 100 * accuracy.float_map50_95, 100 * accuracy.engine_map50_95
    amount = f"{max(before - after, 0):.2f} points of true mAP50-95{of_what} ({before:.2f} to {after:.2f})"
    return _Loss(before - after, amount, basis)


def _judge_synthetic(check: Check, baseline: Sequence[Detections], found: Sequence[Detections], remedy: str) -> Verdict:
    fault = gross_difference([d.rows for d in baseline], [d.rows for d in found])
    fault = fault or shape_difference(baseline, found)
    if fault is not None:
        return Verdict(passed=False, message=f"It differs from {check.reference} on drawn images. {fault} {remedy}")
    objects = sum(int((detections.scores > 0.25).sum()) for detections in baseline)
    message = (
        f"Accuracy was not measured, as no photos were given. It agrees with {check.reference} on {len(found)} "
        f"drawn images, in which that finds {objects or 'no'} objects. This shows that it runs, and little more: "
        "add --calibration DIR to check it on your photos."
    )
    if check.prequantized:
        message += f" {_UNMEASURED}"
    return Verdict(passed=True, message=message)


def _confident(found: Sequence[Detections]) -> list[Detections]:
    """What `CHECK_OPTIONS` would have given, from a run at a lower threshold."""
    return [detections.take(detections.scores > CHECK_OPTIONS.conf) for detections in found]


def _photos(check: Check) -> str:
    overlap = check.images - check.held_out
    if not overlap:
        return f"{check.images} held-out photos"
    return f"{check.images} photos, {overlap} of which overlap with calibration"
