"""python -m benchmarks.speed.releases MODEL.onnx IMAGES --store STORE --baseline CHECKOUT [--calibration PHOTOS]

Runs this checkout beside one of release 0.1 on one store, at everyday loads and as smaller machines would run them.
With --calibration it also times each one's first INT8 build. It prints a line of JSON for each case.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed import servers
from benchmarks.speed.load import Point, Workload, measure, saved_again, workload_of
from trtserve.calibration.dataset.photos import image_files

_FEW_CORES = 4
_SIZES = {"1080p": (1920, 1080), "12 MP": (4000, 3000)}


@dataclass(frozen=True, slots=True)
class Machine:
    """Each load is a kind of photo and a number of clients. Without `baseline` settings, 0.1 has no such case."""

    loads: tuple[tuple[str, int], ...]
    settings: Mapping[str, str] = field(default_factory=dict)
    baseline: Mapping[str, str] | None = field(default_factory=dict)
    cores: int | None = None


_NO_ENGINES = Machine((("given", 256),), {"TRTSERVE_JPEG": "cuda"}, {"TRTSERVE_HARDWARE_JPEG": "false"})
MACHINES = {
    "default": Machine((("given", 1), ("given", 8), ("given", 64), ("given", 256), ("12 MP", 64))),
    "no-jpeg-engines": _NO_ENGINES,
    "few-cores": replace(_NO_ENGINES, loads=(("given", 256), ("1080p", 64)), cores=_FEW_CORES),
    "capped": Machine((("given", 256),), {"TRTSERVE_MAX_GPU_BYTES": "1500000000"}, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--machines", nargs="*", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--seconds", type=int, default=3, help="per case")
    given = parser.parse_args()

    workload = workload_of(given.model, sorted(image_files(given.images)))
    with TemporaryDirectory() as folder:
        workloads = {"given": workload}
        for kind, size in _SIZES.items():
            (resized := Path(folder, kind)).mkdir()
            workloads[kind] = Workload(saved_again(workload.files[:16], resized, size, "jpg"), workload.expected)
        for name in given.machines:
            _compare(given, name, workloads)
    if given.calibration:
        now, before = _first_build(given, None), _first_build(given, given.baseline)
        print(json.dumps({"case": "first build", "seconds": now, "baseline": before, "ratio": now / before}))


def _compare(given: argparse.Namespace, name: str, workloads: Mapping[str, Workload]) -> None:
    machine = MACHINES[name]

    def points(checkout: Path | None, settings: Mapping[str, str]) -> list[Point]:
        where = (given.store, given.model.stem, workloads["given"].files[0])
        with servers.on_machine(name, *where, machine.cores, checkout, settings) as server:
            return [measure(server, workloads[kind], clients, given.seconds) for kind, clients in machine.loads]

    now = points(None, machine.settings)
    before = [] if machine.baseline is None else points(given.baseline, machine.baseline)
    for index, (kind, _) in enumerate(machine.loads):
        row = {"photos": kind} | asdict(now[index])
        if before:
            ratio = now[index].images_per_second / before[index].images_per_second
            row |= {"ratio": ratio, "baseline": asdict(before[index])}
        print(json.dumps(row), flush=True)


def _first_build(given: argparse.Namespace, checkout: Path | None) -> float:
    module, variables = servers.program_of(checkout)
    with TemporaryDirectory() as store, servers.on_cores(sorted(os.sched_getaffinity(0))[:_FEW_CORES]):
        build = ["build", given.model, "--calibration", given.calibration, "--precision", "int8", "--store", store]
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", module, *build], env=os.environ | variables, stdout=sys.stderr, check=True
        )
        return time.monotonic() - started


if __name__ == "__main__":
    main()
