from contextlib import ExitStack

import pytest

from trtserve.engines.runtime.memory import CONTEXT_BYTES, MemoryBudget, NoRoomError

MB = 10**6


def test_a_claim_counts_against_the_cap_until_it_is_closed():
    budget = MemoryBudget(CONTEXT_BYTES + 500 * MB, lambda: 8000 * MB)
    with ExitStack() as resources:
        budget.claim(resources, 400 * MB)
        assert budget.room() == 100 * MB
        with pytest.raises(NoRoomError, match=r"needs 101 MB .* TRTSERVE_MAX_GPU_BYTES allows .* --max-batch"):
            budget.claim(resources, 101 * MB)
    assert budget.room() == 500 * MB


def test_without_a_cap_the_cards_free_memory_is_the_limit():
    budget = MemoryBudget(None, lambda: 300 * MB)
    assert budget.room() == 300 * MB
    with pytest.raises(NoRoomError, match="needs 400 MB of GPU memory, and the card has 300 MB free"):
        budget.claim(ExitStack(), 400 * MB)
