"""One camera's decoding thread. It reconnects for ever, and holds only the last few frames."""

import asyncio
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from trtserve.detection.errors import TrtserveError, UnavailableError
from trtserve.engines.runtime.protocol import DeviceError
from trtserve.service.ipc.instance import YIELDING
from trtserve.service.video.frames import Frame
from trtserve.service.video.source import SourceOptions, VideoSource

_FIRST_WAIT = 0.25
_LONGEST_WAIT = 5.0
_SETTLED_AFTER = 5.0
_MOST_FRAMES = 4
"""Takes up a burst from the network."""
_OLDEST_SECONDS = 0.25
_HIGHEST_RATE = 120
"""Some headers give their clock's rate in place of the frames'."""


@dataclass(frozen=True, slots=True)
class LiveFrame:
    frame: Frame
    received: float
    """When its last packet was read, on the monotonic clock."""
    connection: int
    rate: float


class Reader:
    """Make it on the event loop. `count` is called in its thread, with `dropped`, `damaged` or `reconnects`."""

    def __init__(self, url: str, fps: float | None, options: SourceOptions, count: Callable[[str, int], None]) -> None:
        self.problem: TrtserveError | None = None
        """Why no frames come."""
        self._url = url
        self._fps = fps
        self._options = options
        self._count = count
        self._connection = 0
        self._seconds = 0.0
        """Of video on this connection."""
        self._waiting: deque[LiveFrame] = deque()
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_reading, name="camera", daemon=True).start()

    async def wait(self) -> None:
        """Returns when a frame waits, or the camera has failed again."""
        if not self._waiting:
            self._changed.clear()
            await self._changed.wait()

    def take(self) -> LiveFrame | None:
        """The oldest frame that is still fresh, or else the newest."""
        too_old = time.monotonic() - _OLDEST_SECONDS
        with self._lock:
            while len(self._waiting) > 1 and self._waiting[0].received < too_old:
                self._drop_oldest()
            return self._waiting.popleft() if self._waiting else None

    def close(self) -> None:
        """The thread ends by itself, once the read under way does."""
        self._stopped.set()

    def _keep_reading(self) -> None:
        # On Linux, niceness belongs to the thread that sets it.
        os.nice(YIELDING)
        wait = _FIRST_WAIT
        while True:
            try:
                self._read()
            except DeviceError as error:
                self.problem = UnavailableError(f"{error} The CPU decodes {self._options.name} from now on.")
                self._options = replace(self._options, gpu=None)
            except TrtserveError as error:
                self.problem = error.with_traceback(None)
            except Exception as error:
                # Its text might hold the URL.
                self.problem = TrtserveError(f"Reading the camera failed with {type(error).__name__}.")
            self._wake()
            if self._seconds > _SETTLED_AFTER:
                wait = _FIRST_WAIT
            # Cameras behind one recorder would otherwise all come back in the same moment.
            if self._stopped.wait(wait * random.uniform(0.75, 1)):
                return
            wait = min(2 * wait, _LONGEST_WAIT)
            self._count("reconnects", 1)

    def _read(self) -> None:
        """One connection, to its end."""
        self._connection += 1
        self._seconds = 0.0
        self._losses = {"dropped": 0, "damaged": 0}
        with closing(VideoSource(self._url, self._options)) as source:
            rate = min(source.rate, self._fps or _HIGHEST_RATE, _HIGHEST_RATE)
            started = time.monotonic()
            try:
                for frame in source.frames(self._fps):
                    self._seconds = frame.time
                    # A playlist's segments come all at once, and are played at their own pace.
                    if self._stopped.wait(0 if source.live else started + frame.time - time.monotonic()):
                        return
                    self._count_losses(source)
                    received = source.received if source.live else time.monotonic()
                    self._put(LiveFrame(frame, received, self._connection, rate))
            finally:
                self._count_losses(source)
            self.problem = UnavailableError(f"{source.name} stopped sending.")

    def _count_losses(self, source: VideoSource) -> None:
        for what, total in (("dropped", source.skipped), ("damaged", source.damaged)):
            if total > self._losses[what]:
                self._count(what, total - self._losses[what])
                self._losses[what] = total

    def _put(self, live: LiveFrame) -> None:
        self.problem = None
        with self._lock:
            if len(self._waiting) == _MOST_FRAMES:
                self._drop_oldest()
            self._waiting.append(live)
        self._wake()

    def _drop_oldest(self) -> None:
        self._waiting.popleft()
        self._count("dropped", 1)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The process is ending.
            self._loop.call_soon_threadsafe(self._changed.set)
