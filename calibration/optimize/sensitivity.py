"""The distortion that quantizing one tensor causes, to first order, for each range that it might get."""

import numpy as np
from numpy.typing import NDArray

from trtserve.calibration.activations.histograms import BINS, CENTRES, bin_of
from trtserve.calibration.graph.qdq import LEVELS
from trtserve.detection.results import Floats

_CLIPPING_CAUTION = 2
"""Clipping is rare, so a sample understates it. Counting it twice did best on photos left out of the tuning."""


class Candidates:
    """Ranges, with the error that each makes in a value of each histogram bin."""

    def __init__(self, ranges: NDArray[np.float64]) -> None:
        self.ranges = ranges
        steps = ranges[:, None] / LEVELS
        within = np.minimum(CENTRES, ranges[:, None])
        self.errors = np.stack([within - CENTRES, np.rint(within / steps) * steps - within]).astype(np.float32)
        """From clipping, then from rounding."""


Effect = tuple[float, NDArray[np.float32]]
"""One photo's squared gradient, and the squared effects of clipping and of rounding for each range."""


class Influence:
    """Sums over photos. A photo's errors are added up along the gradient before they are squared."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self._squared_effects = np.zeros((2, len(candidates.ranges)))
        self._squared_gradient = 0.0

    def add(self, values: Floats, gradient: Floats) -> None:
        self.add_effect(self.effect_of(values, gradient))

    def effect_of(self, values: Floats, gradient: Floats) -> Effect:
        """Changes nothing, so any thread may call it."""
        outwards = np.bincount(bin_of(values).ravel(), (gradient * np.sign(values)).ravel(), BINS)
        return float(np.vdot(gradient, gradient)), np.square(self._candidates.errors @ outwards.astype(np.float32))

    def add_effect(self, effect: Effect) -> None:
        squared_gradient, squared_effects = effect
        self._squared_gradient += squared_gradient
        self._squared_effects += squared_effects

    def distortion(self, *, cautious: bool = False) -> NDArray[np.float64]:
        """For each candidate range."""
        clipping, rounding = self._squared_effects
        # Rounding is mostly white noise, and a measurement under that is luck. One far over it is real: a step that
        # rounds SiLU's whole negative side to zero errs the same way everywhere.
        noise = self._squared_gradient * (self._candidates.ranges / LEVELS) ** 2 / 12
        return np.asarray((_CLIPPING_CAUTION if cautious else 1) * clipping + np.maximum(rounding, noise))
