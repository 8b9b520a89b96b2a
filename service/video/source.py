"""Decodes a video file or a camera with PyAV. No message of this module holds a URL's password."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer

from trtserve.detection.errors import InvalidError, TooLargeError, TrtserveError, UnavailableError
from trtserve.service.video.addresses import NETWORK_SCHEMES, scheme_of, shown
from trtserve.service.video.conversion import FrameConverter
from trtserve.service.video.frames import Clock, Frame, Sampler
from trtserve.service.video.pace import Pace

if TYPE_CHECKING:
    from trtserve.engines.runtime.cuda.surfaces import Surfaces

_USUAL_RATE = 25
_END_TOLERANCE = 0.5
"""Seconds by which a whole file's packets may end before the length in its header."""
_BLIND_TIMEOUTS = 3
"""The first keyframe may be longer in coming than a packet."""
_HTTP_ONLY = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,crypto",
    # Left out are the formats that open further addresses or listen on ports, such as concat, dash and sdp.
    "format_whitelist": "mpjpeg,mjpeg,jpeg_pipe,hls,mpegts,mov,matroska,avi,flv,h264,hevc,aac",
}
_RTSP_ONLY = {"protocol_whitelist": "tcp,tls,rtp,udp", "format_whitelist": "rtsp,mpegts"}
_OUR_CONTEXT: dict[str, object] = {"current_ctx": "1", "primary_ctx": "0"}
"""FFmpeg refuses to open the primary context itself once TensorRT uses it."""


@dataclass(frozen=True, slots=True)
class SourceOptions:
    timeout: float = 10
    """Seconds that a URL may take to open, and to send each packet."""
    max_pixels: int = 8192 * 4320
    network_only: bool = False
    """Opens only rtsp, rtsps, http and https, and no local file that a redirect or playlist names."""
    transport: Literal["tcp", "udp"] = "tcp"
    """For RTSP."""
    keep_up: bool = False
    """A live source that is decoded too slowly skips packets, and any whose packets give no frames is given up."""
    name: str | None = None
    """What messages call it, in place of its address."""
    gpu: int | None = None
    """The card whose NVDEC decodes it, and keeps its frames. The CPU decodes what that cannot."""


class VideoSource:
    """An open video. One thread at a time may use it."""

    def __init__(self, address: str, options: SourceOptions | None = None) -> None:
        self._options = options or SourceOptions()
        self.name = self._options.name or shown(address)
        self._scheme = scheme_of(address)
        self._surfaces = _surfaces_on(self._options.gpu)
        self._container = self._open(address)
        try:
            self._stream = self._video_stream()
        except TrtserveError:
            self.close()
            raise
        self._unstamped = self._scheme is not None and self._container.format.name == "mpjpeg"
        self.live = self._unstamped or self._scheme not in (None, "file", "http", "https")
        """It sends frames at its own pace, and does not wait for a slow reader."""
        self.rate = float(self._stream.guessed_rate or _USUAL_RATE)
        """Frames a second, as the header has it."""
        self.duration = self._stated_duration()
        self.decoded = 0
        self.damaged = 0
        """Packets that could not be decoded, or only in part."""
        self.skipped = 0
        """Frames that were wanted, but were left undecoded to `keep_up`."""
        self.received = 0.0
        """When the latest packet was read, on the monotonic clock."""
        self._reached = 0.0
        self._problem: str | None = None

    def close(self) -> None:
        self._container.close()

    def frames(self, fps: float | None = None) -> Iterator[Frame]:
        """Up to `fps` frames a second. A URL that stops answering raises `UnavailableError`."""
        clock = Clock(self.rate)
        sampler = Sampler(fps)
        converter = FrameConverter(self._surfaces)
        for packet in self._timely_packets(fps) if self._options.keep_up else self._packets():
            self.received = time.monotonic()
            for frame in self._decode(packet):
                self._check_size(frame.width, frame.height)
                self.decoded += 1
                seconds = clock.time_of(self.received if self._unstamped else frame.time)
                if sampler.wants(seconds):
                    yield Frame(self.decoded, seconds, converter.image(frame))
        if not self.decoded:
            raise InvalidError(f"No frame of {self.name} could be decoded. It is damaged, or its frames are too large.")

    def notes(self) -> list[str]:
        """What the user should know of the frames that were read."""
        notes = [self._problem] if self._problem else []
        if self.damaged:
            notes.append(f"{self.name} is damaged: {self.damaged} of its frames are left out or partly wrong.")
        return notes

    def _open(self, address: str) -> InputContainer:
        # The decoder counts its padding too. This bounds its memory, and `_check_size` holds the limit itself.
        options = {"max_pixels": str(2 * self._options.max_pixels)}
        if self._options.network_only:
            if self._scheme not in NETWORK_SCHEMES:
                raise InvalidError("A camera's URL must start with rtsp://, rtsps://, http:// or https://.")
            options |= _HTTP_ONLY if self._scheme in ("http", "https") else _RTSP_ONLY
        if self._scheme in ("rtsp", "rtsps"):
            options |= {"rtsp_transport": self._options.transport, "allowed_media_types": "video"}
        if self._scheme is None:
            # Without the prefix, FFmpeg would take the start of `12:30.mp4` for a protocol.
            target = f"file:{Path(address).expanduser()}"
        else:
            target = self._scheme + address[len(self._scheme) :]
        timeout = None if self._scheme is None else self._options.timeout
        gpu = self._options.gpu
        nvdec = None if gpu is None else HWAccel("cuda", str(gpu), options=_OUR_CONTEXT, is_hw_owned=True)
        start = time.monotonic()
        try:
            with self._surfaces.gpu.current() if self._surfaces else nullcontext():
                return av.open(target, options=options, timeout=timeout, metadata_errors="replace", hwaccel=nvdec)
        except av.FFmpegError as error:
            failure = self._open_error(error, time.monotonic() - start)
        # Raised out here, it has no link to PyAV's error, which holds the whole URL.
        raise failure

    def _open_error(self, error: av.FFmpegError, seconds: float) -> TrtserveError:
        if self._scheme is not None:
            return UnavailableError(f"Cannot open {self.name}: {self._cause(error, seconds)}.")
        if isinstance(error, av.InvalidDataError | av.EOFError):
            return InvalidError(
                f"{self.name} is not a video, or its index is missing. An MP4 or MOV file that was cut off while it "
                "was recorded or copied has none."
            )
        return InvalidError(f"Cannot open {self.name}: {error.strerror}.")

    def _cause(self, error: av.FFmpegError, seconds: float = 0) -> str:
        # RTSP reports a server that never answers as invalid data.
        if isinstance(error, av.ExitError) or seconds >= self._options.timeout:
            return f"nothing came for {self._options.timeout:g} s"
        return str(error.strerror)

    def _video_stream(self) -> av.VideoStream:
        """The first that is not a cover picture."""
        for stream in self._container.streams.video:
            if stream.disposition & stream.disposition.attached_pic:
                continue
            if stream.codec_context is None:
                raise InvalidError(f"The codec of {self.name} is unknown. Use H.264, H.265, MJPEG, VP9 or MPEG-4.")
            self._check_size(stream.width, stream.height)
            return stream
        raise InvalidError(f"{self.name} has no video in it.")

    def _stated_duration(self) -> float | None:
        if self._container.format.name == "avi" and self._stream.frames and self._stream.time_base:
            # FFmpeg scales the duration of a cut AVI down to what is left.
            return float(self._stream.frames * self._stream.time_base)
        if self.live or not self._container.duration:
            return None
        return self._container.duration / av.time_base

    def _packets(self) -> Iterator["av.Packet[av.VideoStream] | None"]:
        """The video's packets, then None to drain the decoder. The sound counts towards the length that was reached."""
        failure = None
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._reached = max(self._reached, end)
                if packet.stream.index == self._stream.index and packet.size:
                    yield packet  # type: ignore[misc]  # The index has told its kind.
        except av.FFmpegError as error:
            if self._scheme is not None:
                failure = UnavailableError(f"{self.name} broke off: {self._cause(error)}.")
            else:
                self._problem = f"{self.name} cannot be read past {self._reached:.1f} s: {self._cause(error)}."
        else:
            if self.live:
                self._problem = f"{self.name} stopped sending."
            elif self.duration and self._reached < self.duration - max(_END_TOLERANCE, 1.5 / self.rate):
                self._problem = f"{self.name} is cut off: it has {self._reached:.1f} of its {self.duration:.1f} s."
        yield None
        if failure is not None:
            raise failure

    def _timely_packets(self, fps: float | None) -> Iterator["av.Packet[av.VideoStream] | None"]:
        asked = progressed = time.monotonic()
        pace = Pace(asked)
        sampler = Sampler(fps)
        patience = _BLIND_TIMEOUTS * self._options.timeout
        for packet in self._packets():
            now = time.monotonic()
            decoded = self.decoded
            stamp = None if packet is None or self._unstamped else _stamp_of(packet)
            if self.live and packet is not None and pace.skips(now, now - asked, stamp, packet.is_keyframe):
                self.skipped += sampler.wants(now if stamp is None else stamp)
                progressed = now
            else:
                yield packet
            asked = time.monotonic()
            if self.decoded > decoded:
                progressed = asked
            elif asked - progressed > patience:
                raise UnavailableError(f"{self.name} is damaged: for {patience:g} s no frame could be decoded.")

    def _decode(self, packet: "av.Packet[av.VideoStream] | None") -> list[av.VideoFrame]:
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            self._check_size(self._stream.width, self._stream.height)
            self.damaged += 1
            return []
        for frame in frames:
            # Frames that the drain gives have no packet to take it from.
            frame.time_base = self._stream.time_base
        if (packet is not None and packet.is_corrupt) or any(frame.is_corrupt for frame in frames):
            self.damaged += 1
        return frames

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._options.max_pixels:
            raise TooLargeError(
                f"The frames of {self.name} have {width} x {height} pixels, and the limit is "
                f"{self._options.max_pixels:,}. Use a smaller stream, or scale the video down."
            )


def _surfaces_on(gpu: int | None) -> "Surfaces | None":
    if gpu is None:
        return None
    from trtserve.engines.runtime.cuda.surfaces import surfaces_on

    return surfaces_on(gpu)


def _stamp_of(packet: "av.Packet[av.VideoStream]") -> float | None:
    """In the order of decoding."""
    ticks = packet.pts if packet.dts is None else packet.dts
    return None if ticks is None or not packet.time_base else float(ticks * packet.time_base)
