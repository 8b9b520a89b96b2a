"""Starts and stops the servers that are measured, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin

import psutil
import pynvml
from prometheus_client.parser import text_string_to_metric_families

from trtserve.detection.cores import usable_cores
from trtserve.detection.spec import ModelSpec

_START_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    url: str
    process: psutil.Process
    gpu_memory_before: int

    def metrics(self) -> dict[tuple[str, str], float]:
        """trtserve's samples by name and stage ("" for none), summed over their other labels. A missing one is 0."""
        with urllib.request.urlopen(urljoin(self.url, "/metrics"), timeout=120) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for family in families:
            for sample in family.samples:
                totals[sample.name, sample.labels.get("stage", "")] += sample.value
        return totals


def trtserve(name: str, store: Path, model: str, photo: Path, **settings: str) -> AbstractContextManager[Server]:
    """Default settings, but for these variables."""
    return on_machine(name, store, model, photo, None, None, settings)


@contextmanager
def on_machine(
    name: str,
    store: Path,
    model: str,
    photo: Path,
    cores: int | None,
    checkout: Path | None,
    settings: Mapping[str, str],
) -> Iterator[Server]:
    """With `cores`, the server gets so many and its clients the others. `checkout` is as in `program_of`."""
    port = _free_port()
    module, variables = program_of(checkout)
    command = [module, "serve", "--store", str(store), "--port", port]
    url = f"http://127.0.0.1:{port}/v1/models/{model}/detect"
    every = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        with on_cores(every[:cores]):
            server = stack.enter_context(_running(name, command, url, photo, {**variables, **settings}))
        with on_cores(every[cores:] or every):
            yield server


def program_of(checkout: Path | None) -> tuple[str, dict[str, str]]:
    """The module and variables that run trtserve, or a checkout of release 0.1."""
    if checkout is None:
        return "trtserve", {}
    path = os.pathsep.join(filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")]))
    return "service", {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


@contextmanager
def on_cores(cores: Iterable[int]) -> Iterator[None]:
    """Processes that are started meanwhile stay on them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def peer(
    name: str, workers: int, model: Path, photo: Path, spec: ModelSpec | None = None
) -> AbstractContextManager[Server]:
    """`name` is FastAPI or Mosec. Without a `spec`, the model is a detector at 640 x 640."""
    port = _free_port()
    commands = {
        "FastAPI": f"uvicorn benchmarks.peers.fastapi_server:app --workers {workers} --log-level warning",
        "Mosec": "benchmarks.peers.mosec_server --address 127.0.0.1 --timeout 30000 --log-level error",
    }
    threads = max(1, usable_cores() // workers)
    settings = {"PEER_MODEL": str(model), "PEER_WORKERS": str(workers), "PEER_THREADS": str(threads)}
    if spec:
        settings |= {"PEER_TASK": spec.task, "PEER_SIDE": str(spec.width)}
    command = [*commands[name].split(), "--port", port]
    return _running(f"{name}, {workers} workers", command, f"http://127.0.0.1:{port}/inference", photo, settings)


def post(url: str, data: bytes) -> bytes:
    with urllib.request.urlopen(url, data, timeout=60) as reply:
        return bytes(reply.read())


def gpu_memory_used() -> int:
    """Bytes in use on the first card, or 0 without one."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0
    return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used)


@contextmanager
def _running(name: str, module: list[str], url: str, photo: Path, settings: dict[str, str]) -> Iterator[Server]:
    before = gpu_memory_used()
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | settings
    with subprocess.Popen(
        [sys.executable, "-m", *module], env=environment, stdout=sys.stderr, start_new_session=True
    ) as process:
        try:
            server = Server(name, url, psutil.Process(process.pid), before)
            _await_answer(process, url, photo.read_bytes())
            _await_idle(server.process)
            yield server
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # Until they are gone, their GPU memory would count as in use before the next server.
            psutil.wait_procs(family, 10)


def _await_answer(process: "subprocess.Popen[bytes]", url: str, data: bytes) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            post(url, data)
            return
        time.sleep(0.2)
    raise SystemExit(f"{url} never answered.")


def _await_idle(parent: psutil.Process) -> None:
    """One worker answers while others still load."""
    used = -1.0
    for _ in range(2 * _START_SECONDS):
        before, used = used, sum(sum(child.cpu_times()[:2]) for child in parent.children(recursive=True))
        if used - before < 0.1:
            return
        time.sleep(0.5)


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
