"""`iid-correct.toml`: the arguments of the last `learn`."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypedDict

import tomli_w
from pydantic import StrictInt, ValidationError
from torch import nn

from iid_correct.data.classes import read_class_names
from iid_correct.errors import FileFormatError, ParameterError
from iid_correct.models.loading import is_onnx_reference, load_model
from iid_correct.utils.records import Record, summarize_validation_error
from iid_correct.utils.text import summarize_exception

_PATH_KEYS = (
    "images",
    "examples",
    "counterexamples",
    "overlay",
    "weights",
    "classes",
    "import_from",
)
_HEADER = (
    "# `iid-correct learn` repeats this run. Relative paths start from this file's directory.\n"
)


class SettingsOverrides(TypedDict, total=False):
    """The options of `iid-correct learn`. None keeps the saved or default value."""

    examples: str | None
    overlay: str | None
    perturbations: Sequence[str] | None
    counterexamples: str | None
    weights: str | None
    classes: str | None
    layers: Sequence[str] | None
    concepts: int | None
    size: int | tuple[int, int] | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    method: str | None
    fit: str | None
    device: str | None
    seed: int | None


class EvidencePaths(TypedDict):
    """The evidence keywords of the calls that follow `learn`."""

    examples: str | None
    overlay: str | None


class Settings(Record):
    """In memory, paths are relative to the working directory; in the file, to its directory."""

    model: str
    images: str
    examples: str | None = None
    overlay: str | None = None
    perturbations: tuple[str, ...] = ()
    counterexamples: str | None = None
    weights: str | None = None
    classes: str | None = None
    import_from: str | None = None  # the directory that contains a `package.module` model
    layers: tuple[str, ...] = ()
    concepts: StrictInt | None = None
    size: StrictInt | tuple[StrictInt, StrictInt] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    method: str = "iid"
    fit: str = "auto"
    device: str | None = None
    seed: StrictInt = 0
    run: str | None = None  # the run id of the directions that were written with this file

    @classmethod
    def from_fields(cls, fields: Mapping[str, object], origin: str) -> Self:
        """Validate `fields`. An error names `origin` and the key."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            reason = summarize_validation_error(error)
            raise ParameterError(f"In {origin}, {reason}. Correct it.") from error

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read and validate a settings file."""
        if not path.is_file():
            raise FileFormatError(
                f"{path} does not exist. Run `iid-correct learn MODEL IMAGES` first, or pass the "
                "project directory with -C."
            )
        try:
            fields = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            reason = summarize_exception(error)
            raise FileFormatError(f"Cannot read {path}: {reason}. Correct it.") from error
        settings = cls.from_fields(fields, str(path))
        return settings._map_paths(lambda stored_path: path.parent / stored_path.expanduser())

    def load_model(self) -> nn.Module:
        """Build the model."""
        return load_model(self.model, self.weights, self.import_from or ".")

    def read_class_names(self) -> list[str] | None:
        """Read the `classes` file, if there is one."""
        return read_class_names(Path(self.classes)) if self.classes else None

    def get_existing_evidence(self) -> EvidencePaths:
        """Return the evidence, without what has been deleted since `learn`."""
        examples, overlay = (
            path if path and Path(path).exists() else None for path in (self.examples, self.overlay)
        )
        return EvidencePaths(examples=examples, overlay=overlay)

    def to_bytes(self, project_directory: Path) -> bytes:
        """Return the file. Paths inside `project_directory` are relative, so that it can move."""
        root = Path(os.path.abspath(project_directory))  # noqa: PTH100 (resolve would follow links)

        def relativize_path(path: Path) -> Path:
            path = path.absolute()
            return path.relative_to(root) if path.is_relative_to(root) else path

        fields = self._map_paths(relativize_path).model_dump(exclude_defaults=True)
        return (_HEADER + tomli_w.dumps(fields)).encode()

    def _map_paths(self, function: Callable[[Path], Path]) -> Self:
        paths = {key: getattr(self, key) for key in _PATH_KEYS}
        changes: dict[str, object] = {
            key: str(function(Path(path))) for key, path in paths.items() if path is not None
        }

        def map_reference(reference: str) -> str:
            file_name, _, name = reference.rpartition(":")
            return f"{function(Path(file_name))}:{name}" if file_name.endswith(".py") else reference

        changes |= {
            "model": map_reference(self.model),
            "perturbations": tuple(map(map_reference, self.perturbations)),
        }
        scheme, _, name = self.model.partition(":")
        if is_onnx_reference(self.model):
            changes["model"] = str(function(Path(self.model)))

        elif scheme == "hf" and (Path(name).is_dir() or function(Path(name)).is_dir()):
            changes["model"] = f"hf:{function(Path(name))}"
        return self.model_copy(update=changes)  # Validation would reject a non-Unicode file name.
