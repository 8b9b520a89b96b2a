"""Everything about a server that can be set. Each field is also a variable: `max_images` is TRTSERVE_MAX_IMAGES."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from trtserve.detection.image.decoding import MAX_PIXELS
from trtserve.detection.slicing.tiles import MAX_TILES
from trtserve.detection.spec import checked
from trtserve.engines.runtime.decoders import JpegChoice
from trtserve.engines.runtime.protocol import BackendChoice
from trtserve.engines.store import default_store

_MB = 10**6
_GB = 10**9
_Secret = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
"""One that was made from a file often ends in a newline, which no header can carry."""


class Settings(BaseSettings):
    """`None` leaves a choice to the machine. Times are in seconds. docs/operations.md explains each field."""

    model_config = SettingsConfigDict(env_prefix="TRTSERVE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    store: Path = Field(default_factory=default_store)
    backend: BackendChoice = "auto"
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    admin_token: _Secret | None = Field(None, repr=False)
    api_key: _Secret | None = Field(None, repr=False)

    workers: PositiveInt | None = None
    runners: PositiveInt | None = None
    lanes: PositiveInt | None = None
    max_gpu_bytes: PositiveInt | None = None
    decode_threads: PositiveInt | None = None
    jpeg: JpegChoice = "auto"
    hardware_jpeg: bool = True
    busy_poll: float | None = Field(None, ge=0, le=1)

    max_image_bytes: PositiveInt = 50 * _MB
    max_image_pixels: PositiveInt = MAX_PIXELS
    max_images: PositiveInt = 64
    max_tiles: int = Field(256, ge=1, le=MAX_TILES)
    max_request_bytes: PositiveInt = 200 * _MB
    max_onnx_bytes: PositiveInt = 2 * _GB
    max_archive_bytes: PositiveInt = 20 * _GB
    max_archive_files: PositiveInt = 100_000

    queue_images: PositiveInt = 256
    queue_bytes: PositiveInt = 256 * _MB
    queue_pixels: PositiveInt = 1_000_000_000
    deadline: PositiveFloat = 30
    upload_timeout: PositiveFloat = 120
    keep_alive: PositiveInt = 75

    max_streams: NonNegativeInt = 128
    max_stream_pixels: PositiveInt = 4096 * 3072
    stream_timeout: PositiveFloat = 10
    stream_processes: PositiveInt | None = None
    nvdec: bool = True

    hang_timeout: PositiveFloat = 30
    check_interval: PositiveFloat = 30
    drain_delay: NonNegativeInt = 1
    drain_timeout: PositiveInt = 20

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    access_log: bool = False
    samples_per_second: NonNegativeFloat = 8
    max_sources: NonNegativeInt = 64
    trial_budget: PositiveFloat = 0.05

    @property
    def jpeg_decoder(self) -> JpegChoice:
        return "cpu" if self.jpeg == "auto" and not self.hardware_jpeg else self.jpeg

    @classmethod
    def read(cls, **given: Any) -> Self:
        """The values given that are not `None`, then the environment's, then the defaults."""
        return checked(cls, given, variable)


def variable(field: str) -> str:
    """The environment variable of a setting."""
    return f"TRTSERVE_{field.upper()}"


def past_limit(what: str, limit: int, field: str) -> str:
    """The message for input of more than `limit` bytes."""
    return f"{what} is past the limit of {limit / _MB:g} MB. Send less, or raise {variable(field)}."
