from pathlib import Path
from typing import TYPE_CHECKING

import click

from segrepro.cli import options
from segrepro.cli.report import show
from segrepro.cli.request import with_request, with_resources, with_targets

if TYPE_CHECKING:
    from segrepro.execution.run_job import Resources
    from segrepro.planning.bindings import Request


@click.command("reproduce")
@with_targets
@with_request
@options.seeds
@options.out
@with_resources
@options.as_json
def command(
    request: "Request",
    resources: "Resources",
    targets: tuple[str, ...],
    rows: tuple[str, ...],
    out: Path | None,
    as_json: bool,
) -> None:
    """Plan, run what is missing, and write the reports.

    A TARGET is a paper (holistic, oaseg), one of its tables or figures (holistic:table6), or a TOML
    file. The default is everything.
    """
    from segrepro.workflows.reproduce import reproduce

    out = out or Path("reports") / request.profile
    done = reproduce(request, targets, rows, resources, out)
    show(done.summary, done.targets, out, as_json)
    if done.shortfall:
        raise done.shortfall
