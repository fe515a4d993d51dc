"""Lines and tables on the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from iid_correct.cli.messages import translate_message
from iid_correct.progress import error_console
from iid_correct.utils.text import escape_control_characters

# Markup is disabled because file and class names are user input.
console = Console(markup=False, highlight=False, emoji=False)


def print_line(text: str = "") -> None:
    """Print one unwrapped line to stdout."""
    console.print(escape_control_characters(text), soft_wrap=True)


def print_error_line(text: str) -> None:
    """Print one line to stderr."""
    error_console.print(escape_control_characters(translate_message(text)))


def create_table(first_heading: str, *numeric_headings: str) -> Table:
    """Return a table whose first column wraps, and whose others are right-aligned."""
    columns = (Column(heading, justify="right") for heading in numeric_headings)
    return Table(
        Column(first_heading, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False
    )


def add_table_row(table: Table, *cells: object) -> None:
    """Add a row of cells that may contain user input."""
    table.add_row(*(escape_control_characters(str(cell)) for cell in cells))
