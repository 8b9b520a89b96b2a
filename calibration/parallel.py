"""Works on several photos at once. One photo's decoding and NumPy work would leave the other cores idle."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from trtserve.detection.cores import usable_cores

_MOST_THREADS = 4
"""Each holds one photo's activations. ONNX Runtime spreads a photo over any further cores."""
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def thread_count() -> int:
    return min(usable_cores(), _MOST_THREADS)


def parallel_map(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Results in order. Unlike an executor's `map`, it runs only a few items ahead of its reader."""
    threads = thread_count()
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads, "calibrate") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
