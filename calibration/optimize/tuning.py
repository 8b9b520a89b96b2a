"""Measures what INT8 does to the boxes instead of to each tensor, by one backward pass per photo.

That gives each tensor the range with the least squared error at the detector's output, a cost to rank layers by,
and the pixels that matter when weights are rounded.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

import numpy as np

from trtserve.calibration.cache import Arrays
from trtserve.calibration.dataset.photos import Photo
from trtserve.calibration.graph.network import Convolution, Network, with_outputs
from trtserve.calibration.graph.placement import QdqPlacement
from trtserve.calibration.graph.qdq import Weights
from trtserve.calibration.graph.sessions import Session
from trtserve.calibration.loss.distortion import Targets
from trtserve.calibration.optimize.gradients import Values, backpropagate
from trtserve.calibration.optimize.rounding import InputMoments
from trtserve.calibration.optimize.sensitivity import Candidates, Effect, Influence
from trtserve.calibration.optimize.windows import Windows
from trtserve.calibration.parallel import parallel_map
from trtserve.detection.image.letterbox import letterbox
from trtserve.detection.results import Floats
from trtserve.detection.spec import ModelSpec

_PHOTOS = 128
"""Only those in which the float model finds something count."""
_PATCHES = 96
_UNIFORM_SHARE = 0.2
"""Of the patches that a layer samples from a photo. The others come from where the gradient is large."""
_NARROWEST = 0.25
"""Of the histogram's range."""
_CANDIDATES = 48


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


@dataclass(frozen=True, slots=True)
class _Forward:
    """One photo's tensors, and all that is random in its backward pass."""

    values: Values
    weight: float
    seeds: Mapping[str, Floats]
    phases: Mapping[str, float]
    """Where each convolution's sample of patches starts, by its output."""


@dataclass(frozen=True, slots=True)
class _Measured:
    """One photo's effects by tensor, and patches by convolution."""

    weight: float
    effects: dict[str, Effect]
    patches: dict[str, Floats]


def tune(
    network: Network,
    spec: ModelSpec,
    placement: QdqPlacement,
    ranges: Mapping[str, float],
    peaks: Mapping[str, float],
    photos: Sequence[Photo],
    progress: Callable[[float], None],
    *,
    move_ranges: bool,
) -> Tuning:
    """Starts from the histograms' `ranges` and `peaks`, by tensor. If nothing is detected, there are no costs."""
    count = _CANDIDATES if move_ranges else 0
    silencing = _silencing_tensors(network, spec)
    candidates = {
        group: _candidates(ranges[group[0]], peaks[group[0]], count, 1 if group[0] in silencing else _NARROWEST)
        for group in placement.groups
    }
    influences = {
        tensor: Influence(candidates[group]) for group in candidates for tensor in group if tensor in placement.rounded
    }
    layers = {layer.output: layer for name, layer in network.convolutions.items() if name in placement.convolutions}
    moments = {layer.name: InputMoments(layer) for layer in layers.values()}
    weight = 0.0
    passes = islice(_forward_passes(network, spec, layers, photos, progress), _PHOTOS)
    backward = partial(_backward_pass, network, influences, layers)
    # Sums go in the photos' order, so the result does not depend on the threads.
    for measured in parallel_map(backward, passes, network.activation_bytes(network.producer)):
        weight += measured.weight
        for tensor, effect in measured.effects.items():
            influences[tensor].add_effect(effect)
        for name, patches in measured.patches.items():
            moments[name].add(patches)
    tuning = Tuning(dict(ranges), {name: layer.best_weights() for name, layer in moments.items()}, {})
    if not weight:
        return tuning
    for group in placement.groups:
        members = {tensor: influences[tensor] for tensor in group if tensor in influences}
        best = np.sum([member.distortion(cautious=True) for member in members.values()], axis=0).argmin()
        tuning.ranges.update(dict.fromkeys(group, float(candidates[group].ranges[best])))
        tuning.costs.update({tensor: member.distortion()[best] / weight for tensor, member in members.items()})
    return tuning


def _forward_passes(
    network: Network,
    spec: ModelSpec,
    layers: Container[str],
    photos: Sequence[Photo],
    progress: Callable[[float], None],
) -> Iterator[_Forward]:
    """Of the photos in which the model finds something. `layers` are the convolutions' outputs."""
    session = Session(with_outputs(network.model, network.producer))
    random = np.random.default_rng(0)
    backwards = [node.output[0] for node in reversed(network.nodes) if node.output[0] in layers]
    used = 0
    for number, photo in enumerate(photos, 1):
        image = letterbox(photo.pixels(), spec)[None]
        values = session.run(image) | network.constants | {network.input: image}
        outputs = {name: values[name][0] for name in network.outputs}
        targets = Targets(outputs, spec.head)
        used += bool(targets.weight)
        progress(max(used / _PHOTOS, number / len(photos)))
        if targets.weight:
            seeds = targets.seeds(outputs, random)
            reached = network.leading_to({name for name, seed in seeds.items() if seed.any()})
            phases = {tensor: random.random() for tensor in backwards if tensor in reached}
            yield _Forward(values, targets.weight, seeds, phases)
        del values


def _backward_pass(
    network: Network, influences: Mapping[str, Influence], layers: Mapping[str, Convolution], forward: _Forward
) -> _Measured:
    measured = _Measured(forward.weight, {}, {})
    for tensor, gradient in backpropagate(network, forward.values, forward.seeds):
        if tensor in influences:
            measured.effects[tensor] = influences[tensor].effect_of(forward.values[tensor], gradient)
        if tensor in forward.phases and gradient.any():
            layer = layers[tensor]
            measured.patches[layer.name] = _sample_patches(layer, forward.values, gradient, forward.phases[tensor])
    return measured


def _silencing_tensors(network: Network, spec: ModelSpec) -> set[str]:
    """Those of an NMS-free head's class branch, whose ranges must not be narrowed.

    Their largest values are what keeps a cell silent beside the one that reports an object. A silent cell has no
    gradient, so clipping them would look free, and would give every large object a twin.
    """
    scores = {level.scores.output for level in spec.head.levels}
    return network.leading_only_to(scores) if spec.head.nms_free else set()


def _candidates(start: float, peak: float, count: int, narrowest: float) -> Candidates:
    """`start` comes first, so it stays where no other range is better."""
    return Candidates(np.append(start, np.geomspace(narrowest * start, max(start, peak), count)))


def _sample_patches(layer: Convolution, values: Values, gradient: Floats, phase: float) -> Floats:
    importance = np.sqrt(np.einsum("chw,chw->hw", gradient[0], gradient[0]), dtype=np.float64).ravel()
    chances = np.cumsum((1 - _UNIFORM_SHARE) * importance + _UNIFORM_SHARE * importance.mean())
    pixels = np.searchsorted(chances, (np.arange(_PATCHES) + phase) / _PATCHES * chances[-1])
    source = values[layer.input][0]
    return Windows.of(layer.node, layer.weights.shape[2:], source.shape[1:], gradient.shape[2:]).patches(source, pixels)
