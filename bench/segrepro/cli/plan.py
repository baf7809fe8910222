from typing import TYPE_CHECKING

import click

from segrepro.cli import options
from segrepro.cli.request import with_request, with_targets

if TYPE_CHECKING:
    from segrepro.planning.bindings import Request


@click.command("plan")
@with_targets
@with_request
@options.seeds
@options.device
@options.as_json
def command(
    request: "Request", targets: tuple[str, ...], rows: tuple[str, ...], device: str, as_json: bool
) -> None:
    """Show which rows can run, which files the others need, and the jobs with their estimated times."""
    from segrepro.workflows.plan import describe, outlook

    plan = outlook(request, targets, rows, device)
    if as_json:
        options.print_json(plan)
    else:
        click.echo(describe(plan))
