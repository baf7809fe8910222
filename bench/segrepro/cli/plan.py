"""`segrepro plan`."""

from typing import Any

import click

import segrepro
from segrepro.cli import options


@click.command("plan")
@options.targets
@options.request
@options.seeds
@options.device
@options.as_json
def command(targets: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Show which rows can run, which files the others need, and the jobs with their estimated times."""
    from segrepro.workflows.plan import describe

    plan = segrepro.plan(*targets, **arguments)
    options.show(as_json, lambda: plan, lambda: describe(plan))
