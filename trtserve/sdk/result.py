"""What `detect` gives for one image and `track` for one frame, from a loaded model and from a server alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtserve.detection.errors import InvalidError
from trtserve.detection.image.decoding import pixels_of
from trtserve.detection.image.drawing import draw
from trtserve.detection.image.sources import Source
from trtserve.detection.masks import Masks
from trtserve.detection.results import Detections, Floats
from trtserve.detection.tasks import MaskForm
from trtserve.detection.tasks.segment import polygons
from trtserve.sdk.images import ImageInput, source_of
from trtserve.service.api.replies import result_record
from trtserve.service.video.records import Counts, Event, frame_record

if TYPE_CHECKING:
    import supervision

    from trtserve.engines.runtime.local import PhotoDetections
    from trtserve.service.video.regions import Regions

_ARRAYS = ("boxes", "scores", "class_ids", "track_ids")
"""The fields with a row for each detection, beside its shape."""


@dataclass(frozen=True, eq=False)
class Result:
    """One image's detections, best first. `len(result)` is their number."""

    boxes: Floats
    """`N x 4`: x1, y1, x2, y2 in pixels of the upright image."""
    scores: Floats
    class_ids: NDArray[np.int64]
    labels: list[str]
    """Each detection's class name."""
    width: int
    height: int
    truncated: bool
    """`max_det` or the candidate limit cut the list."""
    engine: str
    keypoints: Floats | None = None
    """`N x K x 3`: x, y and score."""
    corners: Floats | None = None
    """`N x 4 x 2`, clockwise."""
    track_ids: NDArray[np.int64] | None = None
    """-1 for a detection that is in no track."""
    frame: int | None = None
    """Its number in the video, from 1."""
    time: float | None = None
    """Seconds since the video's first frame."""
    events: list[Event] = field(default_factory=list)
    counts: Counts | None = None
    """The totals of the lines and zones, up to this frame."""
    _runs: Masks | None = field(default=None, repr=False)
    _mask_form: MaskForm = field(default="rle", repr=False)
    _source: Source | None = field(default=None, repr=False)
    _regions: "Regions | None" = field(default=None, repr=False)

    @classmethod
    def from_engine(cls, found: "PhotoDetections", names: Sequence[str], engine: str, source: Source) -> Self:
        """`names` are all of the model's classes."""
        detections = found.detections
        return cls(
            boxes=detections.boxes.copy(),
            scores=detections.scores.copy(),
            class_ids=detections.class_ids,
            labels=[names[class_id] for class_id in detections.class_ids],
            width=found.width,
            height=found.height,
            truncated=detections.truncated,
            engine=engine,
            _source=source,
            **_shapes(detections),
        )

    @classmethod
    def from_dict(cls, record: Mapping[str, Any], engine: str, source: Source | None = None) -> Self:
        """Reads an item of the detect route's `results`."""
        found = record["detections"]
        masks = [each["mask"] for each in found if "mask" in each]
        keypoints = [each["keypoints"] for each in found if "keypoints" in each]
        corners = [each["corners"] for each in found if "corners" in each]
        return cls(
            boxes=np.array([each["box"] for each in found], np.float32).reshape(-1, 4),
            scores=np.array([each["score"] for each in found], np.float32),
            class_ids=np.array([each["class_id"] for each in found], np.int64),
            labels=[each["label"] for each in found],
            width=record["width"],
            height=record["height"],
            truncated=record["truncated"],
            engine=engine,
            keypoints=np.array(keypoints, np.float32) if keypoints else None,
            corners=np.array(corners, np.float32) if corners else None,
            _runs=Masks.from_coco(record["height"], record["width"], masks) if masks else None,
            _source=source,
        )

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """`N x height x width`. They are kept as run lengths until this is first read."""
        if self._runs is None:
            return None
        masks = np.zeros((len(self), self.height, self.width), bool)
        for index, mask in enumerate(masks):
            patch = self._runs.patch(index)
            rows, columns = patch.bitmap.shape
            mask[patch.top : patch.top + rows, patch.left : patch.left + columns] = patch.bitmap
        return masks

    @cached_property
    def polygons(self) -> list[list[NDArray[np.int64]]] | None:
        """For each mask, the `P x 2` outline of each of its parts, the largest first."""
        if self._runs is None:
            return None
        return [[np.array(part) for part in polygons(self._runs.patch(index))] for index in range(len(self))]

    def select(self, indices: NDArray[np.intp]) -> Self:
        """A result with only these detections."""
        arrays = {name: array[indices] for name in _ARRAYS if (array := getattr(self, name)) is not None}
        shapes = _shapes(self.to_detections().take(indices))
        return replace(self, labels=[self.labels[index] for index in indices], **arrays, **shapes)

    def to_dict(self) -> dict[str, Any]:
        """The detect route's JSON for one image. A frame's also has `frame`, `time`, `events` and each `track_id`."""
        record = result_record(self.to_detections(), self.width, self.height, self._names(), self._mask_form)
        if self.frame is None or self.time is None:
            return record
        track_ids = None if self.track_ids is None else self.track_ids.tolist()
        return frame_record(record, self.frame, self.time, track_ids, self.events)

    def to_detections(self) -> Detections:
        """As an engine gives them: `N x 6` rows of box, score and class id, and any shapes."""
        rows = np.column_stack((self.boxes, self.scores, self.class_ids)).astype(np.float32)
        return Detections(rows, self.truncated, self._runs, self.keypoints, self.corners)

    def to_supervision(self) -> "supervision.Detections":
        """Needs the `supervision` package."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            error.add_note("Result.to_supervision needs it: pip install supervision")
            raise
        shapes = {"keypoints": self.keypoints, "xyxyxyxy": self.corners}
        data: dict[str, Any] = {name: array.copy() for name, array in shapes.items() if array is not None}
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=self.masks,
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.labels, str), **data},
            metadata={} if self.frame is None else {"frame": self.frame, "time": self.time, "events": self.events},
        )

    def to_supervision_keypoints(self) -> "supervision.KeyPoints":
        """For supervision's vertex and edge annotators. Needs that package."""
        import supervision

        if self.keypoints is None:
            return supervision.KeyPoints.empty()
        return supervision.KeyPoints(
            xy=self.keypoints[..., :2].copy(),
            class_id=self.class_ids.copy(),
            keypoint_confidence=self.keypoints[..., 2].copy(),
            detection_confidence=self.scores.copy(),
            data={"class_name": np.array(self.labels, str)},
        )

    def plot(self, image: ImageInput | None = None, *, bgr: bool = False) -> Image.Image:
        """A copy of the image with its detections drawn on it. Give `image` if the file or array has changed since."""
        source = self._source if image is None else source_of(image, bgr)
        if source is None:
            raise InvalidError("This result does not know its image. Give it: result.plot(image).")
        pixels = pixels_of(source)
        if pixels.shape[:2] != (self.height, self.width):
            raise InvalidError(
                f"The image is {pixels.shape[1]} x {pixels.shape[0]} pixels, "
                f"but the boxes are for one of {self.width} x {self.height}."
            )
        drawing = draw(pixels, self.to_detections(), self._names())
        if self.track_ids is not None:
            self._draw_tracking(drawing, self.track_ids)
        return drawing

    def _draw_tracking(self, drawing: Image.Image, track_ids: NDArray[np.int64]) -> None:
        from trtserve.service.video.drawing import draw_regions, draw_tracks

        draw_tracks(drawing, self.boxes, track_ids)
        if self._regions is not None and self.counts is not None:
            draw_regions(drawing, self._regions, self.counts)

    def _names(self) -> list[str]:
        """Class names by id, as far as this result has them."""
        known = dict(zip(self.class_ids.tolist(), self.labels, strict=True))
        return [known.get(class_id, "") for class_id in range(max(known, default=0) + 1)]


def _shapes(detections: Detections) -> dict[str, Any]:
    """A result's fields for them. With no detections they are `None`, since a server's reply then shows no task."""
    shapes = {"_runs": detections.masks, "keypoints": detections.keypoints, "corners": detections.corners}
    return shapes if len(detections.rows) else dict.fromkeys(shapes)
