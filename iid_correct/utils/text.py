"""Text formatting for messages."""

from collections.abc import Iterable

MAX_SUMMARY_LENGTH = 200


def summarize_exception(error: BaseException) -> str:
    """Return the first line of an exception's message, for use inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". :")[:MAX_SUMMARY_LENGTH] if lines else type(error).__name__


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Format `items` as ``a, b, c and 4 more``."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that user input cannot send terminal control sequences."""
    if text.isprintable():  # A fast path for the report's data URIs.
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
