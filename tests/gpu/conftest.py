"""These tests need a card. GPU modules are imported inside fixtures, so that the tests are collected anywhere."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import trtserve
from trtserve.detection.image.letterbox import place
from trtserve.engines.runtime.backends import open_backend, select_backend
from trtserve.engines.runtime.cuda.tensors import DeviceTensor
from trtserve.service.demo import DETECTOR
from trtserve.service.settings import Settings


@pytest.fixture(scope="session", autouse=True)
def _needs_a_card():
    selection = select_backend("auto")
    if selection.name != "tensorrt":
        pytest.skip(f"needs a GPU. {selection.reason}")


@pytest.fixture
def gpu():
    """A current context, a stream, and a stack that frees what a test allocates."""
    from trtserve.engines.runtime.cuda import device

    card = device.Device(0)
    with card.current(), ExitStack() as resources:
        yield SimpleNamespace(
            device=device, architecture=card.architecture, resources=resources, stream=device.new_stream()
        )


@pytest.fixture(params=["hardware", "cuda"])
def decoder(request):
    """A test that sends no JPEG chooses "cpu"."""
    return request.param


@pytest.fixture
def run(gpu, decoder):
    """Letterboxes pictures, and returns the input as grey levels, with the positions of those left to the CPU."""
    from trtserve.engines.runtime.cuda import nvjpeg
    from trtserve.engines.runtime.cuda.letterbox import GpuLetterbox

    engines = nvjpeg.open_hardware(gpu.resources) if decoder == "hardware" else None
    if decoder == "hardware" and engines is None:
        pytest.skip("needs a GPU with JPEG engines")
    kernel = GpuLetterbox(gpu.resources, gpu.architecture, gpu.stream, engines, cuda_jpeg=decoder == "cuda")

    def letterboxed(pictures, spec, dtype="float32", vector=1):
        shape = (3, spec.height, spec.width) if vector == 1 else (64, spec.height // 4 + 1, spec.width // 4 + 1)
        result = np.full((len(pictures), *shape), 77, dtype)
        with ExitStack() as resources:
            address = gpu.device.device_memory(resources, result.nbytes, gpu.stream)
            gpu.device.upload(address, result, gpu.stream)
            gpu.stream.synchronize()
            placements = [place(picture.width, picture.height, spec) for picture in pictures]
            kernel.enqueue(pictures, placements, spec, DeviceTensor(address, shape, result.dtype, vector))
            gpu.device.download(result, address, gpu.stream)
        levels = result + 128.0 if dtype == "int8" else result.astype(np.float32) / spec.preprocessing.scale
        return np.rint(levels), kernel.undecoded()

    return letterboxed


@pytest.fixture(scope="session")
def backend():
    opened = open_backend("tensorrt", jpeg=Settings.read().jpeg_decoder)
    yield opened
    opened.close()


@pytest.fixture(scope="session")
def gpu_store(made_once):
    """The folder of a store whose model `demo` is the demo detector in FP16. Tests must not change it."""
    options = {"backend": "tensorrt", "precision": "fp16", "optimization_level": 0, "max_batch": 8}
    return made_once("gpu", lambda folder: trtserve.build(DETECTOR, name="demo", store=folder, **options))
