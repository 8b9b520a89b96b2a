"""INT8 covers only a DETR's backbone, so it may be no faster than FP16. A GPU build that names neither tries both."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trtserve.engines.pipeline.inputs import BuildInputs, in_fp16
from trtserve.engines.pipeline.progress import Tracker
from trtserve.engines.report import Report
from trtserve.engines.runtime.protocol import Backend
from trtserve.engines.trt.recovery import BuildFailedError

_LEAST_GAIN = 0.05
"""Of FP16's time. Less is within the noise of two measurements, and not worth any accuracy."""


@dataclass(frozen=True, slots=True)
class Stored:
    """An engine in the store, with the tracker that has its notes. `reused` means that it was there already."""

    inputs: BuildInputs
    tracker: Tracker
    report: Report
    reused: bool

    def noting(self, note: str) -> "Stored":
        self.tracker.note(note)
        return replace(self, report=self.report.model_copy(update={"notes": (*self.report.notes, note)}))


def rival_of(inputs: BuildInputs, backend: Backend) -> BuildInputs | None:
    """The inputs of the FP16 engine that is built beside this one, if any is."""
    left_open = inputs.options.precision is None and inputs.calibrating
    if left_open and backend.name == "tensorrt" and inputs.inspection.spec.head.has_queries:
        return in_fp16(inputs, backend.target)
    return None


def better_of(
    inputs: BuildInputs,
    rival: BuildInputs,
    tracker: Tracker,
    ensure: Callable[[BuildInputs, Tracker], Stored],
    started_with: str | None,
) -> Stored:
    """`ensure` builds an engine unless the store has it. A restart keeps the one that it was `started_with`."""
    if started_with in (inputs.id, rival.id):
        return ensure(inputs if started_with == inputs.id else rival, tracker)
    tracker.note(f"INT8 covers only a DETR's backbone, so engine {inputs.id} has to beat {rival.id}, which is FP16.")
    rivals_tracker = tracker.fork()
    try:
        int8 = ensure(inputs, tracker)
    except BuildFailedError as error:
        rivals_tracker.note(f"FP16 is used, since the INT8 build failed. {error}")
        return ensure(rival, rivals_tracker)
    try:
        fp16 = ensure(rival, rivals_tracker)
    except BuildFailedError as error:
        return int8.noting(f"The FP16 build failed. {error}")
    reason = why_fp16(int8.report, fp16.report)
    return fp16.noting(reason) if reason else int8


def why_fp16(int8: Report, fp16: Report) -> str | None:
    """`None` if the INT8 engine is the one to keep."""
    if not int8.verdict.passed:
        return f"FP16 is used, since the check rejects the INT8 engine {int8.engine}. Its report says why."
    ours, theirs = int8.latency[-1], fp16.latency[-1]
    if fp16.verdict.passed and ours.inference > (1 - _LEAST_GAIN) * theirs.inference:
        return (
            f"FP16 is used, since INT8 gains too little: a batch of {ours.batch} takes {theirs.inference:.2f} ms, "
            f"against {ours.inference:.2f} in the INT8 engine {int8.engine}."
        )
    return None
