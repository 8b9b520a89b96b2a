"""Mosec with dynamic batching, in PEER_WORKERS processes.

Each does the whole job: separate stages would pass 4.9 MB per image between processes.
"""

import os
from typing import Any

import orjson
from mosec import Server, Worker

from benchmarks.peers.stock import StockDetector

MAX_BATCH = 8


class Detect(Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._detector = StockDetector(MAX_BATCH)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, files: list[bytes]) -> list[dict[str, Any]]:
        return self._detector.detect(files)

    def serialize(self, result: dict[str, Any]) -> bytes:
        return orjson.dumps(result)


if __name__ == "__main__":
    server = Server()
    server.append_worker(Detect, num=int(os.environ["PEER_WORKERS"]), max_batch_size=MAX_BATCH, max_wait_time=2)
    server.run()
