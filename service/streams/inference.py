"""Takes a decoded frame to a runner and back. Frames join the queue of live requests, and batch with them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from trtserve.detection.errors import UnavailableError
from trtserve.detection.image.pictures import Picture, picture_from_pixels
from trtserve.detection.image.sources import DeviceFrame
from trtserve.detection.results import Detections
from trtserve.detection.spec import ModelSpec
from trtserve.service.ipc.wire import FAILED, SKIPPED, STALE, ServedModel, pack_options, unpack_failure, unpack_found
from trtserve.service.video.analysis import engine_conf
from trtserve.service.video.frames import Frame
from trtserve.service.worker.dispatch import with_status
from trtserve.service.worker.links import Runners
from trtserve.service.worker.query import DetectQuery, options_for

IN_FLIGHT = 8
"""Frames that one process has with the runners. No more than these are ever ahead of an HTTP request."""
_SWITCH_SECONDS = 0.002


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """A stream's query, resolved for one engine: class ids and default thresholds belong to the engine."""

    model: ServedModel
    conf: float
    """What is reported. The engine is asked for lower scores too, which the tracker needs."""
    packed: bytes


class ModelQuery:
    """The model that a stream names, and its detect options."""

    def __init__(self, name: str, query: DetectQuery) -> None:
        self.name = name
        self.query = query
        self._last: EngineOptions | None = None

    def resolve(self, model: ServedModel) -> EngineOptions:
        if self._last is None or self._last.model is not model:
            options = options_for(self.query, model)
            packed = pack_options(replace(options, conf=engine_conf(options.conf)))
            self._last = EngineOptions(model, options.conf, packed)
        return self._last


class Inference:
    def __init__(self, runners: Runners, scaling: ThreadPoolExecutor) -> None:
        self.slots = asyncio.Semaphore(IN_FLIGHT)
        """Hold one to `run`. Cameras get them in the order in which they asked."""
        self._runners = runners
        self._scaling = scaling

    async def run(self, frame: Frame, query: ModelQuery) -> tuple[EngineOptions, Detections]:
        """A frame that meets an engine switch is run again on the new engine."""
        while True:
            options = query.resolve(self._runners.serving(query.name).state.models[query.name])
            model = options.model
            picture = await self._picture(frame, model.spec)
            if link := self._runners.choose(model.name, model.engine):
                reply = await link.ask(model.key, picture, options.packed)
                if reply is None:
                    raise UnavailableError("There is no room for the frame in shared memory.")
                outcome, payload, _ = reply
                if outcome == FAILED:
                    raise with_status(*unpack_failure(payload))
                if outcome not in (STALE, SKIPPED):
                    return options, unpack_found(outcome, payload)
            await asyncio.sleep(_SWITCH_SECONDS)

    async def _picture(self, frame: Frame, spec: ModelSpec) -> Picture:
        """The one step that knows in what form a frame reaches the runner."""
        if isinstance(frame.image, DeviceFrame):
            return frame.image.picture()
        return await asyncio.get_running_loop().run_in_executor(self._scaling, picture_from_pixels, frame.image, spec)
