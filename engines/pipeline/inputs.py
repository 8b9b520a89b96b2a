"""Reads and checks everything that decides an engine, before any slow work, and derives the engine's id from it."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from trtserve.calibration.dataset.photos import MIN_PHOTOS, Folders, PhotoSet, scan_photos
from trtserve.calibration.loss.agreement import DEFAULT_MAX_LOSS
from trtserve.detection.errors import InvalidError
from trtserve.detection.keys import spec_key
from trtserve.engines.check.dataset import HOW_TO_GIVE_PHOTOS, CheckDataset, choose_check_dataset
from trtserve.engines.graph.inspection import Inspection
from trtserve.engines.pipeline.feeding import inspect_as_fed
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.pipeline.progress import Tracker
from trtserve.engines.runtime.protocol import Backend, BackendName, Precision
from trtserve.engines.store.names import checksum, content_id

_RECIPE = 2
"""Part of every engine's id. Raise it when the same inputs should no longer be answered with a stored engine."""


@dataclass(frozen=True, slots=True)
class BuildInputs:
    """`precision` and `max_loss` are those of `options`, with the defaults filled in."""

    id: str
    name: str
    source: bytes
    inspection: Inspection
    options: BuildOptions
    precision: Precision
    max_loss: float
    photos: PhotoSet | None
    calibrating: bool
    dataset: CheckDataset


def read_inputs(
    name: str,
    model: onnx.ModelProto,
    options: BuildOptions,
    folder: Folders | None,
    annotations: Path | None,
    backend: Backend,
    tracker: Tracker,
) -> BuildInputs:
    """Inspects the model and chooses the photos. Raises `InvalidError` if they cannot give an engine."""
    source, inspection = inspect_as_fed(model, options)
    tracker.note(*inspection.notes)
    precision = _precision(options.precision, inspection.quantized, folder is not None, backend)
    calibrating = precision == "int8" and not inspection.quantized
    photos = None
    if folder is not None:
        photos = scan_photos(folder, minimum=MIN_PHOTOS if calibrating else 1, progress=tracker.part(0, 0.3))
    dataset = choose_check_dataset(
        photos, annotations, inspection.spec.labels, calibrating=calibrating, extra=inspection.spec.head.extra
    )
    tracker.note(*dataset.notes)
    if options.keep_float and not calibrating:
        tracker.note("--keep-float has no effect, since this build does not calibrate.")
    if options.max_loss is not None and dataset.synthetic:
        tracker.note("--max-loss has no effect, since without --calibration no loss is measured.")
    max_loss = DEFAULT_MAX_LOSS if options.max_loss is None else options.max_loss
    inputs = BuildInputs(
        id="",
        name=name,
        source=source,
        inspection=inspection,
        options=options,
        precision=precision,
        max_loss=max_loss,
        photos=photos,
        calibrating=calibrating,
        dataset=dataset,
    )
    return replace(inputs, id=engine_id(inputs, backend.target, _RECIPE))


def in_fp16(inputs: BuildInputs, target: str) -> BuildInputs:
    """The same model and check photos, without calibration."""
    dataset = replace(inputs.dataset, held_out=len(inputs.dataset.files))
    floating = replace(inputs, precision="fp16", calibrating=False, dataset=dataset)
    return replace(floating, id=engine_id(floating, target, _RECIPE))


def engine_id(inputs: BuildInputs, target: str, recipe: int) -> str:
    """Stores hold these ids. So a new option may enter only where it differs from what builds did without it."""
    options = inputs.options
    return content_id(
        recipe,
        checksum(inputs.source),
        spec_key(inputs.inspection.spec),
        inputs.dataset.key,
        (target, inputs.precision, options.max_batch, options.optimization_level, inputs.max_loss),
        (options.range_method, options.search, options.keep_float) if inputs.calibrating else None,
    )


def recipes_since(first: int) -> range:
    """The recipes from `first` to this version's."""
    return range(first, _RECIPE + 1)


def default_precision(quantized: bool, has_photos: bool, backend: BackendName) -> Precision:
    """The precision of a build that asks for none."""
    if quantized or has_photos:
        return "int8"
    return "fp32" if backend == "cpu" else "fp16"


def _precision(asked: Precision | None, quantized: bool, has_photos: bool, backend: Backend) -> Precision:
    if quantized and asked not in (None, "int8"):
        raise InvalidError(f"The model has Q/DQ nodes, so it builds only as int8. For {asked}, give its float export.")
    if asked == "int8" and not (quantized or has_photos):
        raise InvalidError(f"int8 needs at least {MIN_PHOTOS} photos to calibrate on. {HOW_TO_GIVE_PHOTOS}")
    if asked == "fp16" and backend.name == "cpu":
        raise InvalidError("The cpu back end has no fp16. Use --precision fp32 or int8, or build on a GPU.")
    return asked or default_precision(quantized, has_photos, backend.name)
