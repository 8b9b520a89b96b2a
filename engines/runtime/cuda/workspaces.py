"""The GPU memory in which engines run. All engines share it, so a second model costs little more than its weights."""

import threading
from collections.abc import Iterator, Sequence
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


class Workspaces:
    """Each takes one batch at a time, of any engine: its input, activations and outputs."""

    def __init__(self, count: int, budget: MemoryBudget | None = None) -> None:
        self.count = count
        self.budget = budget or MemoryBudget(None, device.free_bytes)
        self._blocks: list[list[_Block]] = [[] for _ in range(count)]
        """A graph holds addresses, so an engine that needs more than the others gets a block of its own."""
        self._allotting = threading.Lock()
        self._busy: set[int] = set()
        self._freed = threading.Condition()

    def holds(self, index: int, size: int) -> bool:
        """Whether `memory` would allocate nothing."""
        return any(block.size >= size for block in self._blocks[index])

    def memory(self, resources: ExitStack, index: int, stream: Any, size: int) -> int:
        """The address of `size` bytes in one workspace. Use them only while it is `taken`."""
        blocks = self._blocks[index]
        with self._allotting:
            block = next((block for block in blocks if block.size >= size), None)
            if block is None:
                with ExitStack() as own:
                    self.budget.claim(own, size)
                    block = _Block(device.device_memory(own, size, stream), size, own.pop_all())
                stream.synchronize()
                blocks.append(block)
            block.users += 1
        resources.callback(self._release, blocks, block)
        return block.address

    @contextmanager
    def taken(self, among: Sequence[int]) -> Iterator[int]:
        """Waits until one of these is free."""
        with self._freed:
            while self._busy.issuperset(among):
                self._freed.wait()
            index = next(index for index in among if index not in self._busy)
            self._busy.add(index)
        try:
            yield index
        finally:
            with self._freed:
                self._busy.remove(index)
                self._freed.notify_all()

    def _release(self, blocks: list[_Block], block: _Block) -> None:
        with self._allotting:
            block.users -= 1
            if not block.users:
                blocks.remove(block)
                block.resources.close()
