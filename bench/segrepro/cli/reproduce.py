"""`segrepro reproduce`."""

from typing import Any

import click

import segrepro
from segrepro.cli import options
from segrepro.cli.report import show
from segrepro.cli.resources import runs_jobs


@click.command("reproduce")
@options.targets
@options.request
@options.seeds
@options.fresh
@options.out
@runs_jobs
@options.as_json
def command(targets: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Plan, run what is missing, and write the reports.

    A TARGET is a paper (holistic, oaseg), one of its tables or figures (holistic:table6), or a TOML
    file. The default is everything.
    """
    summary = segrepro.reproduce(*targets, strict=False, **arguments)
    show(summary, as_json)
    if summary.shortfall:
        raise summary.shortfall
