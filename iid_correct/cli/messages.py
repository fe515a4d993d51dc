"""Translation of the library's messages, which name Python parameters and calls."""

import logging
import re

COMMANDS = ("learn", "suppress", "compare", "export", "report", "label")
OPTION_BY_PARAMETER = {"layers": "--layer", "targets": "--target"} | {
    parameter: f"--{parameter.replace('_', '-')}"
    for parameter in (
        *("batch_size", "cav", "classes", "concepts", "device", "examples", "fail_under", "fit"),
        *("force", "fp16", "masks", "max_drop", "mean", "method", "name", "opset", "overlay"),
        *("seed", "size", "std", "timeout", "weights"),
        *("counterexamples", "exclude", "include", "max_group_drop", "perturbation"),
    )
}
_TRANSLATIONS = OPTION_BY_PARAMETER | {f"{name}()": f"`iid-correct {name}`" for name in COMMANDS}


def translate_message(message: str) -> str:
    """Replace each parameter by its option, and each call by its command."""
    message = re.sub(r"`suppress\(\)` with id (\d+)", r"`iid-correct suppress \1`", message)
    return re.sub(r"`([\w()]+)`", lambda match: _TRANSLATIONS.get(match[1], match[0]), message)


class NoticeHandler(logging.Handler):
    """Prints translated notices to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one notice."""
        from iid_correct.progress import error_console

        error_console.print(translate_message(record.getMessage()))
