"""Measures what INT8 does to the boxes instead of to each tensor, by one backward pass per photo.

That gives each tensor the range with the least squared error at the detector's output, a cost to rank layers by,
and the pixels that matter when weights are rounded.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from calibration.cache import Arrays
from calibration.distortion import POINTS, Targets
from calibration.gradients import Values, backpropagate
from calibration.histograms import BINS, CENTRES, bin_of
from calibration.network import Convolution, Network, with_outputs
from calibration.photos import Photo
from calibration.placement import Placement
from calibration.qdq import LEVELS, Weights
from calibration.rounding import InputMoments
from calibration.sessions import Session
from calibration.windows import Windows
from detection.letterbox import letterbox
from detection.results import Floats
from detection.spec import ModelSpec

_PHOTOS = 128
"""Only those in which the float model finds something count."""
_PATCHES = 96
_UNIFORM_SHARE = 0.2
"""Of the patches that a layer samples from a photo. The others come from where the gradient is large."""
_NARROWEST = 0.25
"""Of the histogram's range. Few values lie above that, which keeps the measurement of clipping cheap."""
_CLIPPING_CAUTION = 2
"""Clipping is rare, so a sample understates it. Counting it twice did best on photos left out of the tuning."""


@dataclass(frozen=True, slots=True)
class Tuning:
    """Ranges by tensor, weights by convolution, and the estimated points that each tensor loses in INT8."""

    ranges: dict[str, float]
    weights: dict[str, Weights]
    costs: dict[str, float]

    def to_arrays(self) -> Arrays:
        arrays = {f"range {name}": np.array(value) for name, value in self.ranges.items()}
        arrays |= {f"cost {name}": np.array(value) for name, value in self.costs.items()}
        for name, layer in self.weights.items():
            arrays |= {f"integers {name}": layer.integers, f"scales {name}": layer.scales, f"bias {name}": layer.bias}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        def named(kind: str) -> Arrays:
            return {key.removeprefix(kind): value for key, value in arrays.items() if key.startswith(kind)}

        scales, biases = named("scales "), named("bias ")
        return cls(
            {name: float(value) for name, value in named("range ").items()},
            {name: Weights(value, scales[name], biases[name]) for name, value in named("integers ").items()},
            {name: float(value) for name, value in named("cost ").items()},
        )


class _Influence:
    """The distortion that quantizing one tensor causes, to first order, for each of `CENTRES` as its range."""

    def __init__(self, narrowest: float) -> None:
        self._narrowest = narrowest
        self._clipping = np.zeros(BINS)
        self._squared_gradient = 0.0

    def add(self, values: Floats, gradient: Floats) -> None:
        self._squared_gradient += float(np.vdot(gradient, gradient))
        # Clipped values all err the same way, so their effects are summed before they are squared.
        at = np.flatnonzero(np.abs(values) > self._narrowest)
        large = values.ravel()[at]
        pull = np.bincount(bin_of(large), gradient.ravel()[at] * np.sign(large), BINS)[::-1]
        self._clipping += (np.cumsum(pull * CENTRES[::-1]) - CENTRES[::-1] * np.cumsum(pull))[::-1] ** 2

    def distortion(self, caution: float = 1) -> NDArray[np.float64]:
        return caution * self._clipping + self._squared_gradient * (CENTRES / LEVELS) ** 2 / 12


def tune(
    network: Network,
    spec: ModelSpec,
    placement: Placement,
    ranges: Mapping[str, float],
    peaks: Mapping[str, float],
    photos: Sequence[Photo],
    progress: Callable[[float], None],
    *,
    move_ranges: bool,
) -> Tuning:
    """Starts from the histograms' `ranges`. `peaks` names the tensors whose values are rounded, not just copied."""
    influences = {tensor: _Influence(_NARROWEST * ranges[tensor]) for tensor in peaks}
    layers = {layer.output: layer for name, layer in network.convolutions.items() if name in placement.convolutions}
    moments = {layer.name: InputMoments(layer) for layer in layers.values()}
    session = Session(with_outputs(network.model, network.producer))
    random = np.random.default_rng(0)
    used, weight = 0, 0.0
    for number, photo in enumerate(photos, 1):
        image = letterbox(photo.pixels(), spec)[None]
        values = session.run(image) | network.constants | {network.input: image}
        outputs = {name: values[name][0] for name in network.outputs}
        targets = Targets(outputs, spec.head)
        if targets.weight:
            used, weight = used + 1, weight + targets.weight
            for tensor, gradient in backpropagate(network, values, targets.seeds(outputs, random)):
                if tensor in influences:
                    influences[tensor].add(values[tensor], gradient)
                if (layer := layers.get(tensor)) and gradient.any():
                    moments[layer.name].add(_sample_patches(layer, values, gradient, random))
        del values
        progress(max(used / _PHOTOS, number / len(photos)))
        if used == _PHOTOS:
            break
    tuning = Tuning(dict(ranges), {name: layer.best_weights() for name, layer in moments.items()}, {})
    for group in placement.groups:
        members = [tensor for tensor in group if tensor in peaks]
        chosen = ranges[group[0]]
        distortion = np.sum([influences[tensor].distortion(_CLIPPING_CAUTION) for tensor in members], axis=0)
        allowed = (_NARROWEST * chosen < CENTRES) & (max(peaks[tensor] for tensor in members) >= CENTRES)
        if move_ranges and distortion[allowed].any():
            chosen = float(CENTRES[allowed][distortion[allowed].argmin()])
        tuning.ranges.update(dict.fromkeys(group, chosen))
        at = bin_of(np.array([chosen], np.float32))[0]
        if weight:
            tuning.costs.update({name: POINTS * influences[name].distortion()[at] / weight for name in members})
    return tuning


def _sample_patches(layer: Convolution, values: Values, gradient: Floats, random: np.random.Generator) -> Floats:
    importance = np.sqrt(np.einsum("chw,chw->hw", gradient[0], gradient[0]), dtype=np.float64).ravel()
    chances = np.cumsum((1 - _UNIFORM_SHARE) * importance + _UNIFORM_SHARE * importance.mean())
    pixels = np.searchsorted(chances, (np.arange(_PATCHES) + random.random()) / _PATCHES * chances[-1])
    source = values[layer.input][0]
    return Windows.of(layer.node, layer.weights.shape[2:], source.shape[1:], gradient.shape[2:]).patches(source, pixels)
