"""Decodes in a thread of its own, while the engine works on earlier frames."""

import threading
from collections import deque
from collections.abc import Iterator

from trtserve.detection.image.sources import size_of
from trtserve.service.video.frames import Frame

_MOST_FRAMES = 32
_MOST_BYTES = 200_000_000
"""32 frames of 1080p."""
_MOST_LIVE_FRAMES = 8
"""Takes up a burst from the network."""


class ReadAhead:
    """A file waits for its reader. A live source loses its oldest frames instead, so that its delay never grows."""

    def __init__(self, frames: Iterator[Frame], *, live: bool) -> None:
        self.dropped = 0
        self._live = live
        self._waiting: deque[Frame] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._read, args=(frames,), name="decode", daemon=True)
        self._thread.start()

    def batches(self) -> Iterator[list[Frame]]:
        """Whatever is decoded by then; live frames singly, which spreads the drops evenly. An error comes last."""
        while batch := self._take():
            yield batch
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Waits for the read under way, so that the source may be closed next."""
        self._end()
        self._thread.join()

    def _take(self) -> list[Frame]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            count = min(len(self._waiting), 1 if self._live else _MOST_FRAMES)
            self._changed.notify_all()
            return [self._waiting.popleft() for _ in range(count)]

    def _read(self, frames: Iterator[Frame]) -> None:
        try:
            for frame in frames:
                if not self._put(frame):
                    break
        except Exception as error:
            self._error = error
        finally:
            self._end()

    def _put(self, frame: Frame) -> bool:
        """Whether more frames are wanted."""
        width, height = size_of(frame.image)
        room = min(_MOST_LIVE_FRAMES if self._live else _MOST_FRAMES, max(1, _MOST_BYTES // (3 * width * height)))
        with self._changed:
            while self._live and len(self._waiting) >= room:
                self._waiting.popleft()
                self.dropped += 1
            self._changed.wait_for(lambda: len(self._waiting) < room or self._ended)
            self._waiting.append(frame)
            self._changed.notify_all()
            return not self._ended

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
