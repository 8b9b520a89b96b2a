"""Takes one image file to a runner and back, at one priority."""

import asyncio
from time import monotonic

from trtserve.detection.errors import TooLargeError, TrtserveError
from trtserve.detection.image.pictures import Picture, picture_from_header
from trtserve.service.ipc.wire import FAILED, LIVE, LOW, SKIPPED, STALE, unpack_failure, unpack_found, unpack_tiles
from trtserve.service.metrics.catalog import STAGE_SECONDS
from trtserve.service.settings import Settings, past_limit
from trtserve.service.worker.admission import Admission, Ticket
from trtserve.service.worker.answers import Found
from trtserve.service.worker.decoding import Decoders
from trtserve.service.worker.links import Reply, Runners
from trtserve.service.worker.targets import Target

Outcome = Found | TrtserveError | None
"""None if the picture was not run: its engine was swapped meanwhile, or it was a shadow's and was dropped."""

_LOW_IN_FLIGHT = 16
"""Bounds the shared memory that low pictures take, and how long their copying holds up the event loop at a time."""


class Dispatcher:
    def __init__(
        self, settings: Settings, runners: Runners, admission: Admission, decoders: Decoders, priority: int = LIVE
    ) -> None:
        self.admission = admission
        self._settings = settings
        self._runners = runners
        self._decoders = decoders
        self._priority = priority
        self.low = priority != LIVE

    async def run(self, target: Target, data: bytes | Picture, options: bytes, ticket: Ticket) -> Outcome:
        """`data` is a file, or a tile of one that is decoded and counted already."""
        began = monotonic()
        settings = self._settings
        decode_seconds = 0.0
        try:
            if isinstance(data, Picture):
                picture = data
            elif len(data) > settings.max_image_bytes:
                raise TooLargeError(past_limit("The image", settings.max_image_bytes, "max_image_bytes"))
            elif target.decodes_jpeg and (encoded := picture_from_header(data, settings.max_image_pixels)):
                picture = encoded
                self.admission.add_pixels(ticket, picture.width * picture.height)
            else:
                picture, decode_seconds = await self._decode(target, data, ticket)
        except TrtserveError as error:
            return with_status(error.status, str(error))
        reply = await self._ask(target, picture, options, ticket)
        if not isinstance(reply, tuple):
            return reply
        outcome, payload, times = reply
        if ticket.images > 1:
            ticket.worked += decode_seconds + times.decode + times.preprocess + times.inference + times.nms
        detections = unpack_found(outcome, payload)
        queued = times.started - began - decode_seconds
        seconds = (queued, decode_seconds or times.decode, times.preprocess, times.inference, times.nms)
        return Found(picture.width, picture.height, detections, seconds)

    async def run_tiles(self, target: Target, jpeg: Picture, options: bytes, ticket: Ticket) -> list[Outcome]:
        """The runner decodes it and cuts the tiles. The list is empty if it leaves the JPEG to the CPU."""
        began = monotonic()
        reply = await self._ask(target, jpeg, options, ticket)
        if not isinstance(reply, tuple):
            return [reply]
        _, payload, times = reply
        ticket.worked += times.decode + times.preprocess + times.inference + times.nms
        seconds = (times.started - began, times.decode, times.preprocess, times.inference, times.nms)
        return [Found(jpeg.width, jpeg.height, detections, seconds) for detections in unpack_tiles(payload)]

    async def _ask(
        self, target: Target, picture: Picture, options: bytes, ticket: Ticket
    ) -> Reply | TrtserveError | None:
        model = target.model
        link = self._runners.choose(model.name, model.engine)
        if link is None:
            return None
        reply = await link.ask(model.key ^ self._priority, picture, options)
        if reply is None:
            return self.admission.no_memory(ticket, len(picture.data))
        outcome, payload, _ = reply
        if outcome in (STALE, SKIPPED):
            return None
        if outcome == FAILED:
            return with_status(*unpack_failure(payload))
        return reply

    async def _decode(self, target: Target, data: bytes, ticket: Ticket) -> tuple[Picture, float]:
        low = self.low
        pixels = await self._decoders.count_pixels(data, low)
        self.admission.add_pixels(ticket, pixels)
        ticket.decoding += 1
        try:
            picture, seconds = await self._decoders.decode(data, pixels, target.model.spec, low)
        finally:
            ticket.decoding -= 1
        target.cpu_decodes.inc()
        if not low:
            STAGE_SECONDS.labels(target.model.name, "decode").observe(seconds)
        return picture, seconds


class LowDispatcher(Dispatcher):
    """Lets a few pictures through at a time, in the order in which they came."""

    def __init__(self, settings: Settings, runners: Runners, admission: Admission, decoders: Decoders) -> None:
        super().__init__(settings, runners, admission, decoders, LOW)
        self._window = asyncio.Semaphore(_LOW_IN_FLIGHT)

    async def run(self, target: Target, data: bytes | Picture, options: bytes, ticket: Ticket) -> Outcome:
        async with self._window:
            outcome = await super().run(target, data, options, ticket)
        if outcome is not None:
            self.admission.renew(ticket)
        return outcome

    async def run_tiles(self, target: Target, jpeg: Picture, options: bytes, ticket: Ticket) -> list[Outcome]:
        outcomes = await super().run_tiles(target, jpeg, options, ticket)
        if any(outcomes):
            self.admission.renew(ticket)
        return outcomes


def with_status(status: int, message: str) -> TrtserveError:
    """Always a new error: one that a frame of its own traceback refers to keeps the image until a collection."""
    error = TrtserveError(message)
    error.status = status
    return error
