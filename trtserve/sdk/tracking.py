"""Runs a video through a loaded model or a client, for `track` and for the command line."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trtserve.detection.errors import InvalidError
from trtserve.sdk.result import Result
from trtserve.service.video import require_extra
from trtserve.service.video.lent import LentFrames
from trtserve.service.video.readahead import ReadAhead
from trtserve.service.video.regions import Regions

if TYPE_CHECKING:
    from trtserve.sdk.call import BlockingDetector, DetectOptions
    from trtserve.service.video.analysis import Analysis

_FRAMES_ON_GPU = 64
"""Two of the largest batches: the caller may still be at the last one's results."""


@dataclass(frozen=True, slots=True)
class VideoOptions:
    fps: float | None = None
    track: bool = True
    track_conf: float | None = None
    regions: Regions = field(default_factory=Regions)

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise InvalidError(f"fps must be a number above 0, not {self.fps}.")
        if self.track_conf is not None and not 0 <= self.track_conf <= 1:
            raise InvalidError(f"track_conf must be a number from 0 to 1, not {self.track_conf}.")


class VideoRun:
    """One open video. Read its `results` once, with a model that runs on `gpu` if one is given."""

    def __init__(self, address: str, options: VideoOptions, gpu: int | None = None) -> None:
        require_extra()
        from trtserve.service.video.source import SourceOptions, VideoSource

        self._options = options
        self._resources = ExitStack()
        self._reader: ReadAhead | None = None
        self.source = self._resources.enter_context(closing(VideoSource(address, SourceOptions(gpu=gpu))))
        self.rate = min(self.source.rate, options.fps or math.inf)

    def close(self) -> None:
        self._resources.close()

    def results(self, model: "BlockingDetector", thresholds: "DetectOptions") -> Iterator[Result]:
        """One for each frame, in order."""
        from trtserve.service.video.analysis import Analysis, engine_conf

        if not self._options.track:
            yield from self._detected(model, thresholds)
            return
        conf = thresholds.get("conf")
        if conf is None:
            conf = model.default_conf()
        if not 0 <= conf <= 1:
            raise InvalidError(f"conf must be a number from 0 to 1, not {conf}.")
        analysis = Analysis(self._options.regions, self.rate, conf, self._options.track_conf)
        for result in self._detected(model, thresholds | {"conf": engine_conf(conf)}):
            yield self._tracked(result, analysis)

    def notes(self) -> list[str]:
        """Why frames are missing, if any are."""
        notes = self.source.notes()
        if self._reader is not None and self._reader.dropped:
            notes.append(
                f"{self._reader.dropped} frames of {self.source.name} were dropped to keep up with it. "
                "Ask for fewer frames a second."
            )
        return notes

    def _detected(self, model: "BlockingDetector", thresholds: "DetectOptions") -> Iterator[Result]:
        frames = self.source.frames(self._options.fps)
        self._reader = self._resources.enter_context(closing(ReadAhead(frames, live=self.source.live)))
        lent = LentFrames()
        self._resources.callback(lent.recall)
        for batch in self._reader.batches():
            results = model.detect([lent.lend(frame.image) for frame in batch], **thresholds)
            lent.recall(but_last=_FRAMES_ON_GPU)
            for frame, result in zip(batch, results, strict=True):
                yield replace(result, frame=frame.number, time=frame.time)

    def _tracked(self, result: Result, analysis: "Analysis") -> Result:
        tracked = analysis.update(result.to_detections(), result.labels, result.width, result.height, result.time or 0)
        return replace(
            result.select(tracked.kept),
            track_ids=tracked.track_ids,
            truncated=tracked.truncated,
            events=tracked.events,
            counts=analysis.counts(),
            _regions=self._options.regions,
        )
