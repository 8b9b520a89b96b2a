"""What a stream is told to do, and what it says of itself."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trtserve.detection.errors import InvalidError
from trtserve.detection.spec import Record
from trtserve.detection.tasks import MaskForm
from trtserve.service.streams.urls import FIELDS, HIDDEN, check_url, masked
from trtserve.service.video.records import Counts
from trtserve.service.video.regions import Regions
from trtserve.service.worker.query import DetectQuery

_MOST_REGIONS = 32
Points = dict[str, list[tuple[float, float]]]
_GivenPoints = dict[str, list[float] | list[tuple[float, float]]]
State = Literal["connecting", "running", "reconnecting", "failed"]
Condition = Literal["ok", "black", "frozen"]


class StreamFields(Record):
    url: str = Field(repr=False, description="The camera: rtsp, rtsps, http or https.")
    model: str
    fps: float | None = Field(None, ge=0.01, le=1000, description="Use the first frame of each 1/fps seconds.")
    transport: Literal["tcp", "udp"] = Field("tcp", description="For RTSP.")
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None
    classes: list[str | int] | str | None = None
    agnostic: bool | None = None
    multi_label: bool | None = None
    mask: MaskForm | None = None
    track_conf: Annotated[float, Field(ge=0, le=1)] | None = Field(None, description="The score that starts a track.")
    lines: _GivenPoints = Field({}, description="By name: x1, y1, x2, y2 in fractions of the frame, flat or in pairs.")
    zones: _GivenPoints = Field({}, description="By name: 3 to 100 points.")
    mqtt: str | None = Field(None, repr=False, description="A broker's mqtt or mqtts URL. Its path is the topic.")
    webhook: str | None = Field(None, repr=False, description="Each event is posted to this URL.")


class StreamSettings(StreamFields):
    """The body of a PUT. A value that cannot be used raises `InvalidError`."""

    @field_validator(*FIELDS)
    @classmethod
    def _is_usable(cls, url: str | None, info: ValidationInfo) -> str | None:
        if url is not None:
            url = url.strip()
            check_url(str(info.field_name), url)
        return url

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if len(self.lines) + len(self.zones) > _MOST_REGIONS:
            raise InvalidError(f"A stream may have {_MOST_REGIONS} lines and zones in all.")
        self.query()
        self.regions()
        return self

    def query(self) -> DetectQuery:
        return DetectQuery(**self.model_dump(include=set(DetectQuery.model_fields), exclude_none=True))

    def regions(self) -> Regions:
        return Regions.from_points(self.lines, self.zones)

    def shown(self) -> dict[str, Any]:
        """Without secrets. A PUT of this changes nothing."""
        return dict(self) | {field: masked(field, url) for field in FIELDS if (url := getattr(self, field))}

    def unmasked(self, before: "StreamSettings | None") -> Self:
        """A URL that is given as `shown` had it stands for the one before."""
        restored = {}
        for field in FIELDS:
            url = getattr(self, field)
            earlier = getattr(before, field, None)
            if url and earlier and url == masked(field, earlier):
                restored[field] = earlier
            elif url and HIDDEN in url and url == masked(field, url):
                raise InvalidError(f"{field} has {HIDDEN} in place of a secret. Give the whole URL.")
        return self.model_copy(update=restored)


class Stream(Record):
    """A stream in the store."""

    name: str
    id: str
    """Tells it from an earlier stream of the same name."""
    slot: int
    """The lowest number that was free. It says which of a server's processes runs the stream."""
    settings: StreamSettings


class SinkStatus(Record):
    sent: int = 0
    lost: int = 0
    detail: str | None = Field(None, description="Why it takes no events now.")


class StreamStatus(Record):
    name: str
    model: str
    state: State = "connecting"
    detail: str | None = Field(None, description="Why it is not running.")
    server: str | None = Field(None, description="The host name of the replica that runs it.")
    engine: str | None = None
    width: int | None = None
    height: int | None = None
    decoder: Literal["nvdec", "cpu"] | None = Field(None, description="nvdec if its frames stay on the GPU.")
    picture: Condition | None = None
    frames: int = Field(0, description="Frames that were detected and tracked.")
    dropped: int = Field(0, description="Frames that were left out to keep up, or while there was no engine.")
    damaged: int = Field(0, description="Packets that could not be decoded, or only in part.")
    reconnects: int = 0
    counts: Counts = Field({"lines": {}, "zones": {}}, description="By line or zone, then direction, then class.")
    lines: Points = Field({}, description="The points of each.")
    zones: Points = Field({}, description="The points of each.")
    sinks: dict[str, SinkStatus] = Field({}, description="Of mqtt and webhook, since this server took it up.")


class Checkpoint(Record):
    """Kept in the store by whoever runs a stream, for the other replicas and for whoever runs it next."""

    id: str
    instance: str
    """The name of that server's private folder."""
    written: float
    """Unix time, or 0 once the stream has been given up."""
    last_track: int
    status: StreamStatus


def points_of(regions: Regions) -> dict[str, Points]:
    """The `lines` and `zones` of a status."""
    return {
        "lines": {line.name: list(line.points) for line in regions.lines},
        "zones": {zone.name: list(zone.points) for zone in regions.zones},
    }
