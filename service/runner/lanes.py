"""A lane is a thread that keeps one batch in flight. Its Python work is a few microseconds an image."""

import logging
from collections.abc import Sequence
from time import monotonic

from trtserve.detection.errors import TrtserveError
from trtserve.detection.image.pictures import Picture
from trtserve.detection.results import Detections, Options
from trtserve.detection.slicing.tiles import plan_tiles
from trtserve.engines.runtime.protocol import BatchResult, Engine, SlicingEngine, StageSeconds
from trtserve.service.ipc.wire import (
    FAILED,
    TILES,
    BatchTimes,
    answers_frame,
    pack_answer,
    pack_failure,
    pack_found,
    pack_tiles,
)
from trtserve.service.metrics.catalog import BATCH_SIZE, CPU_DECODES, STAGE_SECONDS
from trtserve.service.runner.batcher import Batcher
from trtserve.service.runner.peers import Peer
from trtserve.service.runner.queues import EngineQueue, Item
from trtserve.service.runner.watchdog import Watchdog

_log = logging.getLogger(__name__)
_NO_TIME = StageSeconds(0, 0, 0, 0)
_Answers = list[tuple[int, bytes]]
"""Each picture's outcome and payload."""


def run_lane(batcher: Batcher, watchdog: Watchdog, busy_poll: float) -> None:
    """Runs batches for ever."""
    while True:
        _run_batch(batcher, watchdog, *batcher.take(busy_poll))


def _run_batch(batcher: Batcher, watchdog: Watchdog, queue: EngineQueue, batch: list[Item]) -> None:
    peers, slots, pictures, options = zip(*batch, strict=True)
    started = monotonic()
    try:
        outcomes, result = watchdog.run(_detect_tiles if options[0].slice else _detect, queue.engine, pictures, options)
    except Exception as error:
        _log.exception("A batch failed.", extra={"model": queue.name})
        failure = TrtserveError(f"The engine failed ({type(error).__name__}). The server's log has the cause.")
        outcomes, result = [_packed(failure)] * len(batch), BatchResult([], _NO_TIME)

    answers: dict[Peer, list[bytes]] = {}
    for peer, slot, (outcome, payload) in zip(peers, slots, outcomes, strict=True):
        answers.setdefault(peer, []).append(pack_answer(slot, outcome, payload))
    seconds = result.seconds
    alone = len(batch) == 1 and batcher.running == 1
    times = BatchTimes(started, seconds.decode, seconds.preprocess, seconds.inference, seconds.nms, alone)
    for peer, items in answers.items():
        peer.send(answers_frame(times, items))
    batcher.done(queue)

    if result.cpu_decoded:
        CPU_DECODES.labels(queue.name, "refused").inc(result.cpu_decoded)
    if queue.priority:
        return
    BATCH_SIZE.labels(queue.name).observe(len(batch))
    if any(picture.encoded for picture in pictures):
        STAGE_SECONDS.labels(queue.name, "decode").observe(seconds.decode)
    STAGE_SECONDS.labels(queue.name, "preprocess").observe(seconds.preprocess)
    STAGE_SECONDS.labels(queue.name, "inference").observe(seconds.inference)
    STAGE_SECONDS.labels(queue.name, "nms").observe(seconds.nms)


def _detect(engine: Engine, pictures: Sequence[Picture], options: Sequence[Options]) -> tuple[_Answers, BatchResult]:
    result = engine.detect(pictures, options)
    return list(map(_packed, result.results)), result


def _detect_tiles(
    engine: Engine, pictures: Sequence[Picture], options: Sequence[Options]
) -> tuple[_Answers, BatchResult]:
    """For a batch of one picture. The worker merges the tiles, which would keep the other lanes from the GIL here."""
    assert isinstance(engine, SlicingEngine)
    (picture,), (asked,) = pictures, options
    tiles = plan_tiles(picture.width, picture.height, asked)
    result = engine.detect_tiles(picture, tiles, asked) or BatchResult([], _NO_TIME)
    found = []
    for each in result.results:
        if isinstance(each, TrtserveError):
            return [_packed(each)], result
        found.append(each)
    return [(TILES, pack_tiles(found))], result


def _packed(found: Detections | TrtserveError) -> tuple[int, bytes]:
    return (FAILED, pack_failure(found)) if isinstance(found, TrtserveError) else pack_found(found)
