"""The options that say where jobs run."""

import functools
import math
import os
import re
from typing import Any

import click

from segrepro.cli import options

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def _minutes(_ctx: click.Context, _param: click.Parameter, text: str | None) -> int | None:
    """sbatch's own forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if text is None:
        return None
    if match := _TIME.fullmatch(text.strip()):
        units = (1440, 60, 1, 1 / 60) if match[1] or match[4] else (0, 1, 1 / 60, 0)
        if minutes := math.ceil(
            sum(int(n or 0) * unit for n, unit in zip(match.groups(), units, strict=True))
        ):
            return minutes
    raise click.BadParameter(f'"{text}" is not a time limit. Give minutes, H:MM:SS or D-HH.')


def _gpus(_ctx: click.Context, _param: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"([\w.-]+:)?[01]", text):
        raise click.BadParameter(
            f'"{text}" is not 0, 1 or TYPE:1. A job uses one GPU; torchrun spreads one over several.'
        )
    return text


def _flags(_ctx: click.Context, _param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str | bool]:
    flags: dict[str, str | bool] = {}
    for pair in pairs:
        if not (match := re.fullmatch(r"(?:--)?([a-z][\w-]+)(?:=(.+))?", pair.strip())):
            raise click.BadParameter(
                f'"{pair}" is not NAME or NAME=VALUE, with the long name that sbatch uses.'
            )
        flags[match[1].replace("_", "-")] = match[2] or True
    return flags


_options = options.combined(
    click.option(
        "--device",
        default="auto",
        show_default=True,
        help="cpu, cuda:N, mps, or a list that runs a job on each: cuda:0,cuda:1. auto takes every GPU.",
    ),
    click.option(
        "--workers",
        type=click.IntRange(min=0),
        help="Threads that read training data ahead.  [default: as needed]",
    ),
    click.option(
        "--executor",
        type=click.Choice(["local", "slurm"]),
        default="local",
        show_default=True,
        help="Run the jobs here, or submit them.",
    ),
    click.option("--detach", is_flag=True, help="Submit and exit. The same command attaches again."),
    click.option("--slurm-partition", metavar="NAME", help="[default: the cluster's]"),
    click.option(
        "--slurm-time",
        metavar="LIMIT",
        callback=_minutes,
        help="Minutes or H:MM:SS, after which a job requeues from its checkpoint.  [default: 4:00:00]",
    ),
    click.option(
        "--slurm-gpus",
        metavar="[TYPE:]N",
        callback=_gpus,
        help="[default: 1, or 0 with --device cpu]",
    ),
    click.option("--slurm-cpus", type=click.IntRange(min=1), help="For each job.  [default: 4]"),
    click.option("--slurm-memory", metavar="SIZE", help="Such as 32G.  [default: the cluster's]"),
    click.option(
        "--slurm-option",
        "slurm_options",
        multiple=True,
        metavar="NAME[=VALUE]",
        callback=_flags,
        help="Any other sbatch option, such as account=vision. Repeatable.",
    ),
)


def runs_jobs(command: options.Command) -> options.Command:
    """Add these options to a command, and let it run under torchrun or detach from Slurm."""

    @functools.wraps(command)
    def launched(**given: Any) -> None:
        from segrepro.execution.resources import Resources
        from segrepro.execution.schedule import Detached

        if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from segrepro.execution.backends.torchrun import lead_or_follow

            resources, rest = Resources.parse(given)
            lead_or_follow(
                lambda own: command(device=own.device, workers=own.workers, ranks=own.ranks, **rest),
                resources,
            )
            return
        try:
            command(**given)
        except Detached as detached:
            options.show(given["as_json"], {"submitted": detached.ids}.copy, detached.__str__)

    return _options(launched)
