"""`segrepro report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import segrepro
from segrepro.cli import options
from segrepro.progress import say

if TYPE_CHECKING:
    from segrepro.reporting.report import Summary


def _parse_server_results(
    _ctx: click.Context, _param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Path]:
    parsed = {}
    for pair in pairs:
        row, _, file = (part.strip() for part in pair.partition("="))
        if not row or not file:
            raise click.BadParameter(f'"{pair}" is not ROW=FILE.')
        parsed[row] = Path(file).expanduser()
    return parsed


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@options.profile
@click.option("--data", type=options.FOLDER, help="Only makes paper the default profile: no data is read.")
@options.store
@options.settings
@options.out
@options.catalog
@click.option(
    "--server-result",
    "server_results",
    multiple=True,
    metavar="ROW=FILE",
    callback=_parse_server_results,
    help="Fill a row from the evaluation server's scores, saved as text. Repeatable.",
)
@options.as_json
def command(targets: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Write the reports from the store alone, with no data, weights or torch.

    A TARGET is a paper (holistic), one of its exhibits (holistic:table6), or a TOML file or folder.
    With --set, it shows the results that `reproduce` made under those settings.
    """
    show(segrepro.report(*targets, **arguments), as_json)


def show(summary: "Summary", as_json: bool) -> None:
    options.show(as_json, summary.as_json, lambda: summary)
    say(f"Wrote {summary.out / 'README.md'} and {summary.out / 'index.html'}.")
