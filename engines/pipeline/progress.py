"""How a build tells its caller where it is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from time import perf_counter
from typing import Literal

Stage = Literal["inspect", "rewrite", "calibrate", "quantize", "build", "check", "store"]

_SHARES: dict[Stage, float] = {
    "inspect": 0.1,
    "rewrite": 0.02,
    "calibrate": 0.18,
    "quantize": 0.32,
    "build": 0.3,
    "check": 0.07,
    "store": 0.01,
}
"""Rough, and only for drawing one bar."""


@dataclass(frozen=True, slots=True)
class Step:
    """`fraction` is of the stage and `overall` of the build, both from 0 to 1. `message` is a line for the log."""

    stage: Stage
    fraction: float
    overall: float
    message: str | None = None


Listener = Callable[[Step], None]
"""May be called from any thread, and many times a second."""


class Tracker:
    """Tells a listener of each step, and keeps the log lines and each stage's duration for the report."""

    def __init__(self, listener: Listener | None) -> None:
        self.notes: list[str] = []
        self._listener = listener
        self._stage: Stage = "inspect"
        self._fraction = 0.0
        self._reached = 0.0
        self._starts: dict[Stage, float] = {}

    def begin(self, stage: Stage) -> None:
        """Ends the stage before, unless this one has begun already."""
        if stage not in self._starts:
            self._stage = stage
            self._fraction = 0.0
            self._starts[stage] = perf_counter()
            self._tell()

    def advance(self, fraction: float) -> None:
        """Never moves the bar back."""
        self._fraction = min(max(fraction, self._fraction), 1.0)
        self._tell()

    def part(self, start: float, end: float) -> Callable[[float], None]:
        """A progress callback for work that fills this part of the stage."""
        return lambda fraction: self.advance(start + (end - start) * fraction)

    def fork(self) -> "Tracker":
        """For a second engine of the same build. It has the notes so far, and its own stages on the same bar."""
        other = Tracker(self._relay)
        other.notes = list(self.notes)
        return other

    def finish(self) -> None:
        """Fills the bar."""
        self.begin("store")
        self.advance(1.0)

    def note(self, *messages: str) -> None:
        """Logs lines that the report will repeat."""
        for message in messages:
            self.notes.append(message)
            self._tell(message)

    def seconds(self) -> dict[str, float]:
        """Wall time of each stage so far."""
        ends = [*list(self._starts.values())[1:], perf_counter()]
        return {stage: end - start for (stage, start), end in zip(self._starts.items(), ends, strict=True)}

    def _tell(self, message: str | None = None) -> None:
        earlier = takewhile(lambda stage: stage != self._stage, _SHARES)
        before = sum(_SHARES[stage] for stage in earlier)
        overall = round(before + _SHARES[self._stage] * self._fraction, 4)
        self._relay(Step(self._stage, self._fraction, overall, message))

    def _relay(self, step: Step) -> None:
        self._reached = max(self._reached, step.overall)
        if self._listener is not None:
            self._listener(replace(step, overall=self._reached))
