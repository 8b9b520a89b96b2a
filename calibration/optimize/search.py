"""Finds the layers to keep in float: all whose accuracy is worth their time, and more if a simulation needs them.

The first part does not depend on how near the loss is to a limit. So a machine that rounds a little differently can
only tip a layer whose accuracy and time are worth about the same.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import onnx

from trtserve.calibration.dataset.photos import Photo
from trtserve.calibration.graph.network import Network
from trtserve.calibration.graph.placement import QdqPlacement, buildable, place
from trtserve.calibration.graph.qdq import write_qdq
from trtserve.calibration.graph.sessions import Session
from trtserve.calibration.loss.estimate import CHECK_OPTIONS, Departure, markup_for
from trtserve.calibration.optimize.speed import ARITHMETIC, added_time
from trtserve.calibration.optimize.tuning import Tuning
from trtserve.calibration.parallel import parallel_map
from trtserve.detection.boxes.nms import detections_from_outputs
from trtserve.detection.image import letterbox
from trtserve.detection.results import Detections
from trtserve.detection.spec import ModelSpec

_SIMULATED_PHOTOS = 96
_AIM, _TOLERATED = 0.4, 0.7
"""Shares of the check's limit. The search settles for the second once the first would cost too much speed."""
_FAST_SHARE = 0.85
"""Of the multiply-adds, in INT8."""
_WORTH = 0.6
"""Shares of the check's limit for the engine's whole time. By default, 0.006 points are worth 1% of the speed."""


@dataclass(frozen=True, slots=True)
class _Choice:
    """A set of INT8 layers, with its estimated loss in points and the time that the other layers add."""

    layers: frozenset[str]
    share: float
    loss: float
    time: float


def estimated_loss(network: Network, convolutions: Set[str], costs: Mapping[str, float]) -> float:
    """In points, with these convolutions in INT8."""
    return _cost(place(network, convolutions), costs)


def choose_int8_layers(
    network: Network,
    spec: ModelSpec,
    candidates: frozenset[str],
    tuning: Tuning,
    photos: Sequence[Photo],
    max_loss: float,
    progress: Callable[[float], None],
) -> tuple[frozenset[str], float]:
    """Those of `candidates` that stay in INT8, and the simulated loss in points."""
    # The tuning took the first photos, and the check may take the last.
    middle = len(photos) // 2
    simulation = _Simulation(network, spec, [*photos[middle:], *photos[:middle]], progress)
    later = _retreat(network, candidates, tuning.costs)
    steps = _from_the_best(later, _WORTH * max_loss)

    def step(index: int) -> frozenset[str]:
        steps.extend(islice(later, max(0, index + 1 - len(steps))))
        return steps[min(index, len(steps) - 1)].layers

    @cache
    def loss(layers: frozenset[str]) -> float:
        return simulation.loss(write_qdq(network, place(network, layers), tuning.ranges, tuning.weights))

    def suffices(index: int) -> bool:
        may_go_on = network.share(step(index + 1)) >= _FAST_SHARE
        return not step(index) or loss(step(index)) <= max_loss * (_AIM if may_go_on else _TOLERATED)

    too_few, enough = -1, 0
    while not suffices(enough):
        too_few, enough = enough, max(1, 2 * enough)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if suffices(middle):
            enough = middle
        else:
            too_few = middle
    return step(enough), loss(step(enough))


def _from_the_best(choices: Iterator[_Choice], points_per_time: float) -> list[_Choice]:
    """The choice with the best balance of loss and time, then those after it that had to be looked at to know that."""

    def price(choice: _Choice) -> float:
        return choice.loss + points_per_time * choice.time

    seen: list[_Choice] = []
    for choice in choices:
        fast = choice.share >= _FAST_SHARE
        if seen and fast and price(choice) < price(seen[0]):
            seen.clear()
        seen.append(choice)
        if not fast or points_per_time * choice.time > price(seen[0]):
            break
    return seen


def _retreat(network: Network, layers: frozenset[str], costs: Mapping[str, float]) -> Iterator[_Choice]:
    """Ever smaller sets of INT8 layers. Each step gives up those that lose the most for the speed that they bring."""

    def choose(wanted: frozenset[str]) -> _Choice:
        placement = place(network, buildable(network, wanted))
        kept = placement.convolutions
        return _Choice(kept, network.share(kept), _cost(placement, costs), added_time(network, placement))

    def worth(choice: _Choice) -> float:
        # A step that saves conversions still uses up the share that may be in float.
        least = ARITHMETIC * (now.share - choice.share)
        return (now.loss - choice.loss) / max(choice.time - now.time, least, 1e-9)

    now = choose(layers)
    yield now
    while now.layers:
        # A tensor is only spared when all its readers are in float, and a shared scale when all its tensors are.
        groups = place(network, now.layers).groups
        spared = [*groups, *((tensor,) for group in groups if len(group) > 1 for tensor in group)]
        readers = ({node.name for tensor in tensors for node in network.readers[tensor]} for tensors in spared)
        remaining = dict.fromkeys(now.layers - names for names in readers if now.layers & names)
        now = max(map(choose, remaining), key=worth)
        yield now


def _cost(placement: QdqPlacement, costs: Mapping[str, float]) -> float:
    return sum(costs.get(tensor, 0.0) for group in placement.groups for tensor in group)


class _Simulation:
    """Photos in which the float model finds something, and what it finds."""

    def __init__(
        self, network: Network, spec: ModelSpec, photos: Sequence[Photo], progress: Callable[[float], None]
    ) -> None:
        self._spec = spec.in_int8()
        self._progress = progress
        self._runs = 0
        session = Session(network.model)
        every = zip(photos, self._detections(session, spec, photos), strict=True)
        cases = list(islice((case for case in every if len(case[1].rows)), _SIMULATED_PHOTOS))
        self._photos = [photo for photo, _ in cases]
        self._exact = [found for _, found in cases]

    def loss(self, graph: onnx.ModelProto) -> float:
        """What the check would estimate on these photos."""
        found = list(self._detections(Session(graph), self._spec, self._photos))
        return Departure(self._exact, found, markup_for(self._spec.head)).loss()

    def _detections(self, session: Session, spec: ModelSpec, photos: Sequence[Photo]) -> Iterator[Detections]:
        for found in parallel_map(partial(_detect, session, spec), photos):
            self._runs += 1
            # How many rounds it will take is not known, so the bar slows down instead of stopping.
            self._progress(self._runs / (self._runs + 2 * _SIMULATED_PHOTOS))
            yield found


def _detect(session: Session, spec: ModelSpec, photo: Photo) -> Detections:
    pixels = photo.pixels()
    at = letterbox.place(pixels.shape[1], pixels.shape[0], spec)
    outputs = {name: value[0] for name, value in session.run(letterbox.letterbox(pixels, spec)[None]).items()}
    return detections_from_outputs(outputs, spec.head, CHECK_OPTIONS, at)
