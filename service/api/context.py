"""What a worker's routes share."""

import asyncio
import gc
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import cast

from starlette.requests import Request

from engines.store import Store
from service.instance import Instance
from service.metrics.catalog import READY
from service.metrics.exchange import PUBLISH_SECONDS, Publisher
from service.settings import Settings
from service.worker.admission import SWEEP_SECONDS, Admission
from service.worker.arena import Arena
from service.worker.decoding import Decoders
from service.worker.detector import Detector
from service.worker.links import Runners
from service.worker.sampling import Observer, Sampler
from service.worker.uploads import Uploads


@dataclass(frozen=True, slots=True)
class Service:
    instance: Instance
    settings: Settings
    store: Store
    runners: Runners
    detector: Detector
    uploads: Uploads
    publisher: Publisher


def service_of(request: Request) -> Service:
    """The worker that is answering this request."""
    return cast(Service, request.app.state.service)


@asynccontextmanager
async def open_service(
    instance: Instance, role: str, store: Store, observers: Sequence[Observer]
) -> AsyncIterator[Service]:
    """Connects to the runners, and keeps the worker's chores going."""
    settings = instance.settings
    publisher = Publisher(instance.folder, role)
    # Decoded pictures are larger than their files. Only the pages in use take memory.
    arena = Arena(2 * max(settings.queue_bytes, settings.max_request_bytes))
    runners = Runners([instance.runner_socket(index) for index in range(instance.runners)], arena)
    admission, decoders = Admission(settings), Decoders(instance.decode_threads, settings.max_image_pixels)
    sampler = Sampler(observers, settings.samples_per_second / instance.workers)
    detector = Detector(settings, runners, admission, decoders, sampler)

    async def sweep() -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            admission.sweep()

    async def publish() -> None:
        while True:
            READY.labels().set(float(detector.obstacle() is None))
            arena.trim()
            await asyncio.to_thread(publisher.publish)
            await asyncio.sleep(PUBLISH_SECONDS)

    chores = asyncio.gather(runners.stay_connected(), sweep(), publish())
    # A full collection of the libraries' objects would hold up every request for tens of milliseconds.
    gc.freeze()
    try:
        yield Service(instance, settings, store, runners, detector, Uploads(settings, admission), publisher)
    finally:
        chores.cancel()
        await asyncio.gather(chores, return_exceptions=True)
        decoders.close()
