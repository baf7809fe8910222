"""Under torchrun, rank 0 runs the command, and the others only help with the jobs that it sends them."""

import os
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

from segrepro.errors import InputError
from segrepro.execution.devices import listed_devices
from segrepro.execution.resources import Resources
from segrepro.execution.work import Work
from segrepro.hardware import Hardware
from segrepro.progress import STDOUT, silenced
from segrepro.training.distributed import Ranks
from segrepro.training.interrupts import handling_signals, stopping_on_signals


def lead_or_follow(command: Callable[[Resources], None], resources: Resources) -> None:
    if resources.slurm:
        raise InputError("torchrun runs jobs here, and --executor slurm submits them. Use one of the two.")
    device = _own_device(resources.device)
    with silenced(STDOUT):  # in torch 2.10, gloo announces its connections there
        ranks = Ranks.join(Hardware.choose(device, "float32").device)
    resources = replace(resources, device=device, ranks=ranks)
    try:
        if ranks.leads:
            _lead(command, resources, ranks)
        else:
            _follow(resources, ranks)
    finally:
        ranks.leave()


def _own_device(text: str) -> str:
    devices = listed_devices("auto" if text == "cuda" else text)
    if set(devices) == {"cpu"} and text != "cuda":
        return "cpu"
    rank = int(os.environ["LOCAL_RANK"])
    here = int(os.environ.get("LOCAL_WORLD_SIZE", rank + 1))
    if len(set(devices[:here]) - {"cpu"}) < here:
        raise InputError(
            f"--device {text} does not give each of {here} ranks a GPU of its own. "
            "Start fewer ranks, or list more GPUs."
        )
    return devices[rank]


def _lead(command: Callable[[Resources], None], resources: Resources, ranks: Ranks) -> None:
    with stopping_on_signals():
        try:
            command(resources)
        finally:
            if not ranks.lost:
                ranks.announce(None)


def _follow(resources: Resources, ranks: Ranks) -> None:
    signals: list[int] = []
    with (
        handling_signals(lambda number, _: signals.append(number)),
        Path(os.devnull).open("w") as nowhere,
        redirect_stderr(nowhere),
    ):
        while order := ranks.announce(None):
            job, store = order
            try:
                with ranks.together(), stopping_on_signals():
                    if signals:
                        raise KeyboardInterrupt
                    hardware = Hardware.choose(resources.device, job.precision)
                    Work(job, store, hardware, resources.workers, ranks).run()
            except (Exception, KeyboardInterrupt):
                # Rank 0 has heard of it, and reports it.
                if ranks.lost:
                    raise
