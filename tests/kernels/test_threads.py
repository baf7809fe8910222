import threading

import pytest

from plain_kernels import threads
from segrepro.kernels import _threads
from segrepro.kernels._threads import parallel_map


@pytest.fixture(params=["torch's team", "own pool"], autouse=True)
def workers(request, monkeypatch):
    if request.param == "own pool":
        monkeypatch.setattr(_threads, "_start_team", None)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_as_many_threads_work_at_once_as_torch_uses(count):
    together = threading.Barrier(count, timeout=30)

    def work(task):
        together.wait()
        return task, threading.get_ident()

    with threads(count):
        tasks, idents = zip(*parallel_map(work, range(6)), strict=True)
    assert tasks == tuple(range(6)) and len(set(idents)) == count


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_reaches_the_caller(error):
    def work(task):
        if task == 3:
            raise error

    with threads(2), pytest.raises(error):
        parallel_map(work, range(6))
