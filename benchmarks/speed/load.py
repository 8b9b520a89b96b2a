"""Loads a server with wrk, and meanwhile checks some of its answers and watches what it uses."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import numpy as np
import psutil
from PIL import Image

from benchmarks.speed import wrk
from benchmarks.speed.servers import Server, gpu_memory_used, post
from trtserve.calibration.graph.sessions import Session
from trtserve.detection.image.pictures import picture_from_file
from trtserve.detection.results import Detections, Options
from trtserve.detection.truth.scoring import Truth, score
from trtserve.engines.graph.inspection import inspect_model
from trtserve.engines.graph.loading import load_model
from trtserve.engines.runtime.cpu import CpuEngine

LEAST_AGREEMENT = 0.9
"""A point whose sampled answers score a lower mAP50 against the float model's confident boxes does not count."""

_CHECKED_FILES = 24


@dataclass(frozen=True, slots=True)
class Workload:
    files: Sequence[Path]
    expected: Sequence[tuple[bytes, Truth]]


@dataclass(frozen=True, slots=True)
class Point:
    server: str
    clients: int
    seconds: float
    images_per_second: float
    p50_ms: float
    p99_ms: float
    errors: int
    agreement: float
    cores: float
    host_mb: float
    gpu_mb: float


def workload_of(model: Path, files: Sequence[Path]) -> Workload:
    """The files to post, with what the untouched model finds in the first few. Those with objects are asked first."""
    inspection = inspect_model(load_model(model))
    engine = CpuEngine(Session(inspection.reference), inspection.spec)
    with_objects: list[tuple[bytes, Truth]] = []
    empty: list[tuple[bytes, Truth]] = []
    for path in files:
        picture = picture_from_file(data := path.read_bytes(), inspection.spec, keep_jpeg=False)
        (found,) = engine.detect([picture], [Options(conf=0.4)]).results
        assert isinstance(found, Detections)
        (with_objects if len(found.rows) else empty).append((data, Truth(found.boxes, found.class_ids)))
        if with_objects and len(with_objects) + len(empty) >= _CHECKED_FILES:
            break
    if not with_objects:
        raise SystemExit(f"{model.name} finds nothing in these photos, so no server's answers could be checked.")
    return Workload(files, with_objects + empty)


def saved_again(files: Sequence[Path], folder: Path, size: tuple[int, int] | None, suffix: str) -> list[Path]:
    paths = [folder / f"{index}.{suffix}" for index in range(len(files))]
    for file, path in zip(files, paths, strict=True):
        with Image.open(file) as image:
            image.resize(size or image.size).save(path, quality=90)
    return paths


def measure(server: Server, workload: Workload, clients: int, seconds: int) -> Point:
    """A lone client's answers are checked after its run, since a second client would change its latency."""
    processes = [server.process, *server.process.children(recursive=True)]
    started, used, answers = time.monotonic(), _cpu_seconds(processes), []
    with wrk.start(server.url, workload.files, clients, seconds) as load:
        for data, truth in cycle(workload.expected):
            time.sleep(0.05)
            if load.poll() is not None:
                break
            if clients > 1:
                # A server whose queue is full refuses this client too. wrk counts refusals.
                with suppress(HTTPError):
                    answers.append((_ask(server, data), truth))
        summary = wrk.summary(load)
    cores = (_cpu_seconds(processes) - used) / (time.monotonic() - started)
    if not answers:
        answers = [(_ask(server, data), truth) for data, truth in workload.expected]
    return Point(
        server=server.name,
        clients=clients,
        seconds=summary["seconds"],
        images_per_second=(summary["requests"] - summary["errors"]) / summary["seconds"],
        p50_ms=summary["p50_ms"],
        p99_ms=summary["p99_ms"],
        errors=summary["errors"],
        agreement=score([found for found, _ in answers], [truth for _, truth in answers]).map50,
        cores=cores,
        host_mb=sum(process.memory_full_info().pss for process in processes) / 1e6,
        gpu_mb=(gpu_memory_used() - server.gpu_memory_before) / 1e6,
    )


def detections_in(result: Mapping[str, Any]) -> Detections:
    """Reads one of a reply's `results`."""
    rows = [[*each["box"], each["score"], each["class_id"]] for each in result["detections"]]
    return Detections(np.array(rows, np.float32).reshape(-1, 6))


def _ask(server: Server, data: bytes) -> Detections:
    return detections_in(json.loads(post(server.url, data))["results"][0])


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))
