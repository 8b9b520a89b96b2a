"""Video clips of a moving scene, and cameras that send them on loopback.

A test file that imports `rtsp_server` has it as a fixture:

with Publisher(rtsp_server.url("door"), write_clip(path, moving_scene())):
    VideoSource(rtsp_server.url("door"))
"""

import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import av
import numpy as np
import pytest

from tests.servers import wait_until
from trtserve.service.demo.scenes import draw_scene

RATE = 10
_ENCODERS = {
    "libx264": {"preset": "ultrafast", "crf": "16", "g": "5"},
    "libx265": {"preset": "ultrafast", "crf": "16", "x265-params": "log-level=none:pools=1"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}


def moving_scene(frames=20, step=8, seed=5000):
    """RGB frames of a demo scene, which moves to the right by `step` pixels in each."""
    pixels = draw_scene(seed).pixels
    room = (frames - 1) * step
    return [np.pad(pixels, ((0, 0), (at * step, room - at * step), (0, 0)), mode="edge") for at in range(frames)]


def write_clip(
    path, frames, codec="libx264", *, times=None, rotation=None, colour=None, options=None, pixel_format=None, **muxer
):
    """`rotation` is degrees counter-clockwise, and whether to mirror. `colour` is a `Colorspace` and a `ColorRange`."""
    with av.open(f"file:{path}", "w", muxer.pop("format", None), container_options=muxer) as output:
        stream = output.add_stream(codec, RATE, _ENCODERS.get(codec, {}) | (options or {}))
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = pixel_format or ("yuvj420p" if codec == "mjpeg" else "yuv420p")
        stream.bit_rate = 4_000_000
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            if colour:
                frame = frame.reformat(format="yuv420p", dst_colorspace=colour[0], dst_color_range=colour[1])
                if not index:
                    stream.colorspace = frame.colorspace
                    stream.color_range = frame.color_range
            frame.pts = round(times[index] * 1000) if times else index
            frame.time_base = Fraction(1, 1000 if times else RATE)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


class RtspServer:
    """mediamtx, with RTSP over TCP on loopback as its only listener. With a `password`, the user is `admin`."""

    def __init__(self, password=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._password = password

    def url(self, path):
        credentials = f"admin:{self._password}@" if self._password else ""
        return f"rtsp://{credentials}127.0.0.1:{self.port}/{path}"

    def __enter__(self):
        """May be entered again, at the same address."""
        program = shutil.which("mediamtx") or pytest.skip("needs mediamtx")
        self._folder = tempfile.TemporaryDirectory(prefix="mediamtx")
        user = {"user": "admin", "pass": self._password} if self._password else {"user": "any"}
        settings = dict.fromkeys(("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"), False)
        settings |= {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [user | {"permissions": [{"action": "publish"}, {"action": "read"}]}],
            "paths": {"all_others": {}},
        }
        config = Path(self._folder.name) / "mediamtx.yml"
        config.write_text(json.dumps(settings))
        self._log = config.with_name("log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen([program, config], cwd=config.parent, stdout=log, stderr=log)
        try:
            wait_until(self._is_listening)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def _is_listening(self):
        assert self.process.poll() is None, self._log.read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


@pytest.fixture(scope="module")
def rtsp_server():
    with RtspServer(password="s3cret") as server:
        yield server


class Publisher:
    """Sends a clip without B-frames to an RTSP server at its own pace, in a loop, and comes back after an outage."""

    def __init__(self, url, clip):
        self._url = url
        self._clip = clip
        self.sending = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)

    def __enter__(self):
        self._thread.start()
        if not self.sending.wait(60):
            self.__exit__()
            pytest.fail("the RTSP server did not take the clip")
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def _keep_sending(self):
        while not self._stopped.is_set():
            with suppress(av.FFmpegError):
                self._send()
            self.sending.clear()
            self._stopped.wait(0.1)

    def _send(self):
        options = {"rtsp_transport": "tcp", "timeout": "10000000"}
        with av.open(str(self._clip)) as clip, av.open(self._url, "w", "rtsp", container_options=options) as output:
            stream = output.add_stream_from_template(clip.streams.video[0])
            packets = [(bytes(packet), packet.is_keyframe) for packet in clip.demux(video=0) if packet.size]
            start = time.monotonic()
            for index in count():
                data, is_keyframe = packets[index % len(packets)]
                packet = av.Packet(data)
                packet.stream = stream
                packet.is_keyframe = is_keyframe
                packet.time_base = Fraction(1, RATE)
                packet.pts = packet.dts = index
                output.mux(packet)
                self.sending.set()
                if self._stopped.wait(start + (index + 1) / RATE - time.monotonic()):
                    return


@contextmanager
def http_camera(answer):
    """Yields the URL of a server on loopback. `answer(path)` gives a status, headers and an iterable of bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, chunks = answer(self.path)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks:
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def mjpeg_reply(jpegs):
    """An answer for `http_camera`, as a camera's MJPEG route gives it."""
    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
    parts = (head % len(jpeg) + jpeg + b"\r\n" for jpeg in jpegs)
    return 200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"}, parts
