"""Chooses and opens a back end, importing its libraries only then."""

import logging
import os
from dataclasses import dataclass
from functools import cache

from trtserve.detection.errors import InvalidError
from trtserve.engines.runtime.decoders import JpegChoice
from trtserve.engines.runtime.installed import DriverError, installed_driver, installed_libraries
from trtserve.engines.runtime.protocol import Backend, BackendChoice, BackendName
from trtserve.engines.runtime.requirements import Driver, Libraries, obstacle, usable_cards

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Selection:
    """The back end to use, a sentence that says why, and how many devices it has."""

    name: BackendName
    reason: str
    devices: int = 1
    unexpected: bool = False
    """It is the CPU, although a GPU or the libraries for one are there."""


def select_backend(choice: BackendChoice) -> Selection:
    """Decides without making a CUDA context, so a supervisor may call it. `tensorrt` never falls back."""
    if choice == "cpu":
        return Selection("cpu", "It was asked for.")
    selection = best_backend()
    if selection.name == "cpu" and choice == "tensorrt":
        raise InvalidError(
            f"The tensorrt back end cannot run. {selection.reason} `trtserve doctor` shows what is there."
        )
    if selection.unexpected:
        _warn_once(selection.reason)
    return selection


def best_backend() -> Selection:
    """What `auto` takes on this machine."""
    try:
        return selection_for(installed_driver(), installed_libraries())
    except DriverError as error:
        return Selection("cpu", str(error), unexpected=True)


def selection_for(driver: Driver | None, libraries: Libraries) -> Selection:
    """What `auto` takes with these."""
    if driver is None:
        return Selection("cpu", "No NVIDIA GPU or driver was found.", unexpected=not libraries.missing)
    if problem := obstacle(driver, libraries):
        return Selection("cpu", problem, unexpected=True)
    devices = usable_cards(driver)
    reason = f"Found TensorRT and {devices} NVIDIA {'GPUs' if devices > 1 else 'GPU'}."
    if devices < len(driver.cards):
        reason += f" {driver.cards[devices]} is too old, so it and any after it are not used."
    return Selection("tensorrt", reason, devices)


def open_backend(
    name: BackendName,
    device: int = 0,
    lanes: int | None = None,
    jpeg: JpegChoice = "auto",
    max_gpu_bytes: int | None = None,
) -> Backend:
    """Opens one device. The caller closes it."""
    if name == "cpu":
        from trtserve.engines.runtime.cpu import CpuBackend

        return CpuBackend(lanes)
    from trtserve.engines.runtime.cuda.backend import GpuBackend

    ask_for_work_queues(lanes)
    return GpuBackend(device, lanes, jpeg, max_gpu_bytes)


def ask_for_work_queues(lanes: int | None) -> None:
    """A process that will open several lanes calls this before `select_backend`, which starts the driver."""
    if lanes != 1:
        # On CUDA's default 8 work queues, nvJPEG's streams wait behind other lanes' engines and lose a third of
        # their speed. A card has only so many, so a process with one lane, such as a build, leaves them to servers.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@cache
def _warn_once(reason: str) -> None:
    _log.warning("Falling back to the CPU, which is far slower than a GPU. %s", reason)
