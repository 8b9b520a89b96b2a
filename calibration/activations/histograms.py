"""Histograms of activations' magnitudes, streamed a few photos at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trtserve.calibration.dataset.photos import Photo
from trtserve.calibration.graph.network import Network, with_outputs
from trtserve.calibration.graph.sessions import Session
from trtserve.calibration.parallel import parallel_map
from trtserve.detection.errors import InvalidError
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.results import Floats
from trtserve.detection.spec import ModelSpec

# A bin is the top bits of a float: 128 bins to each doubling, from 2**-16 to 2**20. So no first pass has to find the
# range, and the histograms of tensors that share a scale can be added.
_SHIFT = 16
_EXPONENT_BIAS = 127
_BINS_PER_DOUBLING = 128
_FIRST = (_EXPONENT_BIAS - 16) * _BINS_PER_DOUBLING
_LAST = (_EXPONENT_BIAS + 20) * _BINS_PER_DOUBLING
BINS = _LAST - _FIRST
EDGES = (np.arange(_FIRST, _LAST + 1, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
CENTRES = (EDGES[:-1] + EDGES[1:]) / 2

_STRIDE = 11
"""Each photo adds every 11th value, from a start that moves. Being prime, this favours no row or column."""


@dataclass(frozen=True, slots=True)
class ActivationHistogram:
    """`counts` follows `EDGES`, and leaves out what is too near zero to matter. `peak` is exact."""

    counts: NDArray[np.float64]
    peak: float

    def __add__(self, other: "ActivationHistogram") -> "ActivationHistogram":
        return ActivationHistogram(self.counts + other.counts, max(self.peak, other.peak))


def bin_of(values: Floats) -> NDArray[np.int32]:
    """The bin of each value's magnitude."""
    bins: NDArray[np.int32] = (np.abs(values).view(np.int32) >> _SHIFT) - _FIRST
    return bins.clip(0, BINS - 1, out=bins)


def collect_histograms(
    network: Network,
    spec: ModelSpec,
    tensors: Sequence[str],
    photos: Sequence[Photo],
    progress: Callable[[float], None],
) -> dict[str, ActivationHistogram]:
    """Runs the photos through the float graph. Memory does not grow with their number."""
    session = Session(with_outputs(network.model, tensors))

    def observe(number: int) -> list[ActivationHistogram]:
        photo = photos[number]
        values = session.run(letterbox(photo.pixels(), spec)[None], tensors)
        return [_of_one_photo(values.pop(tensor).ravel(), number, tensor, photo) for tensor in tensors]

    counts = np.zeros((len(tensors), BINS))
    peaks = np.zeros(len(tensors))
    observed = parallel_map(observe, range(len(photos)), network.activation_bytes(tensors))
    for done, histograms in enumerate(observed, 1):
        for index, histogram in enumerate(histograms):
            counts[index] += histogram.counts
            peaks[index] = max(peaks[index], histogram.peak)
        progress(done / len(photos))
    counts[:, 0] = 0
    return {tensor: ActivationHistogram(counts[index], float(peaks[index])) for index, tensor in enumerate(tensors)}


def _of_one_photo(values: Floats, number: int, tensor: str, photo: Photo) -> ActivationHistogram:
    peak = np.maximum(values.max(), -values.min())
    if not np.isfinite(peak):
        raise InvalidError(
            f"The float model computes NaN or infinity in {tensor} for {photo.path.name}. Export it again."
        )
    counts = np.bincount(bin_of(values[number % _STRIDE :: _STRIDE]), minlength=BINS)
    return ActivationHistogram(counts.astype(np.float64), float(peak))
