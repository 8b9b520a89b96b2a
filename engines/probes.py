"""A few known images kept with each engine. They show in milliseconds whether it still sees what it saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import simplejpeg

from detection.errors import TrtserveError
from detection.pictures import Picture, picture_from_file
from detection.results import Detections, Floats, Options
from detection.spec import ModelSpec
from engines.manifest import Manifest, Probe
from engines.runtime.protocol import Backend, Engine
from engines.store import Store

_COUNT = 4
_OPTIONS = Options(conf=0.05, max_det=100)
_CONFIDENT = 0.4
# Wide enough for another card's rounding and JPEG decoder. A broken plan misses by far more.
_SCORE_SLACK = 0.2
_SAME_BOX = 0.5
_SHARE_FOUND = 0.75


@dataclass(frozen=True, slots=True)
class KnownImages:
    """An engine's probes, read once and ready to run again and again."""

    pictures: Sequence[Picture]
    expected: Sequence[Floats]

    def fault(self, engine: Engine) -> str | None:
        """Runs them, and says what is wrong with the answers, if anything."""
        wanted = matched = 0
        for expected, found in zip(self.expected, _detect(engine, self.pictures), strict=True):
            if isinstance(found, TrtserveError):
                return f"A known image could not be run: {found}"
            was, now = expected[:, 4].max(initial=0), found.scores.max(initial=0)
            if not abs(was - now) <= _SCORE_SLACK:
                return f"The best score in a known image is {now:.2f}, and was {was:.2f} when the engine was checked."
            confident = expected[expected[:, 4] >= _CONFIDENT]
            wanted += len(confident)
            matched += sum(_is_among(row, found.rows) for row in confident)
        if matched < math.floor(_SHARE_FOUND * wanted + 0.5):
            return f"It finds {matched} of the {wanted} objects in its known images."
        return None


def known_images(store: Store, manifest: Manifest, backend: Backend) -> KnownImages:
    """Reads an engine's probes."""
    files = [store.read(manifest.id, probe.file) for probe in manifest.probes]
    return KnownImages(
        [picture_from_file(data, manifest.spec, keep_jpeg=backend.decodes_jpeg) for data in files],
        [np.array(probe.rows, np.float32).reshape(-1, 6) for probe in manifest.probes],
    )


def best_probes(found: Sequence[Detections]) -> list[int]:
    """Indices of the images with the most confident detections."""
    strength = [-float(detections.scores[:8].sum()) for detections in found]
    return sorted(range(len(found)), key=strength.__getitem__)[:_COUNT]


def make_probes(
    photos: Sequence[bytes], spec: ModelSpec, engine: Engine, backend: Backend
) -> tuple[tuple[Probe, ...], dict[str, bytes]]:
    """Probes of these photos, and their files: JPEGs no larger than the model's input, without metadata."""
    small = [picture_from_file(photo, spec, keep_jpeg=False).pixels() for photo in photos]
    files = {f"probes/{n}.jpg": simplejpeg.encode_jpeg(pixels, quality=90) for n, pixels in enumerate(small)}
    pictures = [picture_from_file(data, spec, keep_jpeg=backend.decodes_jpeg) for data in files.values()]
    probes = []
    for file, found in zip(files, _detect(engine, pictures), strict=True):
        if isinstance(found, TrtserveError):
            raise found
        probes.append(Probe(file=file, rows=found.rows.astype(float).round(3).tolist()))
    return tuple(probes), files


def _detect(engine: Engine, pictures: Sequence[Picture]) -> list[Detections | TrtserveError]:
    batches = (pictures[start : start + engine.max_batch] for start in range(0, len(pictures), engine.max_batch))
    return [found for batch in batches for found in engine.detect(batch, [_OPTIONS] * len(batch)).results]


def _is_among(row: Floats, rows: Floats) -> bool:
    rows = rows[(rows[:, 5] == row[5]) & (np.abs(rows[:, 4] - row[4]) <= _SCORE_SLACK)]
    shared = (np.minimum(rows[:, 2:4], row[2:4]) - np.maximum(rows[:, :2], row[:2])).clip(0).prod(axis=1)
    areas = (rows[:, 2:4] - rows[:, :2]).prod(axis=1) + (row[2:4] - row[:2]).prod()
    return bool((shared >= _SAME_BOX * (areas - shared)).any())
