"""The `detect` call that a loaded model and both clients share: its options, and the shape of what it returns."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Literal, Self, TypedDict, Unpack, cast, overload

from numpy.typing import ArrayLike

from trtserve.detection.errors import InvalidError, TrtserveError
from trtserve.detection.tasks import MaskForm
from trtserve.sdk.images import ImageInput, is_many
from trtserve.sdk.result import Result

Outcome = Result | TrtserveError


class DetectOptions(TypedDict, total=False):
    """The detect route's options. One that is left out or `None` is the model's own."""

    conf: float | None
    iou: float | None
    max_det: int | None
    classes: str | int | Iterable[str | int] | None
    agnostic: bool | None
    multi_label: bool | None
    mask: MaskForm | None
    slice: int | None
    overlap: float | None


@dataclass(frozen=True, slots=True)
class Call:
    """`query` has the options that were given, with `classes` as a tuple of texts."""

    images: Sequence[object]
    many: bool
    bgr: bool
    return_errors: bool
    query: dict[str, Any]

    @classmethod
    def read(cls, images: Any, bgr: bool, return_errors: bool, options: DetectOptions) -> Self:
        if unknown := options.keys() - DetectOptions.__annotations__.keys():
            known = ", ".join(DetectOptions.__annotations__)
            raise TypeError(f"detect() has no option {min(unknown)!r}. It takes {known}, bgr and return_errors.")
        query: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if "classes" in query:
            query["classes"] = _class_texts(query["classes"])
        many = is_many(images)
        return cls(list(images) if many else [images], many, bgr, return_errors, query)

    def checked(self, index: int, outcome: Outcome) -> Outcome:
        """Raises an image's error, unless the caller asked to have it returned."""
        if isinstance(outcome, Result) and self.query.get("mask") == "polygons":
            return replace(outcome, _mask_form="polygons")
        if isinstance(outcome, TrtserveError) and not self.return_errors:
            raise type(outcome)(f"Image {index}: {outcome}") if self.many else outcome
        return outcome

    def answer(self, outcomes: list[Outcome]) -> Outcome | list[Outcome]:
        return outcomes if self.many else outcomes[0]


class BlockingDetector(ABC):
    """A context manager with the `detect` and `track` calls."""

    gpu: int | None = None
    """The card on which it runs in this process, which then decodes its videos."""

    @overload
    def detect(  # type: ignore[overload-overlap]  # A str is also an iterable of str.
        self,
        images: ImageInput,
        *,
        bgr: bool = False,
        return_errors: Literal[False] = False,
        **options: Unpack[DetectOptions],
    ) -> Result: ...

    @overload
    def detect(  # type: ignore[overload-overlap]
        self,
        images: Iterable[ImageInput],
        *,
        bgr: bool = False,
        return_errors: Literal[False] = False,
        **options: Unpack[DetectOptions],
    ) -> list[Result]: ...

    @overload
    def detect(  # type: ignore[overload-overlap]
        self, images: ImageInput, *, bgr: bool = False, return_errors: bool, **options: Unpack[DetectOptions]
    ) -> Outcome: ...

    @overload
    def detect(
        self, images: Iterable[ImageInput], *, bgr: bool = False, return_errors: bool, **options: Unpack[DetectOptions]
    ) -> list[Outcome]: ...

    def detect(
        self, images: Any, *, bgr: bool = False, return_errors: bool = False, **options: Unpack[DetectOptions]
    ) -> Any:
        """Finds objects in a path, bytes, a Pillow image or an RGB array (`bgr` for OpenCV's). A list gives a list.

        A bad image raises its error. With `return_errors` the error takes its result's place instead.
        """
        call = Call.read(images, bgr, return_errors, options)
        return call.answer(self._run(call))

    def track(
        self,
        source: str | os.PathLike[str],
        *,
        fps: float | None = None,
        lines: Mapping[str, ArrayLike] | None = None,
        zones: Mapping[str, ArrayLike] | None = None,
        track_conf: float | None = None,
        **options: Unpack[DetectOptions],
    ) -> Generator[Result, None, None]:
        """Yields a result for each frame of a video file or URL, with `track_ids`, `frame`, `time` and `events`.

        `lines` and `zones` map names to points, in fractions of the frame. Missing frames give a warning at the end.
        """
        from trtserve.sdk.tracking import VideoOptions, VideoRun
        from trtserve.service.video.regions import Regions

        if unknown := options.keys() - DetectOptions.__annotations__.keys():
            raise TypeError(f"track() has no option {min(unknown)!r}.")
        if not isinstance(source, str | os.PathLike):
            raise InvalidError(f"A video is a path or a URL, not {type(source).__name__}.")
        # `classes` may be an iterator, and every batch needs it.
        thresholds = cast(DetectOptions, Call.read([], False, False, options).query)
        regions = Regions.from_points(lines or {}, zones or {})
        with closing(VideoRun(os.fspath(source), VideoOptions(fps, True, track_conf, regions), self.gpu)) as video:
            yield from video.results(self, thresholds)
            for note in video.notes():
                warnings.warn(note, stacklevel=2)

    @abstractmethod
    def default_conf(self) -> float:
        """The model's stored `conf`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _run(self, call: Call) -> list[Outcome]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


def _class_texts(classes: Any) -> tuple[str, ...]:
    many = isinstance(classes, Iterable) and not isinstance(classes, str)
    texts = tuple(map(str, classes)) if many else (str(classes),)
    if not texts or not all(text.strip() for text in texts):
        raise InvalidError("classes is empty, or has an empty name. Give names or ids, or None for all classes.")
    return texts
