"""Starts real `trtserve` servers on free ports.

with Server(store.root, workers=2, api_key="key") as server:
    server.detect(jpeg, conf=0.5).json()
    server.admin.get("/admin/engines")
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from trtserve.service.demo import DETECTOR

BACKEND = os.environ.get("TRTSERVE_TEST_BACKEND", "cpu")
TOKEN = "test-admin-token"
_ROOT = Path(__file__).parents[1]


def wait_until(condition, seconds=60, interval=0.02):
    """The condition's first true value. The default is long because a busy machine is slow, not because tests are."""
    last_moment = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < last_moment, f"still false after {seconds} s: {condition}"
        time.sleep(interval)
    return value


class Server:
    """`arguments` follow the command. `settings` become TRTSERVE_* variables; None leaves one unset."""

    def __init__(self, store, *arguments, command="serve", wait=True, prefix=(), **settings):
        self.store, self._wait = Path(store), wait
        self._folder = tempfile.TemporaryDirectory(prefix="ts")
        self.temporary = Path(self._folder.name) / "tmp"
        self.temporary.mkdir()
        self._output = Path(self._folder.name) / "output"
        settings = {"store": store, "backend": "cpu", "port": 0, "admin_token": TOKEN, "drain_delay": 0} | settings
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("TRTSERVE_")}
        self._environment["TRTSERVE_JPEG"] = os.environ.get("TRTSERVE_JPEG", "auto")
        self._environment |= {
            f"TRTSERVE_{key.upper()}": str(value) for key, value in settings.items() if value is not None
        }
        self._environment["TMPDIR"] = str(self.temporary)
        self._command = [*prefix, sys.executable, "-m", "trtserve", command, *map(str, arguments)]
        self.http = self.admin = None

    def __enter__(self):
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                self._command, cwd=_ROOT, env=self._environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            self.url = self.wait_for_output(r"Listening on (\S+)")[1]
            # The server speaks plain HTTP, and loading the certificates would take a tenth of a second per client.
            options = {"base_url": self.url, "timeout": 120, "trust_env": False, "verify": False}
            self.http = httpx.Client(**options, limits=httpx.Limits(max_connections=None))
            self.admin = httpx.Client(**options, headers={"Authorization": f"Bearer {TOKEN}"})
            if self._wait:
                self.wait_for_output("Ready at")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for client in filter(None, (self.http, self.admin)):
            client.close()
        try:
            self.stop()
        finally:
            self.process.kill()
            self.process.wait()
            print(self.output()[-20_000:], file=sys.stderr)
            self._folder.cleanup()

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    @contextmanager
    def stopped(self):
        """An outage, after which it is ready again at the same address."""
        self.http.close()
        self.admin.close()
        self.stop()
        try:
            yield
        finally:
            self._environment["TRTSERVE_PORT"] = self.url.rpartition(":")[2]
            self.__enter__()

    def output(self):
        """All that it has printed and logged."""
        return self._output.read_text(errors="replace")

    def wait_for_output(self, pattern, seconds=300):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not ended, f"The server exited with {self.process.returncode}:\n{self.output()}"
            return match

        return wait_until(found, seconds)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200
        return False

    def detect(self, image, model="demo", headers=None, **query):
        return self.http.post(f"/v1/models/{model}/detect", content=image, params=query, headers=headers)

    def children(self, role=""):
        """Its live processes whose role starts so: worker, runner or build."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                command = child.cmdline()
                if "trtserve.service.ipc.child" in command and command[-1].startswith(role):
                    found.append(child)
        return found

    def memory(self):
        """Bytes in all its processes, with shared pages counted once."""
        return sum(process.memory_full_info().pss for process in (psutil.Process(self.process.pid), *self.children()))

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels. Other processes' counts arrive within 0.25 s."""
        # Tests poll this, and parsing the whole page each time would keep a core busy.
        lines = [line for line in self.http.get("/metrics").text.split("\n") if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def wait_for_metrics(self):
        """Waits until every process has published what it has counted so far."""
        paths = list(self.temporary.glob("trtserve-*/*.json"))
        # A publication touches its file twice, and the one under way may have read the counts already.
        for _ in range(4):
            seen = {path: path.stat().st_mtime_ns for path in paths}
            wait_until(lambda seen=seen: all(path.stat().st_mtime_ns != seen[path] for path in paths))

    def post_build(self, onnx=DETECTOR, **fields):
        """`onnx` is a path or bytes."""
        data = onnx if isinstance(onnx, bytes) else Path(onnx).read_bytes()
        return self.admin.post("/admin/builds", files={"onnx": ("model.onnx", data)}, data=fields)

    def finished_build(self, build_id):
        """Waits for a build's last state, and returns its record."""

        def finished():
            job = self.admin.get(f"/admin/builds/{build_id}").json()
            return job if job["state"] not in ("queued", "running") else None

        return wait_until(finished, 300, 0.1)

    def build(self, onnx=DETECTOR, **fields):
        """Posts a build and waits for it."""
        reply = self.post_build(onnx, **fields)
        assert reply.status_code == 202, reply.text
        return self.finished_build(reply.json()["id"])


@contextmanager
def frozen(*processes):
    """Stops processes for a while. With the runner frozen, a test can fill the queue exactly as it likes."""
    for process in processes:
        process.suspend()
    try:
        # Until one thread has had a core to take the signal, the others go on working.
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def has_ended(process):
    """A container's first process may leave orphans unreaped."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
