"""Prints the tables that a command was asked for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from segrepro.cli import options

if TYPE_CHECKING:
    from segrepro.catalog.targets import Target
    from segrepro.reporting.report import Summary


def show_reports(summary: "Summary", targets: "Sequence[Target]", as_json: bool) -> None:
    if as_json:
        options.print_json(summary.as_json())
        return
    asked = {f"{target.paper.name}/{name}" for target in targets for name in target.exhibits}
    for exhibit in summary.exhibits:
        if exhibit.path in asked and exhibit.has_results:
            click.echo(summary.markdown(exhibit.layout.paper.name, exhibit.layout.name))
    click.echo(f"Wrote {summary.out / 'README.md'} and {summary.out / 'index.html'}.", err=True)
