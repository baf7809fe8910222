"""The `segrepro` command. A subcommand's module loads only when it runs, so `--help` is instant."""

import errno
from importlib import import_module
from typing import Any

import click

from segrepro.errors import InputError, SegreproError, unknown_name

COMMANDS = {
    "reproduce": "Plan, run what is missing, and write the reports.",
    "plan": "Show the jobs, which are done, and the time left.",
    "report": "Write the reports from the store alone.",
    "train": "Train one model on one dataset.",
    "evaluate": "Score a model on a dataset.",
    "rank": "Rank backbones on a dataset by mIU, size and speed.",
    "predict": "Write masks and overlays for images.",
    "export": "Write a model as ONNX, a torch.export program or a state dict.",
    "score": "Score a folder of masks.",
    "compare": "Compare two evaluations, image by image.",
    "profile": "Measure size, FLOPs, latency, throughput and memory.",
    "check": "Gate results against a baseline.",
    "models": "List and verify models.",
    "data": "List, check and fetch datasets.",
    "runs": "List, show, clean, export and import finished work.",
}

_INTERRUPTED = 130
_BAD_PATH = {errno.EACCES, errno.EEXIST, errno.EISDIR, errno.ENOENT, errno.ENOTDIR, errno.EROFS}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise click.UsageError(str(unknown_name("command", cmd_name, COMMANDS)), ctx)
        return import_module(f"segrepro.cli.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SegreproError as error:
            message, code = str(error), error.exit_code
        except BrokenPipeError:
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            code = InputError.exit_code if error.errno in _BAD_PATH else SegreproError.exit_code
        except KeyboardInterrupt:
            message, code = "Interrupted. Run the same command to go on.", _INTERRUPTED
        click.echo(f"Error: {message}", err=True)
        ctx.exit(code)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="segrepro")
def main() -> None:
    """Reproduce and benchmark semantic segmentation.

    Exit codes: 0 fine; 1 a failed job or a regression; 2 bad input; 3 missing or incomparable results.
    """
