"""The GPU memory in which engines run. All engines share it, so a second model costs little more than its weights."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.memory import MemoryBudget


@dataclass(eq=False, slots=True)
class _Block:
    address: int
    size: int
    resources: ExitStack
    users: int = 0


class Workspace:
    """It takes one batch at a time, of any engine: its input, activations and outputs."""

    def __init__(self, resources: ExitStack, budget: MemoryBudget) -> None:
        self.budget = budget
        self._blocks: list[_Block] = []
        """A graph holds addresses, so an engine that needs more than the others gets a block of its own."""
        self._allotting = threading.Lock()
        self._enqueuing = threading.Lock()
        self._left = device.Event(resources)

    def holds(self, size: int) -> bool:
        """Whether `memory` would allocate nothing."""
        return any(block.size >= size for block in self._blocks)

    def memory(self, resources: ExitStack, stream: Any, size: int) -> int:
        """The address of `size` bytes. Only work that is enqueued in a `turn` may use them."""
        with self._allotting:
            block = next((block for block in self._blocks if block.size >= size), None)
            if block is None:
                with ExitStack() as own:
                    self.budget.claim(own, size)
                    block = _Block(device.device_memory(own, size, stream), size, own.pop_all())
                stream.synchronize()
                self._blocks.append(block)
            block.users += 1
        resources.callback(self._release, block)
        return block.address

    @contextmanager
    def turn(self, stream: int) -> Iterator[None]:
        """What is enqueued meanwhile runs after the last turn's work. The GPU waits for that, and not the thread."""
        with self._enqueuing:
            self._left.hold(stream)
            try:
                yield
            finally:
                self._left.record(stream)

    def _release(self, block: _Block) -> None:
        with self._allotting:
            block.users -= 1
            if not block.users:
                self._blocks.remove(block)
                block.resources.close()
