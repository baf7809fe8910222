"""Runs commands in real processes that cost no imports: each is forked from a server that has run one."""

import csv
import multiprocessing
import os
import runpy
import sys
import time
from contextlib import suppress
from itertools import count
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil

from segrepro.store.store import Store

TESTS = Path(__file__).parents[1]
PATIENCE = 900  # only a hang should reach it, however slow the machine

_comparison = runpy.run_path(str(TESTS.parent / "scripts" / "same_results.py"))
_context = multiprocessing.get_context("forkserver")
_numbers = count()


class Command:
    """`before` is called in the new process, with `values`."""

    def __init__(self, folder, arguments, environment=(), before=None, values=()):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self._streams = [folder / f"{next(_numbers)}.{name}" for name in ("out", "err")]
        for path in self._streams:
            path.touch()
        _context.set_forkserver_preload(["pytest", "forked_warm"])
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=os.pathsep.join(sys.path)):
            forkserver.ensure_running()
        words = list(map(str, arguments))
        self.process = _context.Process(
            target=_run, args=(folder, words, dict(environment), self._streams, before, values)
        )
        self.process.start()

    @property
    def code(self):
        self.process.join(PATIENCE)
        assert self.process.exitcode is not None, f"The command hangs:\n{self.err}"
        return self.process.exitcode

    def ends(self, code=0):
        assert self.code == code, self.err
        assert "Traceback" not in self.err
        return self

    @property
    def out(self):
        return self._streams[0].read_text()

    @property
    def err(self):
        return self._streams[1].read_text()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        # Any of them may end by itself meanwhile.
        with suppress(psutil.NoSuchProcess):
            for member in [*self.family(), self.process] if self.process.is_alive() else ():
                with suppress(psutil.NoSuchProcess):
                    member.kill()


class Project:
    """A folder in which a user runs the toy paper."""

    def __init__(self, folder, catalog):
        self.folder, self.catalog, self.commands = folder, catalog, []

    def start(self, *arguments, mishap="", environment=(), **options):
        words = [*arguments, "--catalog", self.catalog]
        words += ["--profile", "demo"] if arguments[0] != "runs" else []
        command = Command(self.folder, words, {"TOY_MISHAP": mishap, **dict(environment)}, **options)
        self.commands.append(command)
        return command

    def reproduce(self, *arguments, target="toy", device="cpu", **options):
        return self.start("reproduce", target, "--device", device, "--out", "out", *arguments, **options)

    @property
    def store(self):
        return Store(self.folder / "runs")

    def job(self, kind, run):
        """Its folder."""
        binding = self.store.binding("demo", "toy", run)
        return self.store.folder({"train": binding.weights, "evaluate": binding.evaluations}[kind][0])

    def log(self, kind, run):
        return (self.job(kind, run) / "log.txt").read_text()

    def statuses(self):
        with (self.folder / "out" / "results.csv").open(newline="", encoding="utf-8-sig") as file:
            return {row["row"]: row["status"] for row in csv.DictReader(file)}

    def differences(self, other):
        both = (_comparison["results"](each.folder / "runs", each.folder / "out") for each in (self, other))
        return _comparison["differences"](*both)

    def wait_for_pause(self):
        wait_until((self.folder / "paused").exists)

    def end_pause(self):
        (self.folder / "paused").unlink()


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


def is_gone(process):
    """An orphan that has exited stays a zombie in a container that has nothing to reap it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _run(folder, arguments, environment, streams, before, values):
    from segrepro.cli.main import main

    os.chdir(folder)
    os.environ.update(environment)
    for number, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    if before:
        before(*values)
    sys.argv = ["segrepro", *arguments]
    main(arguments)
