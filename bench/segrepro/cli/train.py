from typing import TYPE_CHECKING

import click

from segrepro.cli import options
from segrepro.cli.request import with_request, with_resources

if TYPE_CHECKING:
    from segrepro.execution.run_job import Resources
    from segrepro.planning.bindings import Request


@click.command("train")
@click.argument("model")
@click.option("--dataset", required=True, help="A catalog name, a TOML file or a folder.")
@click.option("--recipe", help="How to train.  [default: the model's own]")
@click.option("--name", help="What later commands call this run.  [default: MODEL-DATASET]")
@with_request
@options.seeds
@with_resources
@options.as_json
def command(
    request: "Request",
    resources: "Resources",
    model: str,
    dataset: str,
    recipe: str | None,
    name: str | None,
    as_json: bool,
) -> None:
    """Train MODEL, a catalog name or a TOML file. The same command resumes an interrupted run."""
    from segrepro.workflows.single import describe_training, train, training_summary

    finished = train(request, model, dataset, resources, recipe, name)
    summaries = [training_summary(request.store, run) for run in finished]
    if as_json:
        options.print_json(summaries[0] if request.seeds == 1 else summaries)
    else:
        click.echo("\n".join(map(describe_training, summaries)))
