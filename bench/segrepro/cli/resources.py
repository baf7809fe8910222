"""The options that say where jobs run."""

import math
import re

import click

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


SLURM_FIELDS = ("partition", "minutes", "gpus", "cpus", "memory", "parameters", "detach")

OPTIONS = (
    click.option(
        "--device",
        default="auto",
        show_default=True,
        help="cpu, cuda:N, or a list that runs one job on each, such as cuda:0,cuda:1. auto takes every GPU.",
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
    click.option("--slurm-partition", "partition", metavar="NAME", help="[default: the cluster's]"),
    click.option(
        "--slurm-time",
        "minutes",
        metavar="LIMIT",
        callback=_minutes,
        help="Minutes or H:MM:SS, after which a job requeues from its checkpoint.  [default: 4:00:00]",
    ),
    click.option(
        "--slurm-gpus",
        "gpus",
        metavar="[TYPE:]N",
        callback=_gpus,
        help="[default: 1, or 0 with --device cpu]",
    ),
    click.option("--slurm-cpus", "cpus", type=click.IntRange(min=1), help="For each job.  [default: 4]"),
    click.option("--slurm-memory", "memory", metavar="SIZE", help="Such as 32G.  [default: the cluster's]"),
    click.option(
        "--slurm-option",
        "parameters",
        multiple=True,
        metavar="NAME[=VALUE]",
        callback=_flags,
        help="Any other sbatch option, such as account=vision. Repeatable.",
    ),
)
