"""The images that an engine is checked on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calibration.agreement import CHECK_OPTIONS
from calibration.photos import PhotoSet
from detection.annotations import read_annotations
from detection.errors import InvalidError
from detection.results import Options
from detection.scoring import Truth
from engines.names import content_id
from engines.probes import PROBE_OPTIONS
from engines.running import ImageFile
from engines.synthetic import synthetic_images

_SCORING_CONF = 0.001
_SCORED_PHOTOS = 300
"""Fewer are too noisy to judge by: a true loss of 0.5 points read as 0.1 to 1.0 on sets of 100."""


@dataclass(frozen=True, slots=True)
class Exam:
    """`key` identifies it by content. Both the engine and the float model run `files` with `options`."""

    files: Sequence[ImageFile]
    options: Options
    key: str
    synthetic: bool = False
    held_out: int = 0
    """How many of the files calibration does not see."""
    truths: Sequence[Truth] | None = None
    """Each file's annotated objects, if annotations were given."""
    notes: tuple[str, ...] = ()


def set_exam(photos: PhotoSet | None, annotations: Path | None, labels: Sequence[str], *, calibrating: bool) -> Exam:
    """The held-out photos, as far as there are any; with annotations, labelled ones; with no photos, drawn images."""
    if photos is None:
        if annotations is not None:
            raise InvalidError("Annotations need their photos. Name their folder with --calibration.")
        return Exam(synthetic_images(), PROBE_OPTIONS, "synthetic", synthetic=True)
    chosen, options, key, truths = list(photos.check), CHECK_OPTIONS, photos.key, None
    notes = photos.report.warnings
    if annotations is not None:
        candidates = dict.fromkeys((*photos.check, *photos.calibration[::-1]))
        known = read_annotations(annotations, [photo.path for photo in candidates], labels)
        chosen = [photo for photo in candidates if photo.path in known.photos][:_SCORED_PHOTOS]
        truths = [known.truth(photo.path, *photo.pixels().shape[1::-1]) for photo in chosen]
        key = content_id(photos.key, tuple((photo.digest, known.photos[photo.path].rows) for photo in chosen))
        options, notes = replace(CHECK_OPTIONS, conf=_SCORING_CONF), notes + known.notes
    held_out = len(set(chosen) - set(photos.calibration if calibrating else ()))
    return Exam([photo.path for photo in chosen], options, key, held_out=held_out, truths=truths, notes=notes)
