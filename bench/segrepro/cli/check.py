"""`segrepro check`."""

import math
from pathlib import Path

import click

from segrepro.cli import options

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("check")
@click.argument("results", type=_FILE)
@click.option("--baseline", type=_FILE, required=True, help="Earlier results of the same command.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 100),
    metavar="POINTS",
    help="How far any score may fall.  [default: tight for the same weights, else from the seeds' spread]",
)
@click.option("--markdown", "summary", type=_FILE, help="Also write the summary here, for a pull request.")
@click.option("--junit", type=_FILE, help="Write JUnit XML here.")
@click.option("--accept", is_flag=True, help="Replace the baseline with RESULTS, and check nothing.")
@options.as_json
@click.pass_context
def command(
    ctx: click.Context,
    results: Path,
    baseline: Path,
    tolerance: float | None,
    summary: Path | None,
    junit: Path | None,
    accept: bool,
    as_json: bool,
) -> None:
    """Gate accuracy, size and speed against a baseline.

    RESULTS is a results.csv or profile.csv, or what score, evaluate or profile prints with --json.

    Exit codes: 0 passed; 1 a regression, a NaN or a failed job; 2 bad input; 3 missing or not comparable.
    """
    from segrepro.files import write_text
    from segrepro.gate import accept as accepting
    from segrepro.gate import check as judge
    from segrepro.gate import render

    if tolerance is not None and math.isnan(tolerance):
        raise click.BadParameter("nan is not a number of points.", param_hint="--tolerance")
    if {path.resolve() for path in (summary, junit) if path} & {results.resolve(), baseline.resolve()}:
        raise click.UsageError("--markdown and --junit would overwrite RESULTS or the baseline.")
    if accept:
        notes = accepting.accept(results, baseline)
        if as_json:
            options.print_json({"accepted": str(baseline), "notes": notes})
        else:
            click.echo("\n".join(notes))
        return

    gate = judge.check(results, baseline, tolerance)
    if summary:
        write_text(summary, render.markdown(gate))
    if junit:
        write_text(junit, render.junit(gate))
    if as_json:
        options.print_json(render.as_json(gate))
    elif not gate.having("bad input"):
        click.echo(render.markdown(gate))
    click.echo(("Error: " if gate.failures else "") + render.headline(gate), err=True)
    ctx.exit(gate.exit_code)
