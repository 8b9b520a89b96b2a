"""The runner's parts in one process, for the orders of events that real processes cannot be made to repeat."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.servers import wait_until
from trtserve.detection.image.pictures import Picture
from trtserve.detection.results import Options
from trtserve.engines.runtime.cpu import CpuBackend
from trtserve.service.ipc import wire
from trtserve.service.runner.batcher import Batcher
from trtserve.service.runner.queues import PATIENCE, EngineQueue
from trtserve.service.worker.arena import Arena
from trtserve.service.worker.polling import BusyPoll


class Worker:
    """The far end of a runner's socket."""

    def __init__(self, batcher):
        self.arena, (self.socket, far) = Arena(1 << 20), socket.socketpair()
        self._unread = b""
        socket.send_fds(self.socket, [b"\0"], [self.arena.fd])
        batcher.admit(far)

    def ask(self, key, *texts, side=0):
        options = wire.pack_options(Options(slice=side), sliced=True)
        slots = [self.arena.put(text) for text in texts]
        for slot, text in zip(slots, texts, strict=True):
            self.socket.sendall(wire.pack_request(slot, key, Picture(text, 1, 1, 1, 1), options))
        return slots

    def frames(self, count):
        frames = []
        while len(frames) < count:
            more, self._unread = wire.split_frames(self._unread + self.socket.recv(1 << 20))
            frames += more
        return frames

    def outcomes(self, count):
        return [answer[:2] for _, body in self.frames(count) for answer in wire.unpack_answers(body)]


@pytest.fixture
def batcher():
    batcher = Batcher(CpuBackend())
    for key, name in enumerate(("busy", "quiet")):
        batcher.open(EngineQueue(name, key, SimpleNamespace(max_batch=3)))
    return batcher


def taken(batcher):
    queue, batch = batcher.take()
    return queue.name, b"".join(picture.data for _, _, picture, _ in batch)


def test_a_batch_takes_what_has_arrived_from_all_workers_without_waiting(batcher):
    first, second = Worker(batcher), Worker(batcher)
    first.ask(0, b"b")
    second.ask(0, b"c")
    assert sorted(taken(batcher)[1]) == list(b"bc")


def test_models_take_turns(batcher):
    worker = Worker(batcher)
    worker.ask(0, *(bytes([letter]) for letter in b"abcdefg"))
    worker.ask(1, b"X")
    assert [taken(batcher) for _ in range(4)] == [("busy", b"abc"), ("quiet", b"X"), ("busy", b"def"), ("busy", b"g")]


def test_a_picture_that_the_runner_slices_is_a_batch_of_its_own(batcher):
    worker = Worker(batcher)
    worker.ask(0, b"a")
    worker.ask(0, b"B", b"C", side=64)
    worker.ask(0, b"d", b"e")
    assert [taken(batcher)[1] for _ in range(4)] == [b"a", b"B", b"C", b"de"]


def test_a_shut_queue_finishes_its_pictures_and_turns_the_rest_away(batcher):
    worker = Worker(batcher)
    worker.ask(0, b"a", b"b", b"c", b"d")
    queue, _ = batcher.take()
    batcher.shut(queue)
    (late,) = worker.ask(0, b"e")
    batcher.done(queue)
    assert not batcher.is_drained(queue)
    assert taken(batcher) == ("busy", b"d")
    assert worker.outcomes(1) == [(late, wire.STALE)]
    assert not batcher.is_drained(queue)
    batcher.done(queue)
    assert batcher.is_drained(queue)


def finished(batcher):
    queue, batch = batcher.take()
    batcher.done(queue)
    return b"".join(picture.data for _, _, picture, _ in batch)


def test_live_pictures_go_before_low_ones_and_those_before_a_shadow(batcher):
    worker = Worker(batcher)
    worker.ask(0 ^ wire.SHADOW, b"s")
    worker.ask(0 ^ wire.LOW, b"l")
    worker.ask(1, b"X")
    assert [finished(batcher) for _ in range(3)] == [b"X", b"l", b"s"]


def test_low_batches_are_small_and_leave_lanes_free():
    batcher = Batcher(CpuBackend(lanes=5))
    batcher.open(EngineQueue("wide", 0, SimpleNamespace(max_batch=32)))
    worker = Worker(batcher)
    worker.ask(wire.LOW, *[b"l"] * 20)
    (first, batch), _ = batcher.take(), batcher.take()
    assert len(batch) == 8
    with ThreadPoolExecutor(1) as lane:
        third = lane.submit(taken, batcher)
        wait_until(batcher._waiting.locked)
        worker.ask(0, b"X")
        assert third.result(60) == ("wide", b"X")
    batcher.done(first)
    assert taken(batcher) == ("wide", b"llll")


def test_under_a_flood_low_pictures_still_get_turns_and_a_shadow_is_dropped(batcher):
    worker = Worker(batcher)
    (shadow,) = worker.ask(wire.SHADOW, b"s")
    worker.ask(wire.LOW, *[b"l"] * 4)
    worker.ask(0, *[b"X"] * 3 * (2 * PATIENCE + 1))
    flood = [b"XXX"] * PATIENCE
    assert [finished(batcher) for _ in range(2 * PATIENCE + 3)] == [*flood, b"lll", *flood, b"l", b"XXX"]
    assert worker.outcomes(1) == [(shadow, wire.SKIPPED)]


def test_an_engine_is_not_drained_while_low_pictures_wait_for_it(batcher):
    worker = Worker(batcher)
    worker.ask(wire.LOW, b"l")
    worker.ask(0, b"X")
    queue, _ = batcher.take()
    batcher.done(queue)
    batcher.shut(queue)
    assert not batcher.is_drained(queue)
    assert finished(batcher) == b"l"
    assert batcher.is_drained(queue)


def test_a_worker_that_does_not_read_blocks_nobody_and_loses_nothing(batcher):
    worker = Worker(batcher)
    (peer,) = batcher.peers
    for slot in range(200):
        peer.send(wire.answers_frame(wire.BatchTimes(), [wire.pack_answer(slot, wire.FOUND, bytes(72_000))]))
    assert worker.outcomes(200) == [(slot, wire.FOUND) for slot in range(200)]


def test_a_worker_polls_only_for_a_lone_client_and_only_for_a_while():
    async def turns_during(event):
        polling, loop = BusyPoll(0.05), asyncio.get_running_loop()
        with mock.patch.object(loop, "call_soon", wraps=loop.call_soon) as call_soon:
            event(polling)
            await asyncio.sleep(0.1)
            turns = call_soon.call_count
            await asyncio.sleep(0.05)
            assert call_soon.call_count < turns + 4
        return turns

    def lone(polling):
        polling.sent()
        polling.answered(alone=True)

    def crowded(polling):
        polling.answered(alone=False)
        polling.sent()

    assert asyncio.run(turns_during(crowded)) < asyncio.run(turns_during(lone))
