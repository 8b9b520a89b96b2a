"""INT8 covers only a DETR's backbone, so it may be no faster than FP16. A GPU build that names neither tries both."""

from trtserve.engines.pipeline.inputs import BuildInputs
from trtserve.engines.report import Report
from trtserve.engines.runtime.protocol import BackendName

_LEAST_GAIN = 0.05
"""Of FP16's time. Less is within the noise of two measurements, and not worth any accuracy."""


def has_rival(inputs: BuildInputs, backend: BackendName) -> bool:
    """Whether an FP16 engine is built beside this one."""
    left_open = inputs.options.precision is None and inputs.calibrating
    return left_open and backend == "tensorrt" and inputs.inspection.spec.head.has_queries


def why_fp16(int8: Report, fp16: Report) -> str | None:
    """`None` if the INT8 engine is the one to keep."""
    if not int8.verdict.passed:
        return f"FP16 is used, since the INT8 engine {int8.engine} is rejected. {int8.verdict.message}"
    ours, theirs = int8.latency[-1], fp16.latency[-1]
    if fp16.verdict.passed and ours.inference > (1 - _LEAST_GAIN) * theirs.inference:
        return (
            f"FP16 is used, since INT8 gains too little: a batch of {ours.batch} takes {theirs.inference:.2f} ms, "
            f"against {ours.inference:.2f} in the INT8 engine {int8.engine}."
        )
    return None
