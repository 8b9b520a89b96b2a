"""Works on several photos at once. One photo's decoding and NumPy work would leave the other cores idle."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from trtserve.detection.cores import usable_cores

_MOST_THREADS = 4
"""More would wait for the GIL. ONNX Runtime spreads a photo over any further cores."""
_MOST_BYTES = 1_500_000_000
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def parallel_map(work: Callable[[_Item], _Result], items: Iterable[_Item], item_bytes: int = 1) -> Iterator[_Result]:
    """Results in order. It runs only a few items ahead of its reader, and fewer if each holds many bytes."""
    threads = min(usable_cores(), _MOST_THREADS, _MOST_BYTES // item_bytes)
    if threads < 2:
        yield from map(work, items)
        return
    pending: deque[Future[_Result]] = deque()
    # BLAS's own threads spin while they wait, which would take the cores from these.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads, "calibrate") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
