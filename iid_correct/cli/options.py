"""The options that several commands share, and opening the project."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Context, Option

from iid_correct.cli.messages import NoticeHandler
from iid_correct.errors import ParameterError

if TYPE_CHECKING:
    from iid_correct.project.project import Project


def create_option(metavar: str, description: str, *names: str) -> object:
    """Return the annotation of an option that takes a value."""
    return Option(*names, metavar=metavar, help=description)


DirectoryOption = Annotated[
    Path | None, create_option("DIR", "The project directory. Default: the current one.", "-C")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
DeviceOption = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: CUDA if present.")]
ForceOption = Annotated[
    bool, Option("--force", help="Disable the 1% limit, and keep a rejected correction.")
]
PerturbationOption = Annotated[
    list[str] | None,
    create_option("SPEC", "Such as blur:2, jpeg:10+noise:6 or file.py:function. Repeatable."),
]
FitOption = Annotated[
    str | None, create_option("auto|paper", "paper: one signal vector and k, with no training.")
]
ClassesOption = Annotated[str | None, create_option("FILE", "The outputs' names, one per line.")]
SizeOption = Annotated[str | None, create_option("N|HxW", "Resize to this, with no crop.")]
StatisticOption = Annotated[str | None, create_option("R,G,B", "Normalization, on a 0..1 scale.")]


class GlobalOptions(NamedTuple):
    """The options before the command's name."""

    project_directory: Path
    as_json: bool


@contextmanager
def open_project(
    context: Context, project_directory: Path | None, is_sharded: bool = False
) -> Iterator[Project]:
    """Yield the project. Notices, and anything that the user's model prints, go to stderr.

    Under torchrun, only rank 0 continues after the block. The others enter it if `is_sharded`.
    """
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        from iid_correct.distributed import SINGLE_PROCESS, sharded, use_context
        from iid_correct.project.project import Project

        logger = logging.getLogger("iid_correct")
        logger.addHandler(handler := NoticeHandler())
        stack.callback(logger.removeHandler, handler)
        is_main_rank = stack.enter_context(sharded())
        if not is_sharded:
            stack.enter_context(use_context(SINGLE_PROCESS))
        if is_main_rank or is_sharded:
            yield Project(project_directory or context.obj.project_directory)
    if not is_main_rank:
        raise typer.Exit


def is_json_requested(context: Context, as_json: bool) -> bool:
    """Return whether --json was given, before or after the command's name."""
    return as_json or context.obj.as_json


def parse_size(text: str | None) -> int | tuple[int, int] | None:
    """Parse --size."""
    if text is None:
        return None
    try:
        match [int(side) for side in text.lower().split("x")]:
            case [side]:
                return side
            case [height, width]:
                return height, width
        raise ValueError(text)
    except ValueError:
        raise ParameterError(f"Cannot parse --size {text}. Use the form 224 or 224x320.") from None


def parse_statistic(text: str | None, option: str) -> list[float] | None:
    """Parse --mean or --std."""
    try:
        return None if text is None else [float(value) for value in text.split(",")]
    except ValueError:
        raise ParameterError(f"Cannot parse {option} {text}. Use the form 0.5,0.5,0.5.") from None
