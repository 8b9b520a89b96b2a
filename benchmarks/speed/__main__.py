"""python -m benchmarks.speed MODEL.onnx IMAGES --store STORE [--stock PLAN] [--output FOLDER]

The store holds an active engine built from MODEL, a YOLOv8 at 640 x 640. On a GPU, --stock is that model as a plain
FP16 plan with a batch profile of 1 to 32; without it the peers run the ONNX on the CPU.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.speed import servers
from benchmarks.speed.load import Workload, measure, saved_again, workload_of
from benchmarks.speed.stages import time_stages
from benchmarks.speed.tables import tables
from trtserve.calibration.dataset.photos import image_files
from trtserve.detection.cores import usable_cores
from trtserve.engines.pipeline.plans import ensure_plan
from trtserve.engines.runtime.backends import open_backend, select_backend
from trtserve.engines.store import Store

PARTS = ("trtserve", "inputs", "peers", "bare")
CLIENTS = (1, 8, 64, 256)
_OTHER_FORMS = {"1080p JPEG": ((1920, 1080), "jpg"), "12 MP JPEG": ((4000, 3000), "jpg"), "PNG": (None, "png")}

Record = Callable[[str, Any], None]


def main() -> None:
    arguments = _arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"cores": usable_cores()}

    def record(table: str, row: Any) -> None:
        """Saves after every row, so that a run that is cut short keeps what it measured."""
        print(row, file=sys.stderr)
        results.setdefault(table, []).append(asdict(row))
        (arguments.output / "speed.json").write_text(json.dumps(results, indent=1))

    workload = workload_of(arguments.model, sorted(image_files(arguments.images)))
    for part in arguments.parts:
        {"trtserve": _trtserve, "inputs": _inputs, "peers": _peers, "bare": _bare}[part](arguments, workload, record)
    (arguments.output / "speed.md").write_text(text := tables(results))
    print(text)
    if "servers" in results:
        from benchmarks.speed.plot import draw

        draw(results, arguments.output / "speed.png")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--name", help="of the model in the store (default: the file's stem)")
    parser.add_argument("--stock", type=Path)
    parser.add_argument("--output", type=Path, default=Path())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=int, default=3, help="per point")
    parser.add_argument("--sustain", type=int, default=20, help="seconds for trtserve at 64 clients and more")
    cores = usable_cores()
    counts = sorted({max(1, cores // 2), max(cores - 2, min(cores, 2))})
    parser.add_argument("--peer-workers", nargs="+", type=int, default=counts, help="each peer is taken at its best")
    parser.add_argument("--torch-python", help="a Python that has torchvision, to time its NMS")
    arguments = parser.parse_args()
    arguments.name = arguments.name or arguments.model.stem
    return arguments


def _trtserve(arguments: argparse.Namespace, workload: Workload, record: Record) -> None:
    with servers.trtserve("trtserve", arguments.store, arguments.name, workload.files[0]) as server:
        for clients in CLIENTS:
            seconds = arguments.sustain if clients >= 64 else arguments.seconds
            record("servers", measure(server, workload, clients, seconds))
        for clients in CLIENTS[-2:]:
            record("stages", time_stages(server, workload.files, clients, arguments.seconds))


def _inputs(arguments: argparse.Namespace, workload: Workload, record: Record) -> None:
    where = (arguments.store, arguments.name, workload.files[0])
    with tempfile.TemporaryDirectory() as folder, servers.trtserve("trtserve", *where) as server:
        for name, (size, suffix) in _OTHER_FORMS.items():
            files = saved_again(workload.files[:16], Path(folder), size, suffix)
            point = measure(server, Workload(files, workload.expected), 64, arguments.seconds)
            kilobytes = sum(file.stat().st_size for file in files) / len(files) / 1000
            record("inputs", replace(point, server=f"{name}, {kilobytes:,.0f} KB"))
    with servers.trtserve("JPEG decoded on the CPU", *where, TRTSERVE_JPEG="cpu") as server:
        record("inputs", measure(server, workload, 64, arguments.seconds))


def _peers(arguments: argparse.Namespace, workload: Workload, record: Record) -> None:
    model = arguments.stock or arguments.model
    for name in ("FastAPI", "Mosec"):
        for workers in arguments.peer_workers:
            with servers.peer(name, workers, model, workload.files[0]) as server:
                for clients in CLIENTS:
                    record("servers", measure(server, workload, clients, arguments.seconds))


def _bare(arguments: argparse.Namespace, workload: Workload, record: Record) -> None:
    store = Store(arguments.store)
    active = store.resolve(arguments.name)
    if select_backend("auto").name == "cpu":
        from benchmarks.speed.bare_cpu import time_onnx_runtime

        record("bare_cpu", time_onnx_runtime(arguments.model, workload.files, arguments.sustain))
        return
    from benchmarks.speed.bare import time_plan
    from benchmarks.speed.kernels import time_kernels

    # The model's other engines in the store stand for the other precisions.
    engines = {each.precision: each for each in (*store.engines(), active) if each.name == active.name}
    with closing(open_backend("tensorrt", lanes=1)) as backend:
        plans = {precision: ensure_plan(store, backend, manifest) for precision, manifest in engines.items()}
    if arguments.stock:
        record("bare", time_plan("stock fp16", arguments.stock.read_bytes()))
    for precision, plan in plans.items():
        record("bare", time_plan(f"trtserve {precision}", plan))
    for row in time_kernels(plans[active.precision], active.spec, workload.files, arguments.torch_python):
        record("kernels", row)


if __name__ == "__main__":
    main()
