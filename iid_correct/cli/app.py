"""The application and its commands."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from iid_correct.cli.commands import (
    compare,
    demo,
    explain,
    export,
    find,
    influence,
    label,
    learn,
    report,
    suppress,
)
from iid_correct.cli.options import DirectoryOption, GlobalOptions, JsonOption

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (learn, suppress, compare, export, report, find, explain, influence, label, demo):
    app.command(_module.__name__.rpartition(".")[2])(_module.run_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"iid-correct {version('iid-correct')}")
        raise typer.Exit


@app.callback()
def store_global_options(
    context: typer.Context,
    project_directory: DirectoryOption = None,
    as_json: JsonOption = False,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the shortcut that an image classifier depends on, suppress it, and export ONNX."""
    context.obj = GlobalOptions(project_directory or Path(), as_json)
