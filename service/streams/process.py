"""A stream process from start to end. It holds cameras and their trackers, and is one more client of the runners."""

import asyncio
import gc
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import cv2
import uvloop

from trtserve.engines.runtime.protocol import DeviceError
from trtserve.engines.store import Store
from trtserve.service.capture.capturer import Capturer
from trtserve.service.ipc.instance import YIELDING, ChildConfig, Instance
from trtserve.service.metrics.drift import DriftObserver
from trtserve.service.metrics.exchange import PUBLISH_SECONDS, Publisher
from trtserve.service.streams.camera import CameraContext
from trtserve.service.streams.handler import RequestHandler
from trtserve.service.streams.inference import IN_FLIGHT, Inference
from trtserve.service.streams.manager import StreamManager
from trtserve.service.streams.messages import StreamArguments, socket_of
from trtserve.service.streams.metrics import set_gauges
from trtserve.service.streams.registry import CHECKPOINT_SECONDS, Registry
from trtserve.service.streams.sampling import Observers
from trtserve.service.worker.arena import Arena
from trtserve.service.worker.links import Runners
from trtserve.service.worker.sampling import Sampler
from trtserve.service.worker.sources import Sources

_log = logging.getLogger(__name__)
_SCALING_THREADS = 4


def main(config: ChildConfig) -> None:
    """Runs until SIGTERM, and then leaves its streams to the next server."""
    # Frames are scaled side by side already.
    cv2.setNumThreads(0)
    uvloop.new_event_loop().run_until_complete(_run(config))


async def _run(config: ChildConfig) -> None:
    instance = config.instance
    index = config.arguments_as(StreamArguments).index
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    publisher = Publisher(instance.folder, config.role)
    store = Store(instance.settings.store)
    gpu = _decoding_gpu(instance, index)
    # Only the runners of that card can reach its frames.
    sockets = instance.runner_sockets() if gpu is None else instance.runner_sockets()[gpu :: instance.devices]
    # Only the pages in use take memory.
    runners = Runners(sockets, Arena(2 * IN_FLIGHT * 3 * instance.settings.max_stream_pixels))
    connected = asyncio.create_task(runners.stay_connected())
    await runners.meet_those_up()
    inference = Inference(runners, ThreadPoolExecutor(_SCALING_THREADS, "scale"))
    context = CameraContext(instance, inference, _observers(instance, store), gpu)
    manager = StreamManager(Registry(store), index, context)
    await asyncio.start_unix_server(RequestHandler(manager, _background("draw")), socket_of(index, instance))
    # A full collection of the libraries' objects would hold up every camera for tens of milliseconds.
    gc.freeze()
    next_checkpoint = 0.0
    while not stopping.is_set():
        if connected.done():
            connected.result()
        await manager.follow_store()
        if monotonic() >= next_checkpoint:
            next_checkpoint = monotonic() + CHECKPOINT_SECONDS
            await manager.keep_checkpoints()
        set_gauges([camera.status() for camera in manager.cameras.values()])
        await asyncio.to_thread(publisher.publish)
        await asyncio.sleep(PUBLISH_SECONDS)
    await manager.close()
    publisher.publish()


def _decoding_gpu(instance: Instance, index: int) -> int | None:
    if instance.backend == "cpu" or not instance.settings.nvdec:
        return None
    from trtserve.engines.runtime.cuda.surfaces import surfaces_on

    gpu = index % min(instance.runners, instance.devices)
    try:
        surfaces_on(gpu).gpu.sleep_while_waiting()
    except DeviceError as error:
        _log.warning("The CPU decodes this process's cameras. %s", error)
        return None
    return gpu


def _observers(instance: Instance, store: Store) -> Observers:
    settings = instance.settings
    sampler = Sampler(DriftObserver(store, instance.folder), settings.samples_per_second / instance.stream_processes)
    return Observers(Sources(instance.folder, settings.max_sources), sampler, Capturer(store), _background("encode"))


def _background(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, name, os.nice, (YIELDING,))
