"""An ONNX file and photos in, a checked engine in the store out."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from trtserve.calibration.dataset.photos import Folders, PhotoReport, as_folders
from trtserve.calibration.loss.estimate import markup_for
from trtserve.calibration.quantize import RANGES_DONE, Quantized, keep_quantized, quantize
from trtserve.calibration.report import QuantizationSettings
from trtserve.detection.errors import InvalidError
from trtserve.detection.image.decoding import decode_image
from trtserve.detection.image.fingerprint import Fingerprint, take_fingerprint, traits_of
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.results import Detections
from trtserve.engines.check import gate
from trtserve.engines.check.baseline import float_detections
from trtserve.engines.check.batches import batch_verdict
from trtserve.engines.check.conventions import better_convention
from trtserve.engines.check.dataset import CheckDataset
from trtserve.engines.check.diffing import Run
from trtserve.engines.check.probes import make_probes
from trtserve.engines.graph.loading import load_model
from trtserve.engines.graph.overflow import OVERFLOW_PHOTOS, find_overflows, with_overflows
from trtserve.engines.graph.rewrite import PROOF_IMAGES, Rewritten, rewrite
from trtserve.engines.pipeline.inputs import BuildInputs, read_inputs
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.pipeline.plans import ensure_plan, plan_options
from trtserve.engines.pipeline.progress import Listener, Tracker
from trtserve.engines.pipeline.rehearsal import Rehearsal
from trtserve.engines.pipeline.replacing import compare_with_live, guard_refusal
from trtserve.engines.pipeline.rival import Stored, better_of, rival_of
from trtserve.engines.report import Report, read_report
from trtserve.engines.report.alignment import misaligned_convolutions
from trtserve.engines.report.latency import measure_latency
from trtserve.engines.report.page import render_page
from trtserve.engines.runtime.local import LocalDetector, read_image
from trtserve.engines.runtime.protocol import Backend
from trtserve.engines.store import GRAPH, REPORT, REPORT_PAGE, SOURCE, Store
from trtserve.engines.store.durable import explained
from trtserve.engines.store.manifest import Manifest, format_of
from trtserve.engines.store.names import checksum, name_from_stem


@dataclass(frozen=True, slots=True)
class Built:
    """`manifest.verdict` says whether the engine passed. `reused` means that the store already had it."""

    name: str
    manifest: Manifest
    reused: bool
    activated: bool
    report: Report
    """The stored report, but with this build's name, options, photos, notes and comparison with the live engine."""
    inputs: BuildInputs | None = None
    refusal: str | None = None
    """Why the model's guard lets no build activate this engine."""


def build_engine(
    store: Store,
    backend: Backend,
    model: Path,
    options: BuildOptions,
    photos: Folders | None = None,
    annotations: Path | None = None,
    listener: Listener | None = None,
    *,
    external_data: bool = False,
    source_name: str | None = None,
    at_start: bool = False,
) -> Built:
    """Builds, checks and stores an engine, and activates it if it passes, no guard refuses and `options.activate`.

    A rejected engine is stored too, for its report. Only `external_data` lets the model read files beside it.
    `source_name` is what the user calls the file, if `model` is a copy. `at_start` is for `serve MODEL`.
    """
    tracker = Tracker(listener)
    tracker.begin("inspect")
    name = options.name or name_from_stem(model.stem)
    source = load_model(model, external_data=external_data)
    inputs = read_inputs(name, source, options, as_folders(photos) or None, annotations, backend, tracker)
    ensure = partial(_ensure_engine, store, backend, source_name or model.name)
    if rival := rival_of(inputs, backend):
        stored = better_of(inputs, rival, tracker, ensure, _started_with(store, name) if at_start else None)
    else:
        stored = ensure(inputs, tracker)
    inputs, tracker, report, reused = stored.inputs, stored.tracker, stored.report, stored.reused
    manifest = store.manifest(inputs.id)
    if reused:
        # A restart with the same engine as the last one replaces nothing, and should not keep its clients waiting.
        restart = at_start and _started_with(store, name) == manifest.id
        replaces = manifest.verdict.passed and not restart
        replacement = compare_with_live(store, backend, inputs, tracker, manifest) if replaces else None
        current = {"name": name, "options": options, "photos": _photo_report(inputs), "notes": tuple(tracker.notes)}
        report = report.model_copy(update=current | {"replacement": replacement})
    refusal = guard_refusal(store, name, report.replacement)
    if options.activate and manifest.verdict.passed and refusal is None:
        store.activate(name, manifest.id)
    tracker.finish()
    served = store.models().get(name)
    return Built(name, manifest, reused, served is not None and served.engine == manifest.id, report, inputs, refusal)


def _started_with(store: Store, name: str) -> str | None:
    model = store.models().get(name)
    return None if model is None else model.started_with


def _ensure_engine(store: Store, backend: Backend, source_name: str, inputs: BuildInputs, tracker: Tracker) -> Stored:
    # Replicas that start together with the same command wait here, and then find the first one's engine.
    with store.lock(f"build-{inputs.id}"), explained(store.root):
        store.sweep_caches()
        reused = store.is_sound(inputs.id)
        if reused:
            manifest = store.manifest(inputs.id)
            tracker.note(
                f"Engine {inputs.id} was built from the same inputs, so calibration and the build are skipped. "
                "Its measurements and its stored report are those of that first build."
            )
            if manifest.verdict.passed:
                tracker.begin("build")
                ensure_plan(store, backend, manifest, tracker.advance)
        else:
            manifest = _build(inputs, store, backend, tracker, source_name)
        return Stored(inputs, tracker, read_report(store, manifest.id), reused)


def _build(inputs: BuildInputs, store: Store, backend: Backend, tracker: Tracker, source_name: str) -> Manifest:
    """The pipeline, from an inspected model to a stored engine."""
    inspection = inputs.inspection
    dataset = inputs.dataset
    options = inputs.options
    precision = inputs.precision
    _check_feeding(inputs, tracker)
    baseline = float_detections(
        store, inspection.reference, inspection.spec, dataset.files, dataset.options, tracker.part(0.3, 1)
    )
    gate.require_fair(dataset, baseline, inspection.spec.labels)

    tracker.begin("rewrite")
    samples = [letterbox(decode_image(read_image(file)), inspection.spec) for file in dataset.files[:PROOF_IMAGES]]
    rewritten = rewrite(inspection, np.stack(samples))
    spec = rewritten.spec.in_int8() if precision == "int8" else rewritten.spec
    max_batch = options.max_batch if rewritten.batchable else 1
    tracker.note(*rewritten.notes)

    overflows = _overflows(rewritten, dataset, tracker) if spec.head.has_queries and precision != "fp32" else []
    compiling = plan_options(store, backend, precision, max_batch, options.optimization_level)
    with Rehearsal(backend, rewritten.graph, spec, compiling) as rehearsal:
        quantized = _quantize(inputs, rewritten, overflows, store, tracker, rehearsal) if precision == "int8" else None
        tracker.begin("build")
        rehearsal.wait(tracker.part(0, 0.3))
    graph, quantization = (quantized.graph, quantized.report) if quantized else (rewritten.graph, None)
    graph = with_overflows(graph, overflows) if overflows else graph
    plan = backend.compile(graph, spec, compiling, tracker.advance)
    tracker.note(*plan.concessions.notes())
    if quantization is not None:
        quantization = quantization.with_float_layers(plan.concessions.float_layers, "no kernel")

    tracker.begin("check")
    with closing(backend.load(plan.data, spec)) as engine:
        detector = LocalDetector(engine, spec, backend.decodes_jpeg)
        found = detector.all(dataset.files, dataset.options, tracker.part(0, 0.8))
        probes, probe_files = make_probes(detector, dataset.files, found)
        rejection = batch_verdict(engine, spec, probe_files.values())
        latency = measure_latency(detector, dataset.files)
    markup = markup_for(spec.head)
    check = gate.measure(
        dataset, baseline, found, spec.labels, inputs.max_loss, prequantized=inspection.quantized, markup=markup
    )
    verdict = gate.judge(check, baseline, found, gate.remedy_for(options, precision, calibrated=inputs.calibrating))
    verdict = rejection or verdict
    fingerprint = _fingerprint(dataset, found)
    run = Run(inputs.id, precision, spec, found, latency)
    replacement = compare_with_live(store, backend, inputs, tracker, run) if verdict.passed else None

    tracker.begin("store")
    manifest = Manifest(
        format=format_of(spec),
        id=inputs.id,
        name=inputs.name,
        source_name=source_name.encode(errors="replace").decode(),
        created=datetime.now(UTC).replace(microsecond=0),
        spec=spec,
        precision=precision,
        backend=backend.name,
        target=backend.target,
        max_batch=max_batch,
        optimization_level=options.optimization_level,
        verdict=verdict,
        probes=probes,
        fingerprint=fingerprint,
    )
    report = Report(
        **manifest.model_dump(include={"name", "created", "precision", "backend", "max_batch", "verdict"}),
        **spec.model_dump(include={"layout", "height", "width", "labels"}),
        task=spec.task,
        engine=inputs.id,
        device=backend.description,
        source_sha256=checksum(inputs.source),
        plan_bytes=len(plan.data),
        options=options,
        check=check,
        photos=_photo_report(inputs),
        quantization=quantization,
        fusion=plan.fusion,
        concessions=plan.concessions,
        misaligned=misaligned_convolutions(graph, quantization),
        latency=latency,
        seconds=tracker.seconds(),
        notes=tuple(tracker.notes),
        replacement=replacement,
    )
    files = {
        SOURCE: inputs.source,
        GRAPH: graph.SerializeToString(),
        REPORT: report.model_dump_json(indent=1).encode(),
        REPORT_PAGE: render_page(report).encode(),
    }
    return store.add_engine(manifest, files | probe_files, {backend.target: plan.data})


def _check_feeding(inputs: BuildInputs, tracker: Tracker) -> None:
    """The check cannot see wrong preprocessing, since the engine and the float model share it."""
    if inputs.dataset.synthetic:
        return
    advice = better_convention(inputs.inspection, inputs.options.normalisation, inputs.dataset.files)
    if advice is None:
        return
    if not inputs.options.sets_preprocessing:
        order = "bgr" if inputs.inspection.spec.preprocessing.bgr else "rgb"
        raise InvalidError(f"{advice} To build it as it is all the same, give --channels {order}.")
    tracker.note(f"The preprocessing that you asked for is used, but may be wrong. {advice}")


def _overflows(rewritten: Rewritten, dataset: CheckDataset, tracker: Tracker) -> list[str]:
    images = (letterbox(decode_image(read_image(file)), rewritten.spec) for file in dataset.files[:OVERFLOW_PHOTOS])
    nodes = find_overflows(rewritten.graph, images)
    if nodes:
        tracker.note(f"{len(nodes)} nodes have values too large for FP16, and stay in FP32. The first is {nodes[0]}.")
    return nodes


def _quantize(
    inputs: BuildInputs,
    rewritten: Rewritten,
    overflows: Sequence[str],
    store: Store,
    tracker: Tracker,
    rehearsal: Rehearsal,
) -> Quantized:
    if not inputs.calibrating or inputs.photos is None:
        tracker.begin("quantize")
        tracker.note(
            "The model has its own Q/DQ nodes, which are kept as they are. The engine is checked against this file, "
            "so what they have cost it already is not measured."
        )
        return keep_quantized(rewritten.graph)
    tracker.begin("calibrate")
    options = inputs.options
    too_large = [node.name for node in rewritten.graph.graph.node if node.op_type == "Conv" and node.name in overflows]
    settings = QuantizationSettings(
        method=options.range_method,
        search=options.search,
        keep_float=(*options.keep_float, *too_large),
        max_loss=inputs.max_loss,
    )

    def progress(fraction: float) -> None:
        if fraction <= RANGES_DONE:
            # A calibration that the store has already never gets here.
            rehearsal.start()
            tracker.advance(fraction / RANGES_DONE)
        else:
            tracker.begin("quantize")
            tracker.advance((fraction - RANGES_DONE) / (1 - RANGES_DONE))

    quantized = quantize(rewritten.graph, rewritten.spec, inputs.photos, settings, store.ranges, progress)
    tracker.begin("quantize")
    if quantized.report.cached:
        tracker.note("Calibration is skipped: the store has its result for these weights and photos.")
    tracker.note(f"{quantized.report.int8_share:.1%} of the multiply-adds are in INT8.")
    return quantized


def _photo_report(inputs: BuildInputs) -> PhotoReport | None:
    """With annotations the check has photos of its own choice, and without calibration they are all held out."""
    if inputs.photos is None:
        return None
    check = len(inputs.dataset.files)
    held_out = inputs.dataset.held_out
    return inputs.photos.report.model_copy(update={"check": check, "held_out": held_out, "overlap": held_out < check})


def _fingerprint(dataset: CheckDataset, found: Sequence[Detections]) -> Fingerprint | None:
    pixels = (decode_image(read_image(file)) for file in dataset.files)
    return None if dataset.synthetic else take_fingerprint(list(map(traits_of, pixels, found)))
