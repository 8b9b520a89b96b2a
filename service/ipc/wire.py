"""What passes between a worker and a runner over their Unix socket.

On connecting, a worker sends the descriptor of its arena. After that it sends one request per picture, which names
the arena slot that holds the picture. The runner answers every request once, and sends its state whenever it changes.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from trtserve.detection.errors import TrtserveError
from trtserve.detection.image.pictures import Picture
from trtserve.detection.packing import pack, unpack
from trtserve.detection.results import Detections, Options
from trtserve.detection.spec import ModelSpec, Record
from trtserve.engines.runtime.protocol import BackendName, Precision
from trtserve.engines.store.manifest import Manifest, Thresholds
from trtserve.engines.store.model_records import Capture, Trial

SLOT_HEADER = 64
"""A slot's picture starts this far in. Its first byte is set when nobody waits for the answer any more."""

STATE, ANSWERS = 1, 2
"""The kinds of frame that a runner sends."""

FOUND, TRUNCATED, STALE, SKIPPED, FAILED, SHAPED, TILES = range(7)
"""An answer's outcome. FOUND, TRUNCATED and SHAPED come from `pack_found`, and FAILED with what `pack_failure` makes.
STALE means that the engine no longer takes requests, and SKIPPED that nobody waited or a shadow was dropped.
TILES comes with what `pack_tiles` makes."""

LIVE, LOW, SHADOW = 0, 1 << 63, 1 << 62
"""A picture's priority. A request names its model's key XOR this, which is the key of a queue in the runner."""

_REQUEST = struct.Struct("<QQII21s")
"""The slot, the model's key, the lengths of the picture and of the options that follow, and the picture's shape."""
_SHAPE = struct.Struct("<IIII?BBB?")
"""The fields of a `Picture` after its data."""
_OPTIONS = struct.Struct("<ddH???Id?")
_FRAME = struct.Struct("<BI")
_TIMES = struct.Struct("<5d?")
_ANSWER = struct.Struct("<QHI")
_STATUS = struct.Struct("<H")
_LENGTH = struct.Struct("<I")
_ROW = np.dtype((np.float32, 6))


class ServedModel(Record):
    """A model and the engine that a runner has loaded for it."""

    name: str
    engine: str
    precision: Precision
    backend: BackendName
    spec: ModelSpec
    defaults: Thresholds
    capture: Capture | None = None
    trial: Trial | None = None
    candidate: "ServedModel | None" = None
    """The same model with the engine on trial. This and `trial` are set only while that engine is loaded."""

    @classmethod
    def of(cls, name: str, manifest: Manifest, defaults: Thresholds, backend: BackendName | None = None) -> Self:
        """A stored engine under a model's name. `backend` is where it runs, by default where it was built."""
        return cls(
            name=name,
            engine=manifest.id,
            precision=manifest.precision,
            backend=backend or manifest.backend,
            spec=manifest.spec,
            defaults=defaults,
        )

    @cached_property
    def key(self) -> int:
        """Names the pair in a request. It is the same on every runner."""
        return model_key(self.name, self.engine)

    def has_candidate(self, engine: str | None) -> bool:
        return self.candidate is not None and self.candidate.engine == engine


def model_key(name: str, engine: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{name}/{engine}".encode()).digest()[:8])


class Failure(Record):
    engine: str
    message: str
    tried: float = 0
    """When the load began, on the monotonic clock that all processes share."""


class RunnerState(Record):
    """`loading` and `failures` are about active engines that are not in `models`; an older one may still be."""

    decodes_jpeg: bool
    models: dict[str, ServedModel]
    loading: tuple[str, ...]
    failures: dict[str, Failure]
    obstacle: str | None
    """Why the runner is not ready."""
    trial_failures: dict[str, Failure] = Field(default_factory=dict)


class BatchTimes(NamedTuple):
    """When a batch began, on the monotonic clock that all processes share, and the seconds in each stage."""

    started: float = 0
    decode: float = 0
    preprocess: float = 0
    inference: float = 0
    nms: float = 0
    alone: bool = False
    """The runner had no other picture meanwhile."""


def pack_options(options: Options, *, sliced: bool = False) -> bytes:
    """The form that `pack_request` takes. It has no slice unless `sliced`, which has the runner cut the tiles."""
    classes = sorted(options.classes or ())
    fixed = (options.conf, options.iou, options.max_det, options.agnostic, options.multi_label, options.masks)
    slicing = (options.slice if sliced else 0, options.overlap)
    return _OPTIONS.pack(*fixed, *slicing, options.classes is not None) + struct.pack(f"<{len(classes)}I", *classes)


@lru_cache(maxsize=1024)
def _unpack_options(data: bytes) -> Options:
    conf, iou, max_det, agnostic, multi_label, masks, side, overlap, filtered = _OPTIONS.unpack_from(data)
    classes = frozenset(index for (index,) in struct.iter_unpack("<I", data[_OPTIONS.size :])) if filtered else None
    return Options(conf, iou, max_det, classes, agnostic, multi_label, masks, side, overlap)


def pack_request(slot: int, key: int, picture: Picture, options: bytes) -> bytes:
    """Asks the engine with this `ServedModel.key` to run the picture that was put in `slot`."""
    across, down = picture.subsampling
    shape = _SHAPE.pack(
        picture.width,
        picture.height,
        picture.stored_width,
        picture.stored_height,
        picture.encoded,
        picture.orientation,
        across,
        down,
        picture.on_device,
    )
    return _REQUEST.pack(slot, key, len(picture.data), len(options), shape) + options


def unpack_requests(data: bytes, arena: memoryview) -> tuple[list[tuple[int, int, Picture, Options]], bytes]:
    """Each whole request's slot, key, picture and options, and the bytes left over. No picture is copied."""
    requests = []
    at = 0
    size = len(data)
    fixed_bytes = _REQUEST.size
    while (options_at := at + fixed_bytes) <= size:
        slot, key, length, options_length, shape = _REQUEST.unpack_from(data, at)
        if options_at + options_length > size:
            break
        at = options_at + options_length
        start = slot + SLOT_HEADER
        content = arena[start : start + length]
        width, height, stored_width, stored_height, encoded, orientation, across, down, on_device = _SHAPE.unpack(shape)
        picture = Picture(
            content, width, height, stored_width, stored_height, encoded, orientation, (across, down), on_device
        )
        requests.append((slot, key, picture, _unpack_options(data[options_at:at])))
    return requests, data[at:]


def pack_found(found: Detections) -> tuple[int, bytes]:
    """An answer's outcome and payload. Plain boxes go as their bare rows, which costs least."""
    if found.masks is None and found.keypoints is None and found.corners is None:
        return TRUNCATED if found.truncated else FOUND, found.rows.tobytes()
    return SHAPED, pack(found)


def unpack_found(outcome: int, payload: bytes) -> Detections:
    """The arrays are views of `payload`."""
    if outcome == SHAPED:
        return unpack(payload)
    return Detections(np.frombuffer(payload, _ROW), outcome == TRUNCATED)


def pack_tiles(found: Iterable[Detections]) -> bytes:
    """Each tile's detections. None at all means that the GPU could not decode the JPEG."""
    return b"".join(_LENGTH.pack(len(packed)) + packed for packed in map(pack, found))


def unpack_tiles(payload: bytes) -> list[Detections]:
    found = []
    at = 0
    while at < len(payload):
        (length,) = _LENGTH.unpack_from(payload, at)
        at += _LENGTH.size + length
        found.append(unpack(payload[at - length : at]))
    return found


def pack_failure(error: TrtserveError) -> bytes:
    """The payload of an answer that is FAILED."""
    return _STATUS.pack(error.status) + str(error).encode(errors="replace")


def unpack_failure(payload: bytes) -> tuple[int, str]:
    """The error's HTTP status and message."""
    (status,) = _STATUS.unpack_from(payload)
    return status, payload[_STATUS.size :].decode()


def pack_answer(slot: int, outcome: int, payload: bytes = b"") -> bytes:
    """One item for `answers_frame`."""
    return _ANSWER.pack(slot, outcome, len(payload)) + payload


def answers_frame(times: BatchTimes, answers: Iterable[bytes]) -> bytes:
    """All of one batch's answers for one worker."""
    body = b"".join(answers)
    return _FRAME.pack(ANSWERS, _TIMES.size + len(body)) + _TIMES.pack(*times) + body


def state_frame(state: RunnerState) -> bytes:
    """Its body is the state as JSON."""
    body = state.model_dump_json().encode()
    return _FRAME.pack(STATE, len(body)) + body


def split_frames(data: bytes) -> tuple[list[tuple[int, bytes]], bytes]:
    """The kind and body of each whole frame from a runner, and the bytes left over."""
    frames = []
    at = 0
    while (body_at := at + _FRAME.size) <= len(data):
        kind, length = _FRAME.unpack_from(data, at)
        if body_at + length > len(data):
            break
        at = body_at + length
        frames.append((kind, data[body_at:at]))
    return frames, data[at:]


def unpack_answers(body: bytes) -> Iterator[tuple[int, int, bytes, BatchTimes]]:
    """The slot, outcome and payload of each answer in a frame, and its batch's times."""
    times = BatchTimes._make(_TIMES.unpack_from(body))
    at = _TIMES.size
    while at < len(body):
        slot, outcome, length = _ANSWER.unpack_from(body, at)
        at += _ANSWER.size + length
        yield slot, outcome, body[at - length : at], times
