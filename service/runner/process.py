"""A runner from start to end."""

import gc
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from trtserve.detection.errors import TrtserveError
from trtserve.engines.runtime.backends import open_backend
from trtserve.engines.store import Store
from trtserve.service.ipc.instance import ChildConfig, RunnerArguments
from trtserve.service.metrics.exchange import PUBLISH_SECONDS, Publisher
from trtserve.service.runner.batcher import Batcher
from trtserve.service.runner.engine_manager import EngineManager
from trtserve.service.runner.lanes import run_lane
from trtserve.service.runner.watchdog import Watchdog, give_up

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_GREETING_SECONDS = 5


def main(config: ChildConfig) -> None:
    """Serves until SIGTERM, and then until the workers have drained: systemd signals them all at once."""
    instance = config.instance
    index = config.arguments_as(RunnerArguments).index
    settings = instance.settings
    os.nice(instance.niceness)
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    publisher = Publisher(instance.folder, config.role)
    try:
        store = Store(settings.store)
        device = index % instance.devices
        backend = open_backend(instance.backend, device, settings.lanes, settings.jpeg_decoder, settings.max_gpu_bytes)
    except TrtserveError as error:
        give_up(str(error))
    _log.info("Opened %s.", backend.description, extra={"lanes": backend.lanes, "hardware_jpeg": backend.decodes_jpeg})

    batcher = Batcher(backend)
    watchdog = Watchdog(settings.hang_timeout)
    manager = EngineManager(store, backend, batcher, watchdog, settings, instance.folder / f"candidates-{index}")
    manager.update()
    # A full collection of the libraries' objects would stop every lane for tens of milliseconds.
    gc.freeze()
    path = instance.runner_socket(index)
    path.unlink(missing_ok=True)
    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    _start("accept", lambda: _accept(listener, batcher))
    _start("engines", lambda: _follow_store(manager))
    for lane in range(backend.lanes):
        _start(f"lane-{lane}", lambda: run_lane(batcher, watchdog, config.instance.busy_poll))

    last_moment = float("inf")
    while not stopping.is_set() or (batcher.peers and time.monotonic() < last_moment):
        if stopping.is_set():
            last_moment = min(last_moment, time.monotonic() + settings.drain_delay + settings.drain_timeout)
        watchdog.inspect()
        publisher.publish()
        time.sleep(PUBLISH_SECONDS)


def _start(name: str, work: Callable[[], None]) -> None:
    """The runner is of no use without any one of its threads."""

    def run() -> None:
        try:
            work()
        except BaseException:
            _log.exception("The %s thread failed.", name)
        give_up("A thread has ended.")

    threading.Thread(target=run, name=name, daemon=True).start()


def _accept(listener: socket.socket, batcher: Batcher) -> None:
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_GREETING_SECONDS)
        try:
            batcher.admit(connection)
        except OSError:
            connection.close()


def _follow_store(manager: EngineManager) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        manager.update()
