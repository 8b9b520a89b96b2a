"""What `trtserve detect` does with videos: a record for each frame, a drawn copy, and the counts at the end."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TextIO, cast

from trtserve.detection.errors import ConflictError, InvalidError
from trtserve.engines.runtime.backends import select_backend
from trtserve.engines.runtime.protocol import BackendChoice
from trtserve.engines.store import Store
from trtserve.engines.store.names import check_name
from trtserve.sdk.call import BlockingDetector, DetectOptions
from trtserve.sdk.result import Result
from trtserve.sdk.tracking import VideoOptions, VideoRun
from trtserve.service.backfill.rendering import unused_path
from trtserve.service.cli.inputs import warn_if_rejected
from trtserve.service.cli.terminal import counting_bar, say, show_table
from trtserve.service.video.addresses import scheme_of
from trtserve.service.video.records import NO_TRACK, Counts, mot_rows
from trtserve.service.worker.query import DetectQuery


@dataclass(frozen=True, slots=True)
class Destination:
    """`output` is None for stdout."""

    mot: bool
    output: Path | None
    drawings: Path | None

    @classmethod
    def read(cls, name: str | None, output: Path | None, drawings: Path | None, resume: bool, videos: int) -> Self:
        """Refuses flags that do not go with video."""
        name = name or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")
        if name not in ("jsonl", "mot"):
            raise InvalidError(f"The {name} format is for photos. For a video, give --format jsonl or --format mot.")
        if resume:
            raise InvalidError("--resume is for photos. A video's tracks need it to be run from its start.")
        if name == "mot" and videos > 1:
            raise InvalidError("A MOT file holds one video. Run each with its own --output.")
        if output and output.exists():
            raise ConflictError(f"{output} exists already. Remove it, or give another path.")
        return cls(name == "mot", output, drawings)


def stored_model(store: Store, choice: BackendChoice, name: str) -> BlockingDetector:
    from trtserve.sdk.model import load

    warn_if_rejected(store.resolve(name))
    model = load(name, store=store.root, backend=choice, allow_rejected=True)
    if choice == "auto":
        say(f"Using the {model.backend} back end. {select_backend(choice).reason}")
    return model


def served_model(url: str, api_key: str | None, name: str) -> BlockingDetector:
    from trtserve.service.backfill.remote import patient_client

    return patient_client(url, check_name(name), api_key)


def run(
    model: BlockingDetector, videos: Sequence[str], query: DetectQuery, options: VideoOptions, destination: Destination
) -> None:
    """Each video has its own tracks and counts."""
    thresholds = cast(DetectOptions, query.model_dump(exclude_none=True))
    with closing(_Records(destination)) as records:
        for address in videos:
            summary = _Summary()
            with closing(VideoRun(address, options, model.gpu)) as video:
                try:
                    _run_video(video, video.results(model, thresholds), records, destination, summary)
                except KeyboardInterrupt:
                    # That is how a run on a camera ends.
                    if not video.source.live:
                        raise
                finally:
                    summary.tell(video)


class _Records:
    """The file is made at the first frame, so that a run which fails before that can be repeated as it was."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._file: TextIO | None = None

    def add(self, name: str, result: Result) -> None:
        record = {"filename": name, **result.to_dict()}
        file = sys.stdout
        if (path := self._destination.output) is not None:
            record["engine"] = result.engine
            if self._file is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = path.open("x")
            file = self._file
        print(mot_rows(record) if self._destination.mot else json.dumps(record) + "\n", end="", file=file, flush=True)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


@dataclass(slots=True)
class _Summary:
    frames: int = 0
    boxes: int = 0
    untracked: int = 0
    counts: Counts = field(default_factory=dict)
    drawing: Path | None = None

    def add(self, result: Result) -> None:
        self.frames += 1
        self.boxes += len(result)
        self.counts = result.counts or {}
        if result.track_ids is not None:
            self.untracked += int((result.track_ids == NO_TRACK).sum())

    def tell(self, video: VideoRun) -> None:
        if not self.frames:
            return
        for note in video.notes():
            say(note, style="yellow")
        if self.untracked > self.boxes / 2:
            say(
                f"{self.untracked} of {self.boxes} boxes are in no track, so they are not counted. "
                "If they are real objects, lower --track-conf.",
                style="yellow",
            )
        drawn = f" Drawn in {self.drawing}." if self.drawing else ""
        say(f"{video.source.name}: {self.frames} frames, {self.boxes} boxes.{drawn}")
        for kind, ways in (("line", ("in", "out")), ("zone", ("enter", "leave", "inside"))):
            rows = [
                (name, label, *(totals[way].get(label, 0) for way in ways))
                for name, totals in self.counts.get(f"{kind}s", {}).items()
                for label in sorted({label for labels in totals.values() for label in labels}) or ["-"]
            ]
            if rows:
                show_table([heading.title() for heading in (kind, "class", *ways)], rows, stderr=True)


def _run_video(
    video: VideoRun, results: Iterator[Result], records: _Records, destination: Destination, summary: _Summary
) -> None:
    from trtserve.service.video.writer import VideoWriter

    source = video.source
    with ExitStack() as resources:
        writer = None
        if destination.drawings is not None:
            destination.drawings.mkdir(parents=True, exist_ok=True)
            stem = "camera" if scheme_of(source.name) else Path(source.name).stem
            summary.drawing = unused_path(destination.drawings, stem, ".mp4")
            writer = resources.enter_context(closing(VideoWriter(summary.drawing, video.rate, live=source.live)))
        shown = destination.output is not None or not sys.stdout.isatty()
        total = math.ceil(source.duration) if source.duration else None
        # The bar counts seconds, since a header's number of frames is often missing or wrong.
        advance = resources.enter_context(counting_bar("seconds", 0, total, shown=shown))
        seconds = 0
        for result in results:
            records.add(source.name, result)
            if writer is not None:
                writer.write(result.plot(), result.time or 0)
            summary.add(result)
            advance(int(result.time or 0) - seconds)
            seconds = int(result.time or 0)
