"""Find the shortcut that an image classifier depends on, suppress it, and export ONNX."""

import ast
from importlib import import_module
from pathlib import Path

# The stub is the one list of public names. Each is imported on first use, so that `--help` does
# not import torch and a server does not import the learning code.
_LAZY_IMPORTS = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_text("utf-8")).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_LAZY_IMPORTS)


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'iid_correct' has no attribute '{name}'")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
