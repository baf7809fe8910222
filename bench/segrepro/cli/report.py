"""`segrepro report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from segrepro.cli import options

if TYPE_CHECKING:
    from segrepro.catalog.targets import Target
    from segrepro.reporting.report import Summary


def _parse_server_results(
    _ctx: click.Context, _param: click.Parameter, pairs: tuple[str, ...]
) -> list[tuple[str, Path]]:
    parsed = []
    for pair in pairs:
        row, _, file = (part.strip() for part in pair.partition("="))
        if not row or not file:
            raise click.BadParameter(f'"{pair}" is not ROW=FILE.')
        parsed.append((row, Path(file).expanduser()))
    return parsed


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@options.profile
@click.option("--data", type=options.FOLDER, help="Only makes paper the default profile: no data is read.")
@options.store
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
def command(
    targets: tuple[str, ...],
    profile: str | None,
    data: Path | None,
    store: Path,
    out: Path | None,
    catalogs: tuple[Path, ...],
    server_results: list[tuple[str, Path]],
    as_json: bool,
) -> None:
    """Write the reports from the store alone, with no data, weights or torch.

    A TARGET is a paper (holistic), one of its exhibits (holistic:table6), or a TOML file or folder.
    """
    from segrepro.catalog.catalog import Catalog
    from segrepro.catalog.targets import select
    from segrepro.reporting.outcomes import Outcomes
    from segrepro.reporting.report import write_reports
    from segrepro.reporting.server import record_server_result
    from segrepro.store.store import Store

    profile = profile or ("paper" if data else "demo")
    catalog = Catalog(catalogs)
    selected = select(catalog, targets)
    papers = [target.paper for target in selected]
    outcomes = Outcomes(catalog, Store(store), profile)
    outcomes.require_some(selected)
    for row, file in server_results:
        record_server_result(outcomes, papers, row, file)
    # With no target named, a paper that was never run is left out.
    papers = [paper for paper in papers if targets or paper.name in outcomes.papers()]
    out = out or Path("reports") / profile
    show(write_reports(catalog, outcomes.store, papers, profile, out), selected, out, as_json)


def show(summary: "Summary", targets: Sequence["Target"], out: Path, as_json: bool) -> None:
    """Print the exhibits that were asked for. Of several, those with no results are left out."""
    if as_json:
        options.print_json(summary.as_json())
        return
    asked = {f"{target.paper.name}/{name}" for target in targets for name in target.exhibits}
    for exhibit in summary.exhibits:
        if exhibit.path in asked and (exhibit.has_results or len(asked) == 1):
            click.echo(summary.markdown(exhibit.layout.paper.name, exhibit.layout.name))
    runs = {(target.paper.name, need.run) for target in targets for need in target.needs}
    verdicts = [
        verdict
        for verdict in summary.verdicts
        if any((verdict.paper, side.run) in runs for side in verdict.claim.higher)
        and (verdict.shown.effect or f"{verdict.paper}/claims" in asked)
    ]
    if verdicts:
        click.echo(summary.verdicts_markdown(verdicts))
    click.echo(f"Wrote {out / 'README.md'} and {out / 'index.html'}.", err=True)
