"""The rate of each JPEG decoder of a GPU, with the letterbox and no engine: python -m benchmarks.decoders IMAGES"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from trtserve.calibration.dataset.photos import image_files
from trtserve.detection.image.letterbox import place
from trtserve.detection.image.pictures import Picture, picture_from_header
from trtserve.detection.spec import Head, ModelSpec, Preprocessing
from trtserve.engines.runtime.backends import ask_for_work_queues
from trtserve.engines.runtime.cuda import device, nvjpeg
from trtserve.engines.runtime.cuda.letterbox import GpuLetterbox
from trtserve.engines.runtime.cuda.shared_files import PINNED_BYTES, SharedFiles
from trtserve.engines.runtime.cuda.tensors import DeviceTensor
from trtserve.service.worker.arena import Arena

_SIDE = 640
_SPEC = ModelSpec(
    layout="none",
    height=_SIDE,
    width=_SIDE,
    labels=(),
    preprocessing=Preprocessing(),
    head=Head(coding="xywh", classes=1, levels=()),
)
_INPUT = DeviceTensor(0, (64, _SIDE // 4 + 1, _SIDE // 4 + 1), np.dtype("int8"), 32)
_LANES_AND_BATCHES = ((1, 1), (1, 8), (1, 32), (5, 8), (5, 32))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--seconds", type=float, default=1, help="per row")
    arguments = parser.parse_args()

    ask_for_work_queues(None)
    gpu = device.Device(0)
    jpegs = list(_in_pinned_memory(gpu, sorted(image_files(arguments.images))))
    with gpu.current(), ExitStack() as resources:
        engines = nvjpeg.open_hardware(resources, lanes=5)
        for name, hardware in (("cuda", None), ("hardware", engines))[: 2 if engines else 1]:
            for lanes, batch in _LANES_AND_BATCHES:
                with ThreadPoolExecutor(lanes) as pool:
                    lane = (gpu, hardware, jpegs, batch, arguments.seconds)
                    rates = [pool.submit(_lane_rate, *lane) for _ in range(lanes)]
                rate = sum(each.result() for each in rates)
                print(json.dumps({"decoder": name, "lanes": lanes, "batch": batch, "images_per_second": round(rate)}))


def _in_pinned_memory(gpu: device.Device, files: Sequence[Path]) -> Iterator[Picture]:
    """As many of the baseline JPEGs as fit where a server's worker puts them."""
    descriptor = Arena(PINNED_BYTES).fd
    free = memoryview(SharedFiles(gpu, descriptor))
    for file in files:
        data = file.read_bytes()
        if len(data) <= len(free) and (picture := picture_from_header(data)):
            free[: len(data)] = data
            yield replace(picture, data=free[: len(data)])
            free = free[len(data) :]


def _lane_rate(
    gpu: device.Device, engines: nvjpeg.JpegEngines | None, jpegs: Sequence[Picture], batch: int, seconds: float
) -> float:
    # Streams and kernels are freed with the last reference to them, which must go while the context is current.
    with gpu.current(), ExitStack() as resources:
        return _rate(resources, gpu, engines, cycle(jpegs), batch, seconds)


def _rate(
    resources: ExitStack,
    gpu: device.Device,
    engines: nvjpeg.JpegEngines | None,
    endless: Iterator[Picture],
    batch: int,
    seconds: float,
) -> float:
    stream = device.new_stream()
    letterbox = GpuLetterbox(resources, gpu.architecture, stream, engines, cuda_jpeg=engines is None)
    target = replace(_INPUT, address=device.device_memory(resources, batch * _INPUT.image_bytes, stream))

    def decoded() -> int:
        pictures = list(islice(endless, batch))
        letterbox.enqueue(pictures, [place(each.width, each.height, _SPEC) for each in pictures], _SPEC, target)
        stream.synchronize()
        return batch - len(letterbox.undecoded())

    decoded()
    count = 0
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        count += decoded()
    return count / elapsed


if __name__ == "__main__":
    main()
