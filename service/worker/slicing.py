"""Takes image files to a runner as tiles, and merges what comes back."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic

from trtserve.detection.errors import TooLargeError, TrtserveError
from trtserve.detection.image.decoding import decode_image
from trtserve.detection.image.pictures import picture_from_header
from trtserve.detection.results import Options, Pixels
from trtserve.detection.slicing.cutting import cut
from trtserve.detection.slicing.merging import merge
from trtserve.detection.slicing.tiles import Tile, count_tiles, past_tile_limit, plan_tiles
from trtserve.service.ipc.wire import pack_options
from trtserve.service.metrics.catalog import CPU_DECODES
from trtserve.service.settings import Settings
from trtserve.service.worker.admission import Ticket
from trtserve.service.worker.answers import DECODE, QUEUE, Found
from trtserve.service.worker.decoding import Decoders
from trtserve.service.worker.dispatch import Dispatcher, Outcome, with_status
from trtserve.service.worker.targets import Target

_DECODED = 2
"""Pictures that are held at their full size. One is decoded while the other's tiles run."""
_IN_FLIGHT = 16
"""Bounds the shared memory that tiles take, and how many of them another request can find ahead of it."""
_Cutting = tuple[list[Tile], list[Outcome], float]
"""The tiles, what came of each, and the seconds that the CPU took to decode."""


class Slicer:
    def __init__(self, settings: Settings, dispatcher: Dispatcher, decoders: Decoders) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._decoders = decoders
        self._decoded = asyncio.Semaphore(_DECODED)
        self._in_flight = asyncio.Semaphore(_IN_FLIGHT)

    async def run(self, target: Target, images: Sequence[bytes], options: Options, ticket: Ticket) -> list[Outcome]:
        """A request with too many tiles is refused from its images' headers, before any is decoded."""
        sizes = [await self._size(data) if options.slice else (0, 0) for data in images]
        counts = [count_tiles(width, height, options) for width, height in sizes]
        if sum(counts) > max(self._settings.max_tiles, len(images)):
            limit = past_tile_limit(sum(counts), self._settings.max_tiles)
            raise TooLargeError(f"{limit}, send fewer images in each request, or raise TRTSERVE_MAX_TILES.")
        self._dispatcher.admission.add_tiles(ticket, sum(counts))
        runs = (
            self._sliced(target, data, width * height, options, ticket)
            if count > 1
            else self._dispatcher.run(target, data, pack_options(options), ticket)
            for data, (width, height), count in zip(images, sizes, counts, strict=True)
        )
        return await asyncio.gather(*runs)

    async def _size(self, data: bytes) -> tuple[int, int]:
        """Zeros for an image that cannot be run. The dispatcher then says why."""
        if len(data) > self._settings.max_image_bytes:
            return 0, 0
        try:
            return await self._decoders.read_size(data, self._dispatcher.low)
        except TrtserveError:
            return 0, 0

    async def _sliced(self, target: Target, data: bytes, area: int, options: Options, ticket: Ticket) -> Outcome:
        began = monotonic()
        try:
            self._dispatcher.admission.add_pixels(ticket, area)
            async with self._decoded:
                waited = monotonic() - began
                cutting = await self._cut_on_gpu(target, data, options, ticket)
                tiles, outcomes, cpu_seconds = cutting or await self._cut_on_cpu(target, data, area, options, ticket)
        except TrtserveError as error:
            return with_status(error.status, str(error))
        found = []
        for outcome in outcomes:
            if not isinstance(outcome, Found):
                return outcome
            found.append(outcome)
        merging = partial(merge, tiles, [each.detections for each in found], options)
        detections = await self._decoders.run(merging, low=self._dispatcher.low)
        # Tiles that shared a batch have the same times.
        decode, preprocess, inference, nms = map(sum, zip(*{each.seconds[DECODE:] for each in found}, strict=True))
        queued = waited + min(each.seconds[QUEUE] for each in found)
        whole = tiles[0]
        return Found(whole.right, whole.bottom, detections, (queued, cpu_seconds or decode, preprocess, inference, nms))

    async def _cut_on_gpu(self, target: Target, data: bytes, options: Options, ticket: Ticket) -> _Cutting | None:
        jpeg = picture_from_header(data, self._settings.max_image_pixels) if target.decodes_jpeg else None
        if jpeg is None:
            return None
        outcomes = await self._dispatcher.run_tiles(target, jpeg, pack_options(options, sliced=True), ticket)
        return (plan_tiles(jpeg.width, jpeg.height, options), outcomes, 0) if outcomes else None

    async def _cut_on_cpu(self, target: Target, data: bytes, area: int, options: Options, ticket: Ticket) -> _Cutting:
        began = monotonic()
        pixels = await self._decode(target, data, area, ticket)
        seconds = monotonic() - began
        height, width = pixels.shape[:2]
        tiles = plan_tiles(width, height, options)
        run = partial(self._tile, target, pixels, pack_options(options), ticket)
        return tiles, await asyncio.gather(*map(run, tiles)), seconds

    async def _decode(self, target: Target, data: bytes, area: int, ticket: Ticket) -> Pixels:
        decoding = partial(decode_image, data, self._settings.max_image_pixels)
        ticket.decoding += 1
        try:
            pixels = await self._decoders.run(decoding, area, self._dispatcher.low)
        finally:
            ticket.decoding -= 1
        CPU_DECODES.labels(target.model.name, "slice").inc()
        return pixels

    async def _tile(self, target: Target, pixels: Pixels, options: bytes, ticket: Ticket, tile: Tile) -> Outcome:
        async with self._in_flight:
            picture = await self._decoders.run(partial(cut, pixels, tile, target.model.spec), low=self._dispatcher.low)
            return await self._dispatcher.run(target, picture, options, ticket)
