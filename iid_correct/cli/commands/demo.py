"""`iid-correct demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument


def run_command(output_directory: Annotated[Path, Argument(metavar="DIR")] = Path("demo")) -> None:
    """Train a chess model on a watermark, then correct it. Runs offline."""
    from iid_correct.cli.demo import run_demo

    run_demo(output_directory)
