"""The operation that exports a project's model."""

import re
from pathlib import Path

from iid_correct.api.export import ExportOptions, ExportResult, export
from iid_correct.api.export_triton import export_triton
from iid_correct.project.project import Project


def run_export(
    project: Project,
    destination: Path,
    options: ExportOptions,
    *,
    original: bool,
    is_repository: bool,
    name: str | None,
    tensorrt: bool,
) -> dict[Path, ExportResult]:
    """Export to a file, or to a Triton repository under `name` or the model's own name."""
    settings, correction = project.load_run()
    if not original:
        correction.require_operators()
    images = settings.images if Path(settings.images).exists() else None
    model, evidence = settings.load_model(), settings.get_existing_evidence()
    options = options | ExportOptions(examples=evidence["examples"], overlay=evidence["overlay"])
    if not is_repository:
        return {
            destination: export(
                correction, model, destination, images, original=original, **options
            )
        }
    if name is None:
        stem = Path(options.get("into") or settings.model.rpartition(":")[2]).stem
        name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return export_triton(
        correction, model, destination, images, name=name, tensorrt=tensorrt, **options
    )
