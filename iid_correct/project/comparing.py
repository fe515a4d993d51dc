"""The operations that compare models for a project."""

from collections.abc import Sequence
from pathlib import Path

from iid_correct.api.compare import compare
from iid_correct.correction.correction import load
from iid_correct.data.classes import read_class_names
from iid_correct.data.compositing import open_overlay
from iid_correct.distributed import is_main_rank
from iid_correct.errors import WriteError
from iid_correct.evaluation.results import Comparison
from iid_correct.models.metadata import ImageSize
from iid_correct.progress import log_notice
from iid_correct.project.project import Project
from iid_correct.reporting.comparison_view import build_comparison_view


def run_compare(
    project: Project,
    images: Path,
    *,
    overlay: Path | None,
    perturbations: Sequence[str],
    device: str | None,
) -> Comparison:
    """Compare the project's models, and add the result to the report."""
    settings, correction = project.load_run()
    correction.require_operators()
    model, device = settings.load_model(), device or settings.device
    result = compare(
        correction, model, images, overlay=overlay, perturbation=perturbations, device=device
    )
    if is_main_rank() and project.has_current_report(correction):
        overlay_image = open_overlay(overlay) if overlay else None
        if view := build_comparison_view(correction.compute_digest(), result, overlay_image):
            try:
                project.save_comparison(view)
            except WriteError as error:  # The result can still be printed.
                log_notice(str(error))
    return result


def run_compare_deployed(
    project: Project,
    a: str,
    b: str,
    images: Path,
    *,
    overlay: Path | None,
    perturbations: Sequence[str],
    classes: str | None,
    size: ImageSize | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    batch_size: int | None,
    timeout: float | None,
    device: str | None,
) -> Comparison:
    """Compare two deployed models. The project's correction completes the preprocessing."""
    from iid_correct.api import compare_deployed as api  # ONNX is slow to import.

    needs_correction = project.directions_path.exists() and None in (size, mean, std)
    result = api.compare_deployed(
        a,
        b,
        images,
        correction=load(project.directions_path) if needs_correction else None,
        overlay=overlay,
        perturbation=perturbations,
        classes=read_class_names(Path(classes)) if classes else None,
        size=size,
        mean=mean,
        std=std,
        batch_size=api.DEFAULT_BATCH_SIZE if batch_size is None else batch_size,
        timeout=api.DEFAULT_TIMEOUT if timeout is None else timeout,
        device=device,
    )
    if needs_correction:
        log_notice(
            f"Preprocessing and classes that were not given came from {project.directions_path}."
        )
    return result
