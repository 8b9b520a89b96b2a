from itertools import count, islice

import pytest

from trtserve.calibration.parallel import parallel_map


def test_results_come_in_order_and_few_are_made_ahead():
    numbers = count()
    assert list(islice(parallel_map(str, numbers), 20)) == [str(number) for number in range(20)]
    assert 20 <= next(numbers) <= 24


def test_large_items_are_worked_on_one_at_a_time():
    numbers = count()
    assert next(parallel_map(str, numbers, item_bytes=10**10)) == "0"
    assert next(numbers) == 1


def test_an_error_reaches_the_reader_in_its_turn():
    results = parallel_map(int, ["1", "two", "3"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="two"):
        next(results)
