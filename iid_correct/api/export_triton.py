"""`export --triton`: the original and the corrected model in a Triton repository."""

import re
from pathlib import Path
from typing import Unpack

from torch import nn

from iid_correct.api.export import ExportOptions, ExportResult, export
from iid_correct.correction.correction import Correction
from iid_correct.data.sources import ImagesInput
from iid_correct.errors import ParameterError, WriteError
from iid_correct.exporters.triton import MODEL_PATH, write_model_config
from iid_correct.utils.filesystem import StrPath, create_staging_directory


def export_triton(
    correction: Correction,
    model: nn.Module,
    repository: StrPath,
    images: ImagesInput | None = None,
    *,
    name: str = "model",
    tensorrt: bool = False,
    **options: Unpack[ExportOptions],
) -> dict[Path, ExportResult]:
    """Add the models `NAME_original` and `NAME_corrected`, and change nothing else.

    They are two models and not two versions, since Triton routes requests to the highest version.

    Args:
        correction: The correction to insert.
        model: The model that it was learned on.
        repository: The model repository's directory.
        images: Images for verification.
        name: The prefix of both model names.
        tensorrt: Whether the configs request TensorRT acceleration.
        **options: The keywords of `export`, except `original`.

    Returns:
        The result of `export` for each new model directory.

    Raises:
        ParameterError: If `name` is invalid.
        WriteError: If either model exists.
        InputError: Any error of `export`.
    """
    repository = Path(repository)
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ParameterError(f"`name` must consist of letters, digits, '_' and '-', got '{name}'.")
    correction.require_operators()
    directories = [repository / f"{name}_{variant}" for variant in ("corrected", "original")]
    if existing := [path for path in directories if path.exists() or path.is_symlink()]:
        raise WriteError(f"{existing[0]} exists, and may be in use. Pass another `name`.")
    results = {}
    with create_staging_directory(repository, repository) as staging_directory:
        for directory, original in zip(directories, (False, True), strict=True):
            path = staging_directory / directory.name / MODEL_PATH
            results[directory] = export(
                correction, model, path, images, original=original, **options
            )
            write_model_config(staging_directory / directory.name, correction.classes, tensorrt)
        for directory in directories:  # A rename is atomic, so a server sees no partial model.
            (staging_directory / directory.name).rename(directory)
    return results
