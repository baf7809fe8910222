"""`profile NEW --against OLD`: a process for each model, and their turns alternate.

Whatever slows the machine then slows both, and cancels in the ratio of two neighbouring turns.
"""

import json
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from segrepro.catalog.definitions import validated
from segrepro.errors import InputError, NotComparableError, SegreproError
from segrepro.gate.paired import (
    FEWEST_PAIRS,
    PROCESS_SPREAD,
    PairedTiming,
    SpeedComparison,
    compare_pairs,
    settled,
)
from segrepro.outputs import Outputs
from segrepro.profiling.conditions import Conditions
from segrepro.profiling.rows import OK, Row
from segrepro.progress import say
from segrepro.store.run_result import RunResult
from segrepro.workflows.request import Location

TOLERANCE_PERCENT = 10.0
PATIENCE_SECONDS = 60.0

_FILES = ("against.md", "against.json")
_NOT_TIMINGS = ("size_only", "trace", "baseline")
_LOOK_AGAIN = 1.25  # times the pairs so far: each look is another chance of an error


@dataclass(frozen=True, order=True)
class Ready:
    """A side's message that it has warmed up for a measure. Both go through theirs in this order."""

    row: int
    place: int
    measure: str
    conditions: tuple[int, str, str, str]
    """Batch size, image size, precision and mode."""


def time_against(
    new: Any,
    old: Any,
    tolerance: float | None = None,
    out: Location | None = None,
    **options: Any,
) -> SpeedComparison:
    """`options` are those of `profile`, and hold for both sides."""
    tolerance = TOLERANCE_PERCENT if tolerance is None else tolerance
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is a percentage of 0 or more, not {tolerance}.")
    if not all(isinstance(each, str | PathLike | RunResult) for each in (new, old)):
        raise InputError("--against compares one definition, run or weights file with another. Name each.")
    for name in filter(options.get, _NOT_TIMINGS):
        raise InputError(f"--{name.replace('_', '-')} does not go with --against.")
    timing = {name: options[name] for name in Conditions.model_fields if name in options}
    conditions = validated(Conditions, {"patience": PATIENCE_SECONDS} | timing, "profile")
    outputs = Outputs(Path(out), _FILES) if out else None
    attempts: dict[object, list[PairedTiming]] = {}
    verdicts: dict[object, PairedTiming | None] = {}
    while True:
        done = {subject for subject, verdict in verdicts.items() if verdict}
        with _Side(new, options, SegreproError) as after, _Side(old, options, NotComparableError) as before:
            taken = [
                *_timings(after, before, conditions, tolerance, done),
                *_broken_rows(after.rows, before.rows),
            ]
        # A timing that did not come again broke off, and its row says so.
        verdicts = {subject: verdicts[subject] for subject in verdicts if subject in done}
        for each in (each for each in taken if each.subject not in done):
            attempts.setdefault(each.subject, []).append(each)
            verdicts[each.subject] = settled(attempts[each.subject], tolerance)
        if None not in verdicts.values():
            break
        say("A timing is near the tolerance, so two new processes take it again.")
    timings = filter(None, map(verdicts.get, attempts))
    found = SpeedComparison(after.name, before.name, after.rows[0].device or "", tolerance, tuple(timings))
    if outputs:
        outputs.write(dict(zip(_FILES, (f"{found}\n", json.dumps(found.as_json(), indent=1)), strict=True)))
    return found


class _Side(subprocess.Popen):
    """One model's process, which `workflows.side` runs. Messages are pickles on its stdin and stdout."""

    def __init__(self, model: Any, options: dict[str, Any], on_crash: type[SegreproError]) -> None:
        command = [sys.executable, "-P", "-m", "segrepro.workflows.side"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.name = model.name if isinstance(model, RunResult) else fspath(model)
        self._on_crash, self._request = on_crash, (model, options)
        self.ready: Ready | None = None
        self.rows: list[Row] = []

    def __enter__(self) -> "_Side":
        self.send(self._request)
        return self

    def __exit__(self, *error: Any) -> None:
        if not self.rows:
            self.kill()
        with suppress(BrokenPipeError):
            super().__exit__(*error)

    def send(self, message: object) -> None:
        assert self.stdin
        with suppress(BrokenPipeError):  # `receive` reports it
            self.stdin.write(pickle.dumps(message))
            self.stdin.flush()

    def receive(self) -> float | None:
        """A turn's seconds. None if the side has gone on to its next measure, or has finished."""
        assert self.stdout
        try:
            message = pickle.load(self.stdout)
        except EOFError:
            raise self._on_crash(
                f"The process that timed {self.name} ended with code {self.wait()}."
            ) from None
        if isinstance(message, SegreproError):
            raise message
        if isinstance(message, float):
            return message
        self.ready, self.rows = (message, []) if isinstance(message, Ready) else (None, message)
        return None


def _timings(
    new: _Side, old: _Side, conditions: Conditions, tolerance: float, done: Container[object]
) -> Iterator[PairedTiming]:
    new.receive()
    old.receive()
    while waiting := [side.ready for side in (new, old) if side.ready]:
        ready = min(waiting)
        about = (ready.measure, *ready.conditions)
        if about in done:
            pass
        elif new.ready == old.ready:
            say(f"Timing {ready.measure} in turns")
            if found := _race(new, old, conditions, tolerance):
                yield PairedTiming(*about, **found)
        elif new.ready == ready:
            yield PairedTiming(*about, "new", "only the new model has it")
        else:
            yield PairedTiming(*about, "missing", "only the old model has it")
        for side in (new, old):
            if side.ready == ready:
                side.send(False)
                side.receive()


def _race(new: _Side, old: _Side, conditions: Conditions, tolerance: float) -> dict[str, Any] | None:
    """Take pairs of turns until they decide or patience ends. None if a side breaks off, as its row says."""
    seconds: dict[_Side, list[float]] = {new: [], old: []}
    started, look = time.monotonic(), FEWEST_PAIRS
    while True:
        # Each goes first in turn, since the second finds the caches full of the other's data.
        for side in (new, old) if len(seconds[new]) % 2 else (old, new):
            side.send(True)
            if (taken := side.receive()) is None:
                return None
            seconds[side].append(taken)
        pairs, spent = len(seconds[new]), time.monotonic() - started
        is_late = spent >= conditions.patience and pairs >= FEWEST_PAIRS
        if spent >= 2 * conditions.seconds and (pairs >= look or is_late):
            found, look = compare_pairs(seconds[new], seconds[old], tolerance), int(_LOOK_AGAIN * pairs)
            # Once the interval is this narrow, only other processes can tell more.
            is_narrow = found["high"] - found["low"] < PROCESS_SPREAD / 2
            if is_late or is_narrow or found["grade"] != "inconclusive":
                return found


def _broken_rows(new: list[Row], old: list[Row]) -> Iterator[PairedTiming]:
    for after, before in zip(new, old, strict=True):
        about = ("all", after.batch_size or 1, str(after.size), str(after.precision), str(after.mode))
        if after.status != OK and (before.status == OK or after.status.startswith("failed")):
            yield PairedTiming(*about, "regression", f"the new model: {after.status}")
        elif before.status != OK:
            yield PairedTiming(*about, "missing", f"the old model: {before.status}")
