"""One running stream: from its reader's frames, through the engine and the tracker, to its events."""

import asyncio
import logging
import socket
import time
from dataclasses import dataclass, replace

import orjson

from trtserve.detection.errors import TrtserveError, UnavailableError
from trtserve.detection.image.sources import DeviceFrame, size_of
from trtserve.detection.results import Detections
from trtserve.service.api.replies import result_record
from trtserve.service.ipc.instance import Instance
from trtserve.service.metrics import catalog
from trtserve.service.streams.analytics import Analytics
from trtserve.service.streams.events import EventPublisher
from trtserve.service.streams.inference import EngineOptions, Inference, ModelQuery
from trtserve.service.streams.reader import LiveFrame, Reader
from trtserve.service.streams.records import Checkpoint, State, Stream, StreamStatus, points_of
from trtserve.service.streams.sampling import FrameSampling, Observers
from trtserve.service.streams.snapshots import LatestFrame
from trtserve.service.video.records import frame_record
from trtserve.service.video.source import SourceOptions

_log = logging.getLogger(__name__)
_TOTALS = {
    "frames": catalog.STREAM_FRAMES,
    "dropped": catalog.STREAM_DROPPED,
    "damaged": catalog.STREAM_DAMAGED,
    "reconnects": catalog.STREAM_RECONNECTS,
}


@dataclass(frozen=True, slots=True)
class CameraContext:
    """What all cameras of a process use."""

    instance: Instance
    inference: Inference
    observers: Observers
    gpu: int | None = None
    """The card that decodes."""


class Camera:
    """Make it on the event loop. It runs until `close`."""

    def __init__(self, stream: Stream, checkpoint: Checkpoint | None, context: CameraContext) -> None:
        self.stream = stream
        self.latest: LatestFrame | None = None
        self.analytics = Analytics(checkpoint)
        self.events = EventPublisher(stream.name)
        self._context = context
        self._sampling = FrameSampling(stream.name, context.observers)
        self._totals = {what: getattr(checkpoint.status, what) if checkpoint else 0 for what in _TOTALS}
        self._series = {what: metric.labels(stream.name) for what, metric in _TOTALS.items()}
        self._latency = catalog.STREAM_LATENCY.labels(stream.name)
        self._state: State = "connecting"
        self._detail: str | None = None
        self._engine: str | None = None
        self._connection = 0
        self._apply_settings()
        self._connect()

    def change(self, stream: Stream) -> None:
        """Reconnects only if it must, and keeps its tracks unless it does or they are to be counted otherwise."""
        before = self.stream.settings
        after = stream.settings
        self.stream = stream
        if (before.url, before.fps, before.transport) != (after.url, after.fps, after.transport):
            self._disconnect()
            self._set_state("connecting", None)
            self._connect()
        self._apply_settings()

    async def close(self) -> None:
        self._disconnect()
        await self.events.close()

    def status(self) -> StreamStatus:
        width = height = decoder = None
        if self.latest:
            width, height = size_of(self.latest.image)
            decoder = "nvdec" if isinstance(self.latest.image, DeviceFrame) else "cpu"
        fields = {
            "name": self.stream.name,
            "model": self.stream.settings.model,
            "state": self._state,
            "detail": self._detail,
            "server": socket.gethostname(),
            "engine": self._engine,
            "width": width,
            "height": height,
            "decoder": decoder,
            "picture": self._sampling.picture.condition if self._state == "running" else None,
            "counts": self.analytics.counts(),
            "sinks": {kind: sink.status() for kind, sink in self.events.sinks.items()},
        }
        return StreamStatus.model_validate(fields | self._totals | points_of(self.analytics.regions))

    def checkpoint(self, written: float) -> Checkpoint:
        return Checkpoint(
            id=self.stream.id,
            instance=self._context.instance.folder.name,
            written=written,
            last_track=self.analytics.last_track,
            status=self.status(),
        )

    def _apply_settings(self) -> None:
        settings = self.stream.settings
        self._query = ModelQuery(settings.model, settings.query())
        regions = settings.regions()
        if not self.analytics.is_configured(regions, settings.track_conf):
            self._end_tracks()
            self.analytics.configure(regions, settings.track_conf)
        self.events.configure(settings)

    def _connect(self) -> None:
        limits = self._context.instance.settings
        settings = self.stream.settings
        options = SourceOptions(
            timeout=limits.stream_timeout,
            max_pixels=limits.max_stream_pixels,
            network_only=True,
            transport=settings.transport,
            keep_up=True,
            # A stream's state needs no admin token, and some cameras have their key in the URL's path.
            name=self.stream.name,
            gpu=self._context.gpu,
        )
        self._reader = Reader(settings.url, settings.fps, options, self._count)
        self._task = asyncio.create_task(self._follow(self._reader))

    def _disconnect(self) -> None:
        self._reader.close()
        self._task.cancel()
        self._end_tracks()

    async def _follow(self, reader: Reader) -> None:
        while True:
            await reader.wait()
            try:
                await self._step(reader)
            except Exception as error:
                detail = f"A frame failed with {type(error).__name__}. The log has the cause."
                if detail != self._detail:
                    _log.exception("A frame failed.", extra={"stream": self.stream.name})
                self._count("dropped", 1)
                self._set_state("failed", detail)

    async def _step(self, reader: Reader) -> None:
        # The frame is taken only when its turn has come, so that it is the freshest.
        async with self._context.inference.slots:
            if live := reader.take():
                moment = time.time() - (time.monotonic() - live.received)
                try:
                    options, detections = await self._context.inference.run(live.frame, self._query)
                except TrtserveError as error:
                    self.latest = LatestFrame(live.frame.image, moment)
                    self._count("dropped", 1)
                    self._set_problem(error)
                else:
                    self._report(live, moment, options, detections)
        if problem := reader.problem:
            while reader.take():
                self._count("dropped", 1)
            self._end_tracks()
            self._set_problem(problem)

    def _report(self, live: LiveFrame, moment: float, options: EngineOptions, detections: Detections) -> None:
        if live.connection != self._connection:
            self._connection = live.connection
            self._end_tracks()
        image = live.frame.image
        labels = options.model.spec.labels
        tracked = self.analytics.update(live, detections, labels, options.conf)
        kept = replace(detections.take(tracked.kept), truncated=tracked.truncated)
        self.latest = LatestFrame(image, moment, kept, tracked.track_ids, labels)
        self._engine = options.model.engine
        self._count("frames", 1)
        self._set_state("running", None)
        number = self._totals["frames"]
        self.events.send(tracked.events, number, moment)
        if self.events.subscribers.want_frames():
            result = result_record(kept, *size_of(image), labels, self.stream.settings.mask or "rle")
            record = frame_record(result, number, moment, tracked.track_ids.tolist(), tracked.events)
            names = {"type": "frame", "stream": self.stream.name, "engine": self._engine}
            self.events.subscribers.send(orjson.dumps(names | record), is_frame=True)
        now = time.monotonic()
        self._latency.observe(now - live.received)
        confident = kept.take(kept.scores > options.conf)
        self._sampling.see(image, options.model, confident, self._query.query.classes is None, now)

    def _end_tracks(self) -> None:
        self.events.send(self.analytics.end_tracks(), self._totals["frames"], time.time())

    def _count(self, what: str, amount: int) -> None:
        self._totals[what] += amount
        self._series[what].inc(amount)

    def _set_problem(self, error: TrtserveError) -> None:
        """`failed` is for what will not pass by itself. That too is tried again."""
        self._set_state("reconnecting" if error.status == UnavailableError.status else "failed", str(error))

    def _set_state(self, state: State, detail: str | None) -> None:
        if (state, detail) != (self._state, self._detail):
            self._state = state
            self._detail = detail
            level = logging.WARNING if detail else logging.INFO
            _log.log(level, "%s", detail or f"A stream is {state}.", extra={"stream": self.stream.name, "state": state})
