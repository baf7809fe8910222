"""The options of the commands that plan or run jobs, gathered into the runner's records."""

import functools
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from segrepro.cli import options
from segrepro.cli import resources as where
from segrepro.errors import InputError

Command = Callable[..., None]

_rows = click.option(
    "--rows", multiple=True, metavar="GLOB", help="Only the rows whose label or run matches. Repeatable."
)


def with_targets(command: Command) -> Command:
    return click.argument("targets", nargs=-1, metavar="[TARGET]...")(_rows(command))


def with_request(command: Command) -> Command:
    """Pass the shared options to the command as `request`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        from segrepro.planning.bindings import Request

        request = Request(
            store_folder=given.pop("store"),
            catalogs=given.pop("catalogs"),
            chosen_profile=given.pop("profile"),
            data=given.pop("data"),
            settings=given.pop("settings"),
            allow_partial=given.pop("allow_partial"),
            seeds=given.pop("seeds", 1),
            command=_command_line(),
        )
        command(request=request, **given)

    shared = (
        options.profile,
        options.data,
        options.store,
        options.settings,
        options.catalog,
        options.allow_partial,
    )
    return _with(gathered, shared)


def with_resources(command: Command) -> Command:
    """Pass the options that say where jobs run as `resources`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        from segrepro.execution.run_job import Resources, SlurmOptions
        from segrepro.execution.schedule import Detached

        chosen = {name: value for name in where.SLURM_FIELDS if (value := given.pop(name))}
        slurm = SlurmOptions(**chosen) if given.pop("executor") == "slurm" else None
        if chosen and not slurm:
            raise InputError("--detach and the --slurm-* options need --executor slurm.")
        resources = Resources(given.pop("device"), given.pop("workers"), slurm)
        if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from segrepro.execution.backends.torchrun import lead_or_follow

            lead_or_follow(lambda resources: command(resources=resources, **given), resources)
            return
        try:
            command(resources=resources, **given)
        except Detached as detached:
            if given.get("as_json"):
                options.print_json({"submitted": detached.ids})
            else:
                click.echo(detached)

    return _with(gathered, where.OPTIONS)


def _with(command: Command, decorators: tuple[Callable[[Command], Command], ...]) -> Command:
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def _command_line() -> str:
    """As typed, but for paths outside this folder: reports quote it, and reports are shared."""
    return shlex.join(["segrepro", *map(_portable, sys.argv[1:])])


def _portable(argument: str) -> str:
    option, equals, value = argument.rpartition("=")
    path = Path(value)
    return f"{option}{equals}{path.name}" if path.is_absolute() or ".." in path.parts else argument
