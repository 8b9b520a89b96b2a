"""One stream's tracks and counts, over any number of connections, settings and servers."""

from collections.abc import Sequence

from trtserve.detection.image.sources import size_of
from trtserve.detection.results import Detections
from trtserve.service.streams.reader import LiveFrame
from trtserve.service.streams.records import Checkpoint, points_of
from trtserve.service.video.analysis import Analysis, Tracked
from trtserve.service.video.counting import Counting
from trtserve.service.video.records import Counts, Event
from trtserve.service.video.regions import Regions

_UNSAVED_TRACKS = 1000
"""A server that died may have given out ids after its last checkpoint."""


class Analytics:
    """A line or zone keeps its counts for as long as it keeps its name and points. No track id is used twice."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self.regions = Regions()
        self.last_track = 0
        self._counts: Counts = {"lines": {}, "zones": {}}
        if checkpoint:
            self.regions = Regions.from_points(checkpoint.status.lines, checkpoint.status.zones)
            self.last_track = checkpoint.last_track + (_UNSAVED_TRACKS if checkpoint.written else 0)
            self._counts = checkpoint.status.counts
        self._configured: tuple[Regions, float | None] | None = None
        self._track_conf: float | None = None
        self._analysis: Analysis | None = None

    def is_configured(self, regions: Regions, track_conf: float | None) -> bool:
        return self._configured == (regions, track_conf)

    def configure(self, regions: Regions, track_conf: float | None) -> None:
        """Call `end_tracks` first."""
        before = points_of(self.regions)
        kept = {
            kind: {name: self._counts[kind][name] for name, points in now.items() if before[kind].get(name) == points}
            for kind, now in points_of(regions).items()
        }
        self._counts = Counting(regions, kept).counts()
        self.regions = regions
        self._track_conf = track_conf
        self._configured = (regions, track_conf)

    def update(self, live: LiveFrame, detections: Detections, names: Sequence[str], conf: float) -> Tracked:
        """`names` are all of the engine's classes."""
        if self._analysis is None:
            self._analysis = Analysis(
                self.regions, live.rate, conf, self._track_conf, counts=self._counts, after_id=self.last_track
            )
        self._analysis.conf = conf
        width, height = size_of(live.frame.image)
        labels = [names[class_id] for class_id in detections.class_ids.tolist()]
        tracked = self._analysis.update(detections, labels, width, height, live.frame.time)
        self.last_track = max([self.last_track, *tracked.track_ids.tolist()])
        return tracked

    def end_tracks(self) -> list[Event]:
        """Whatever is in a zone leaves it."""
        if self._analysis is None:
            return []
        events = self._analysis.finish()
        self._counts = self._analysis.counts()
        self._analysis = None
        return events

    def counts(self) -> Counts:
        return self._analysis.counts() if self._analysis else self._counts
