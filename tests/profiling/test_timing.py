import pytest

from segrepro.profiling import timing
from segrepro.profiling.timing import Stopwatch, sample


class FakeClock(Stopwatch):
    """Time passes only when work says so."""

    def __init__(self):
        self.time = 0.0
        self.log = []

    def now(self):
        return self.time

    def work(self, *durations, name="work"):
        """Each call takes the next of `durations`, and then always the last."""
        left = list(durations)

        def iteration():
            self.time += left.pop(0) if len(left) > 1 else left[0]
            self.log.append(name)
            yield name

        return iteration

    def reference(self):
        timing.run(self.work(0.5, name="reference"))


class FakeGpu(FakeClock):
    """Work returns at once and finishes later. A mark can be read only once the queue has reached it."""

    def __init__(self):
        super().__init__()
        self.queued = 0.0
        self.waits = 0

    def launch(self):
        self.queued = max(self.queued, self.time) + 1
        yield "work"

    def mark(self):
        return max(self.queued, self.time)

    def wait(self):
        self.time = self.mark()
        self.waits += 1

    def between(self, start, end):
        assert end <= self.time, "read an event that has not happened"
        return end - start


def test_warm_up_and_the_reference_stay_out_of_the_samples():
    clock = FakeClock()
    found = sample(clock.work(50, 2), 20, clock, clock.reference)
    assert found.seconds == [2] * 10
    assert found.reference == [0.5] * 11


def test_work_that_is_warm_already_is_timed_from_its_next_call():
    clock = FakeClock()
    assert sample(clock.work(3, 2), 10, clock, clock.reference, warm_seconds=1).seconds == [3, 2, 2, 2, 2]


def test_the_reference_runs_before_between_and_after_the_rounds():
    clock = FakeClock()
    sample(clock.work(1), 20, clock, clock.reference, warm_seconds=2)
    assert clock.log == (["reference"] * 2 + ["work"] * 2) * 10 + ["reference"] * 2


@pytest.mark.parametrize(("seconds", "samples"), [(1 / 1024, 200), (0.125, 8), (0.75, 3), (2, 2), (100, 1)])
def test_the_budget_sets_the_number_of_samples(seconds, samples):
    clock = FakeClock()
    assert sample(clock.work(seconds), 1, clock, clock.reference).seconds == [seconds] * samples


def test_a_stage_that_comes_twice_is_summed():
    clock = FakeClock()

    def iteration():
        for stage, seconds in [("data", 1), ("model", 4), ("data", 1), ("model", 2)]:
            clock.time += seconds
            yield stage

    found = sample(iteration, 24, clock, clock.reference)
    assert (found.seconds, found.stages) == ([8] * 3, {"data": [2] * 3, "model": [6] * 3})
    assert found.share("data") == 0.25


def test_queued_work_is_timed_to_its_end_and_overlaps_only_when_asked():
    latency, training = FakeGpu(), FakeGpu()
    assert sample(latency.launch, 40, latency, list, warm_seconds=4).seconds == [1] * 40
    assert sample(training.launch, 40, training, list, warm_seconds=4, overlap=True).seconds == [1] * 40
    assert training.waits < 10 < 40 < latency.waits
