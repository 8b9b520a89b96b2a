"""Prints torchvision's milliseconds for one batch of candidates. It runs in a Python of its own, which has torch."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torchvision.ops import batched_nms


def main(path: str, iou: float) -> None:
    """Takes the quicker of one call per image and one call for the batch."""
    images = [torch.from_numpy(rows).cuda() for rows in np.load(path).values()]
    each = [(rows[:, :4].contiguous(), rows[:, 4].contiguous(), rows[:, 5].long()) for rows in images]
    boxes, scores, classes = (torch.cat(part) for part in zip(*each, strict=True))
    groups = torch.cat([part[2] + image * (int(classes.max()) + 1) for image, part in enumerate(each)])
    ways = (lambda: [batched_nms(*part, iou) for part in each], lambda: batched_nms(boxes, scores, groups, iou))
    print(min(map(_milliseconds, ways)))


def _milliseconds(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[2:])


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
