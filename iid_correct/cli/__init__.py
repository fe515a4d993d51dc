"""The command line. It parses, calls and prints, and imports torch only inside a command."""

import os
import sys

from iid_correct.cli.app import app
from iid_correct.cli.messages import translate_message
from iid_correct.errors import InputError, RejectionError
from iid_correct.utils.text import escape_control_characters

__all__ = ["app", "main"]

EXIT_CODE_REJECTED = 4


def main() -> None:
    """Run a command. An InputError becomes one line on stderr, and exit code 1 or 4."""
    # Huge pages on Linux, where page faults take up to a tenth of a CNN's time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app()
    except InputError as error:
        message = f"Error: {escape_control_characters(translate_message(str(error)))}"
        if not isinstance(error, RejectionError):
            sys.exit(message)
        print(message, file=sys.stderr)
        sys.exit(EXIT_CODE_REJECTED)
