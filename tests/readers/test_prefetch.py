import multiprocessing
import os
import sys

import pytest

from segrepro.errors import InputError, SegreproError
from segrepro.readers.io import prefetch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(prefetch, "worker_count", lambda: 2)
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("count", [5, 250])
def test_results_and_errors_come_in_order(count):
    def work(index):
        if index >= count:
            raise InputError(f"item {index}")
        return index * index

    with prefetch.across_cores(work, count) as results:
        assert list(results) == [index * index for index in range(count)]
    with (
        pytest.raises(InputError, match=f"item {count}"),
        prefetch.across_cores(work, count + 99) as results,
    ):
        list(results)


@forks
def test_a_dead_worker_is_an_error_and_not_a_hang():
    with pytest.raises(SegreproError, match="killed"), prefetch.across_cores(os._exit, 250) as results:
        list(results)


def test_threads_read_only_a_little_ahead():
    items = iter(range(100))
    next(prefetch.in_threads(str, items))
    assert next(items) == 3
