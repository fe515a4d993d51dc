"""Notices and progress bars. Raising the `iid_correct` logger's level to ERROR silences both."""

import logging
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import Progress

from iid_correct.distributed import is_main_rank
from iid_correct.utils.text import escape_control_characters

logger = logging.getLogger("iid_correct")
# Markup is disabled because file and class names are user input.
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_notice(message: str) -> None:
    """Log a decision that affects the result, on rank 0.

    The level is WARNING, which reaches stderr in a program that does not configure logging.
    """
    if is_main_rank():
        logger.warning("%s", escape_control_characters(message))


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[T]:
    """Iterate over `items`, under a progress bar if stderr is a terminal."""
    if not (error_console.is_terminal and is_main_rank() and logger.isEnabledFor(logging.WARNING)):
        yield from items
        return
    with Progress(console=error_console, transient=True, redirect_stdout=False) as progress:
        yield from progress.track(items, total=total, description=description.replace("[", r"\["))
