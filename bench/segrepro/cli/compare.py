"""`segrepro compare`."""

from pathlib import Path

import click

from segrepro.cli import options


@click.command("compare")
@click.argument("a")
@click.argument("b")
@options.store
@click.option("--out", type=options.FOLDER, help="Also write the comparison here, as Markdown, CSV and JSON.")
@options.as_json
def command(a: str, b: str, store: Path, out: Path | None, as_json: bool) -> None:
    """Compare two evaluations of the same images: A − B with its 95% interval, overall and by class.

    Each is a name or key in the store, or a folder from `score --out` or `evaluate --out`.
    """
    from segrepro.reporting.scores.comparison import (
        compare,
        describe_comparison,
        load_evaluation,
        write_comparison,
    )

    comparison = compare(load_evaluation(a, store), load_evaluation(b, store), (a, b))
    if out:
        write_comparison(comparison, out)
    if as_json:
        options.print_json(comparison)
    else:
        click.echo(describe_comparison(comparison))
