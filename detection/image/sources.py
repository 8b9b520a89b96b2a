"""The forms in which an image is given. A client imports this, so it must not load OpenCV."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtserve.detection.errors import InvalidError
from trtserve.detection.results import Pixels

if TYPE_CHECKING:
    from trtserve.detection.image.pictures import Picture


class DeviceFrame(ABC):
    """A video frame in GPU memory. `width` and `height` are its upright size."""

    width: int
    height: int

    @abstractmethod
    def picture(self) -> "Picture":
        """For an engine on the same card. Keep the frame until that has answered."""

    @abstractmethod
    def pixels(self, step: int = 1) -> Pixels:
        """Fetches it as upright RGB, or only about every `step`th row and column."""

    def __reduce__(self) -> tuple[object, tuple[Pixels]]:
        """A copy, or one that goes to another process, is its pixels."""
        return np.asarray, (self.pixels(),)


ImageFile = Path | bytes
Source = ImageFile | Pixels | DeviceFrame


def read_image(file: ImageFile) -> bytes:
    """The file's bytes."""
    try:
        return file if isinstance(file, bytes) else file.read_bytes()
    except OSError as error:
        raise InvalidError(f"Cannot read {error.filename}: {error.strerror}.") from None


def pixels_in(image: Pixels | DeviceFrame, step: int = 1) -> Pixels:
    """Upright RGB on the host, or only about every `step`th row and column."""
    return image.pixels(step) if isinstance(image, DeviceFrame) else image[::step, ::step]


def size_of(image: Pixels | DeviceFrame) -> tuple[int, int]:
    """Width and height."""
    return (image.width, image.height) if isinstance(image, DeviceFrame) else (image.shape[1], image.shape[0])
