"""Importing a `file.py:name` or `package.module:name` reference."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from iid_correct.errors import ParameterError


@contextmanager
def import_reference(reference: str, root: Path) -> Iterator[Any]:
    """Yield the named object, with its directory (or `root` for a module) on `sys.path`."""
    location, _, name = reference.rpartition(":")
    is_file = location.endswith(".py")
    directory = str((Path(location).parent if is_file else root).resolve())
    sys.path.insert(0, directory)
    try:
        module = _import_file(Path(location)) if is_file else importlib.import_module(location)
        yield getattr(module, name)
    finally:
        sys.path.remove(directory)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_iid_correct_model_{path.stem}", path)
    if not (spec and spec.loader and path.is_file()):
        raise ParameterError(f"{path} does not exist. Name the file that defines the function.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
