"""Which of a plan's jobs may start, and how each one ended."""

import time
from collections.abc import Container
from dataclasses import dataclass, field

from segrepro.errors import SegreproError
from segrepro.planning.jobs import Job
from segrepro.progress import duration, say
from segrepro.store.locks import BusyError, is_busy
from segrepro.store.store import Store


class Detached(Exception):
    """The jobs go on without this command. `ids` holds Slurm's id of each, by key."""

    def __init__(self, ids: dict[str, str]) -> None:
        listed = " ".join(ids.values())
        super().__init__(f"Slurm jobs: {listed}\nRun the command without --detach to wait for the results.")
        self.ids = ids


@dataclass(frozen=True)
class Running:
    job: Job
    place: str
    since: float = field(default_factory=time.monotonic)


class Schedule:
    """A failure blocks only the jobs that need it."""

    def __init__(self, waiting: dict[str, Job], store: Store) -> None:
        self.store = store
        self.jobs = dict(waiting)
        self.waiting = dict(waiting)
        self.running: dict[str, Running] = {}
        self.failures: dict[str, SegreproError] = {}
        self._numbers: dict[str, int] = {}
        self._awaited: set[str] = set()

    @property
    def unfinished(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def width(self) -> int:
        """How many devices are worth starting: one for each chain of jobs that do real work."""
        heavy = {key: job for key, job in self.jobs.items() if job.kind != "size"}
        needed = [need for job in heavy.values() for need in job.needs if need in heavy]
        firsts = [job for job in heavy.values() if not heavy.keys() & set(job.needs)]
        return max(1, len(firsts) + len(needed) - len(set(needed)))

    def next(self, among: Container[str] | None = None) -> Job | None:
        """The first job, of all or `among` some, that has all it needs and that no other command runs."""
        elsewhere = []
        for key, job in list(self.waiting.items()):
            if among is not None and key not in among:
                continue
            if any(need in self.waiting or need in self.running for need in job.needs):
                continue
            # A timing waits for an idle machine.
            if job.kind == "speed" and (
                self.running or any(each.kind != "speed" for each in self.waiting.values())
            ):
                continue
            if self.store.state(key) == "done":
                del self.waiting[key]
            elif is_busy(self.store, key):
                elsewhere.append(job)
            else:
                return job
        for job in elsewhere:
            if job.key not in self._awaited:
                self._awaited.add(job.key)
                say(f"Waiting for another command, which is running {job.kind} {job.label}.")
        return None

    def start(self, job: Job, place: str = "") -> None:
        self.running[job.key] = Running(self.waiting.pop(job.key), place)
        say(f"{self.title(job)}{f' ({place})' if place else ''}")

    def put_back(self, job: Job) -> None:
        del self.running[job.key]
        self.waiting = {key: each for key, each in self.jobs.items() if key in self.waiting or each is job}

    def end(self, job: Job, error: SegreproError | None) -> None:
        if isinstance(error, BusyError):
            self.put_back(job)
            return
        self.waiting.pop(job.key, None)
        running = self.running.pop(job.key, None)
        took = f" after {duration(time.monotonic() - running.since)}" if running else ""
        if error:
            say(f"{self.title(job)} failed{took}: {error}")
            self._fail(job, error)
        elif running is None or running.place:
            say(f"{self.title(job)} finished{took}")

    def title(self, job: Job) -> str:
        number = self._numbers.setdefault(job.key, len(self._numbers) + 1)
        return f"[{number}/{len(self.jobs)}] {job.kind} {job.label}"

    def _fail(self, job: Job, error: SegreproError) -> None:
        # A copy, because the traceback would keep the job's model in memory.
        self.failures[job.key] = type(error)(str(error))
        for key, blocked in list(self.waiting.items()):
            if job.key in blocked.needs and key in self.waiting:
                del self.waiting[key]
                reason = f"It needs {job.kind} {job.label}, which failed."
                self.store.fail(key, reason)
                self._fail(blocked, SegreproError(reason))
