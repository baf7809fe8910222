"""`segrepro check`."""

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
def command(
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

    Exit codes: 0 passed; 1 a regression, a NaN or a failed job; 2 bad input; 3 a result that is
    missing, or whose comparison is inconclusive.
    """
    from segrepro.gate import render
    from segrepro.gate.accept import accept as accept_results
    from segrepro.gate.check import check

    if accept:
        notes = accept_results(results, baseline)
        if as_json:
            options.print_json({"accepted": str(baseline), "notes": notes})
        else:
            click.echo("\n".join(notes))
        return
    gate = check(results, baseline, tolerance)
    render.write_files(gate, summary, junit, inputs=[results, baseline])
    if as_json:
        options.print_json(render.as_json(gate))
    elif not gate.having("bad input"):
        click.echo(render.markdown(gate))
    click.echo(render.headline(gate), err=True)
    raise click.exceptions.Exit(gate.exit_code)
