from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from segrepro.cli import options
from segrepro.cli.request import with_request, with_resources

if TYPE_CHECKING:
    from segrepro.execution.run_job import Resources
    from segrepro.planning.bindings import Request


@click.command("evaluate")
@click.argument("model", metavar="MODEL_OR_RUN")
@click.option("--dataset", required=True, help="A catalog name, a TOML file or a folder.")
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="[default: the reported one]")
@click.option(
    "--scorer",
    "scorers",
    multiple=True,
    help="Also score through truth-filter, crf, sweep or head:NAME, in the same pass. Repeatable.",
)
@click.option("--name", help="What `compare` calls this evaluation.  [default: the run's name]")
@click.option("--out", type=options.FOLDER, help="Where the details go.  [default: the job's folder]")
@with_request
@with_resources
@options.as_json
def command(
    request: "Request",
    resources: "Resources",
    model: str,
    dataset: str,
    split: Any,
    scorers: tuple[str, ...],
    name: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Score a trained run, a weights file, or a model that is ready as it is.

    A model's name means its latest run on this dataset. Test-time options go through --set:
    test_scales=[0.75,1,1.25], test_flip=true, window=512, crf=true, boundary=true.
    """
    from segrepro.progress import say
    from segrepro.reporting.scores.details import write_details
    from segrepro.scoring.result import describe, summary
    from segrepro.workflows.single import evaluate

    finished = evaluate(request, model, dataset, resources, split, scorers, name)
    evaluation = request.store.evaluation(finished.key)
    if out:
        evaluation.save(out)
    out = out or request.store.folder(finished.key)
    write_details(evaluation, out)
    if as_json:
        record = request.store.record(finished.key)
        origin = {
            "weights": record.result.get("weights"),
            "device": record.device,
            "precision": record.precision,
        }
        options.print_json({**summary(evaluation), "run": finished.name, "key": finished.key, **origin})
    else:
        click.echo(describe(evaluation))
    say(f"Evaluation {finished.name} ({finished.key}); details are in {out}.")
