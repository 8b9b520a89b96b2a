"""Turns the workers' requests into batches. It has no thread and no timer: a free lane takes what has arrived."""

import os
import selectors
import socket
import threading
from collections import deque
from time import monotonic

from trtserve.engines.runtime.protocol import Backend
from trtserve.service.ipc.wire import (
    LOW,
    SHADOW,
    SKIPPED,
    STALE,
    BatchTimes,
    RunnerState,
    answers_frame,
    pack_answer,
    state_frame,
)
from trtserve.service.metrics.catalog import CANCELLED
from trtserve.service.runner.peers import Peer
from trtserve.service.runner.queues import BACKGROUND_BATCH, Background, EngineQueue, Item


class Batcher:
    """Queues take turns, a batch each, so that a busy model cannot starve a quiet one. Live ones go first."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.peers: set[Peer] = set()
        self._selector = selectors.DefaultSelector()
        self._queues: dict[int, EngineQueue] = {}
        self._turns: deque[EngineQueue] = deque()
        self._background = Background(backend.lanes)
        self._state = b""
        self.running = 0
        self._waiting = threading.Lock()
        """Held by the one lane that sleeps on the sockets."""
        self._taking = threading.Lock()
        """Held while reading them."""
        self._books = threading.Lock()
        """Guards the queues, and is never held while waiting."""
        self._announcing = threading.Lock()

    def admit(self, connection: socket.socket) -> None:
        """Takes a new worker's arena, and tells it the state."""
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        if not descriptors:
            raise ConnectionError("The worker sent no arena.")
        connection.setblocking(True)
        try:
            peer = Peer(connection, self._backend.map_files(descriptors[0]))
        finally:
            os.close(descriptors[0])
        with self._announcing:
            self.peers.add(peer)
            peer.send(self._state)
        self._selector.register(connection, selectors.EVENT_READ, peer)

    def announce(self, state: RunnerState) -> None:
        """Tells every worker, now and when it connects."""
        with self._announcing:
            self._state = state_frame(state)
            for peer in self.peers:
                peer.send(self._state)

    def open(self, queue: EngineQueue) -> None:
        """Starts taking requests for its engine, at every priority."""
        queue.background = tuple(
            EngineQueue(queue.name, queue.key ^ priority, queue.engine, priority=priority) for priority in (LOW, SHADOW)
        )
        with self._books:
            for each in (queue, *queue.background):
                self._queues[each.key] = each

    def shut(self, queue: EngineQueue) -> None:
        """Answers further requests for its engine as stale. Those that it has are still run."""
        with self._books:
            for each in (queue, *queue.background):
                del self._queues[each.key]

    def is_drained(self, queue: EngineQueue) -> bool:
        with self._books:
            return not any(each.items or each.running for each in (queue, *queue.background))

    def take(self, poll: float = 0) -> tuple[EngineQueue, list[Item]]:
        """Waits for a batch. The caller runs it, answers it and calls `done`.

        While no other lane runs, it polls for `poll` seconds before it sleeps: a core that has gone idle can take
        a quarter of a millisecond to wake, and comes back with empty caches.
        """
        until = monotonic() + poll
        # What a polling lane left in the queues does not wake the lane that sleeps on the sockets.
        while self._has_work() or (not self.running and monotonic() < until):
            if taken := self._take_arrived():
                return taken
        with self._waiting:
            while not (taken := self._take_arrived()):
                if not self._has_work():
                    self._selector.select()
            return taken

    def done(self, queue: EngineQueue) -> None:
        with self._books:
            queue.running -= 1
            self.running -= 1
            if queue.priority:
                self._background.free_lanes += 1

    def _has_work(self) -> bool:
        background = self._background
        return bool(self._turns or ((background.low or background.shadow) and background.free_lanes))

    def _take_arrived(self) -> tuple[EngineQueue, list[Item]] | None:
        with self._taking:
            for selected, _ in self._selector.select(0):
                self._receive(selected.data)
            return self._next_batch() if self._turns or self._has_work() else None

    def _receive(self, peer: Peer) -> None:
        requests = peer.receive()
        stale = []
        if peer.gone:
            self._selector.unregister(peer.connection)
            with self._announcing:
                self.peers.discard(peer)
            peer.close()
        with self._books:
            for slot, key, picture, options in requests:
                queue = self._queues.get(key)
                if queue is None:
                    stale.append(pack_answer(slot, STALE))
                    continue
                if not queue.items:
                    (self._background.turns_of(queue) if queue.priority else self._turns).append(queue)
                queue.items.append((peer, slot, picture, options))
        if stale:
            peer.send(answers_frame(BatchTimes(), stale))

    def _next_batch(self) -> tuple[EngineQueue, list[Item]] | None:
        batch: list[Item] = []
        skipped: dict[Peer, list[bytes]] = {}
        background = self._background
        with self._books:
            turns = self._turns
            if background.low or background.shadow:
                chosen = background.choose(turns)
                if chosen is None:
                    return None
                turns = chosen
                for peer, slot, _, _ in background.dropped_shadows(turns):
                    peer.send(answers_frame(BatchTimes(), [pack_answer(slot, SKIPPED)]))
            queue = turns.popleft()
            room = min(queue.engine.max_batch, BACKGROUND_BATCH) if queue.priority else queue.engine.max_batch
            while queue.items and len(batch) < room:
                _, _, _, options = queue.items[0]
                if options.slice:
                    # Its tiles fill batches of their own.
                    if batch:
                        break
                    room = 1
                item = queue.items.popleft()
                peer, slot, _, _ = item
                if peer.gone or peer.arena[slot]:
                    skipped.setdefault(peer, []).append(pack_answer(slot, SKIPPED))
                else:
                    batch.append(item)
            if queue.items:
                turns.append(queue)
            if batch:
                queue.running += 1
                self.running += 1
                if queue.priority:
                    background.free_lanes -= 1
        for peer, answers in skipped.items():
            CANCELLED.labels().inc(len(answers))
            peer.send(answers_frame(BatchTimes(), answers))
        return (queue, batch) if batch else None
