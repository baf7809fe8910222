import numpy as np
import pytest

from segrepro.profiling import timing
from segrepro.profiling.rows import quick
from segrepro.profiling.timing import Stopwatch, quickest_attempt, sample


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
    sample(clock.work(1 / 64), 21 / 64, clock, clock.reference, warm_seconds=2)
    rounds = [1, *[3] * 6, 2]
    assert clock.log == [
        *(each for n in rounds for each in ["reference"] * 2 + ["work"] * n),
        *["reference"] * 2,
    ]


def test_quick_work_is_watched_for_its_whole_budget_and_sampled_evenly():
    clock = FakeClock()
    found = sample(clock.work(*[1 / 512] * 1024, 1 / 1024), 3, clock, clock.reference, warm_seconds=1)
    assert found.kept(found.seconds) == found.kept(found.stages["work"]) == [1 / 512] * 100 + [1 / 1024] * 100
    assert (found.rounds[0], found.rounds[-1]) == (1 / 512, 1 / 1024)
    assert len(found.reference) == len(found.rounds) + 1


@pytest.mark.parametrize("budget", [2, 3, 4, 5, 10])
def test_a_stall_in_every_tenth_iteration_shows_in_the_kept_samples_and_in_overlapping_rounds(budget):
    clock = FakeClock()
    found = sample(clock.work(*([0.001] * 9 + [0.011]) * 1000), budget, clock, lambda: None, overlap=True)
    assert np.mean(found.kept(found.seconds)) == pytest.approx(0.002, rel=0.03)
    assert quick(found.rounds) > 0.0016


def test_a_long_budget_has_about_a_hundred_rounds():
    clock = FakeClock()
    assert len(sample(clock.work(1 / 8), 100, clock, lambda: None).rounds) == 101


@pytest.mark.parametrize(("patience", "kept", "attempts"), [(0, 4, 1), (20, 4, 2), (50, 2, 4)])
def test_patience_keeps_the_quickest_attempt(patience, kept, attempts):
    clock, speeds = FakeClock(), iter([4, 6, 3, 2, 4, 1])

    def attempt():
        return sample(clock.work(next(speeds)), 12 - 1e-9, clock, lambda: None, warm_seconds=2)

    best, count = quickest_attempt(attempt, patience, clock)
    assert (set(best.seconds), count) == ({kept}, attempts)


@pytest.mark.parametrize(("seconds", "samples"), [(1 / 1024, 1024), (0.125, 8), (0.75, 3), (2, 2), (100, 1)])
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
    assert sample(latency.launch, 400, latency, lambda: None, warm_seconds=40).seconds == [1] * 400
    assert (
        sample(training.launch, 400, training, lambda: None, warm_seconds=40, overlap=True).seconds
        == [1] * 400
    )
    assert training.waits < 310 < 700 < latency.waits  # each round also waits twice for its reference
