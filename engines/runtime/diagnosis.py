"""Finds out which parts of the GPU stack are installed and work."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trtserve.detection.errors import TrtserveError
from trtserve.engines.runtime.installed import DriverError, installed_driver, installed_libraries
from trtserve.engines.runtime.requirements import Driver, extra_for, obstacle, usable_cards


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    found: bool
    detail: str
    remedy: str = ""


def diagnose() -> list[Finding]:
    """Tries each part for real. One that fails, for whatever reason, does not hide the others."""
    driver = None
    with suppress(DriverError):
        driver = installed_driver()
    extra = f"Install trtserve with its `{extra_for(driver)}` extra, or see docs/install.md."
    findings = [
        _try("NVIDIA driver", _driver, "Install driver 580 or newer, or 535 for CUDA 12. In Docker, add `--gpus all`."),
        _try("PyCUDA", _pycuda, f"{extra} Compiling PyCUDA needs the CUDA toolkit and g++. conda-forge has it built."),
        _try("TensorRT", lambda: importlib.import_module("tensorrt").__version__, extra),
        _try("NVRTC", lambda: _nvrtc(driver), extra),
        _try("nvJPEG", _nvjpeg, f"{extra} Only TRTSERVE_JPEG=hardware needs it."),
    ]
    return [*findings, _fit(driver)] if driver else findings


def _try(name: str, probe: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, True, probe())
    except Exception as error:
        return Finding(name, False, (str(error).splitlines() or [type(error).__name__])[0], remedy)


def _fit(driver: Driver) -> Finding:
    if problem := obstacle(driver, installed_libraries()):
        return Finding("Versions", False, "The card, the driver and the libraries do not go together.", problem)
    return Finding("Versions", True, "The card, the driver and the libraries go together.")


def _driver() -> str:
    driver = installed_driver()
    if driver is None:
        raise TrtserveError("No NVIDIA GPU or driver was found.")
    return "CUDA {}.{}: {}".format(*driver.cuda, ", ".join(map(str, driver.cards)))


def _pycuda() -> str:
    version = importlib.import_module("pycuda").VERSION_TEXT
    from trtserve.engines.runtime.cuda.device import Device

    return f"{version}, opens a GPU of sm_{Device(0).architecture}"


def _nvrtc(driver: Driver | None) -> str:
    from cuda.bindings import nvrtc

    version = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    _, architectures = nvrtc.nvrtcGetSupportedArchs()
    for card in driver.cards[: usable_cards(driver)] if driver else ():
        if card.architecture not in architectures:
            raise TrtserveError(f"NVRTC {version} cannot compile for {card}.")
    return version


def _nvjpeg() -> str:
    from trtserve.engines.runtime.cuda import nvjpeg
    from trtserve.engines.runtime.cuda.device import Device

    nvjpeg.library()
    with Device(0).current(), ExitStack() as resources:
        hardware = nvjpeg.open_hardware(resources)
    return "decodes in hardware" if hardware else "this GPU has no JPEG engine"
