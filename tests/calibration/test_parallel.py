from itertools import count, islice

import pytest

from trtserve.calibration.parallel import parallel_map, thread_count


def test_results_come_in_order_and_few_are_made_ahead():
    numbers = count()
    assert list(islice(parallel_map(str, numbers), 20)) == [str(number) for number in range(20)]
    assert next(numbers) == 20 + thread_count()


def test_an_error_reaches_the_reader_in_its_turn():
    results = parallel_map(int, ["1", "two", "3"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="two"):
        next(results)
