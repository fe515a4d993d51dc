"""The operations that write a project's correction and report."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iid_correct.api.label import LabelResult, label
from iid_correct.api.learn import learn
from iid_correct.api.report import report
from iid_correct.api.suppress import suppress
from iid_correct.api.top_images import top_images
from iid_correct.correction.correction import Correction
from iid_correct.data.sources import open_images
from iid_correct.distributed import run_on_main_rank
from iid_correct.errors import ParameterError, WriteError
from iid_correct.models.device import select_device
from iid_correct.models.loading import is_module_reference
from iid_correct.project.project import Project
from iid_correct.project.settings import Settings, SettingsOverrides


@dataclass(frozen=True)
class CommandResult:
    """What `learn` and `suppress` print."""

    correction: Correction
    top_images: dict[int, list[str]]
    written_paths: list[Path]
    device: str


def run_learn(
    project: Project,
    reference: str | None,
    images: str | None,
    overrides: SettingsOverrides,
    *,
    force: bool = False,
) -> CommandResult:
    """Run `learn`. Without `reference` and `images`, repeat the saved run under `overrides`."""
    if reference is None:
        fields = Settings.from_file(project.settings_path).model_dump()
    elif images is None:
        raise ParameterError(
            f"IMAGES is missing after '{reference}'. Run: iid-correct learn MODEL IMAGES"
        )
    else:
        fields = {"model": reference, "images": images}
        fields |= {"import_from": "."} if is_module_reference(reference) else {}
    fields |= {key: value for key, value in overrides.items() if value is not None}
    settings = Settings.from_fields(fields, "the options")
    if any(path.is_file() for path in (project.directory, *project.directory.parents)):
        raise WriteError(f"{project.directory} is not a directory. Pass a directory to -C.")
    open_images(settings.images)  # Reject a wrong path before the model loads.
    model, page = settings.load_model(), io.StringIO()
    correction = learn(
        model,
        settings.images,
        examples=settings.examples,
        overlay=settings.overlay,
        perturbation=settings.perturbations,
        counterexamples=settings.counterexamples,
        force=force,
        layers=settings.layers,
        concepts=settings.concepts,
        classes=settings.read_class_names(),
        size=settings.size,
        mean=settings.mean,
        std=settings.std,
        method=settings.method,
        fit=settings.fit,
        device=settings.device,
        seed=settings.seed,
        report=page,
    )
    image_paths = top_images(correction, settings.images)
    paths = run_on_main_rank(lambda: project.save_run(correction, page.getvalue(), settings))
    return CommandResult(correction, image_paths, paths, str(select_device(settings.device, model)))


def run_suppress(
    project: Project,
    ids: Sequence[str],
    *,
    include: Sequence[str],
    exclude: Sequence[str],
    force: bool,
    fit: str | None,
    device: str | None,
) -> CommandResult:
    """Run `suppress` with the saved settings."""
    settings, correction = project.load_run()
    concept_ids = [
        *map(correction.resolve_concept_id, ids)
    ]  # Reject a wrong id before the model loads.
    model, page, device = settings.load_model(), io.StringIO(), device or settings.device
    correction = suppress(
        correction,
        model,
        settings.images,
        concept_ids,
        perturbation=settings.perturbations,
        include=include,
        exclude=exclude,
        fit=fit or settings.fit,
        force=force,
        device=device,
        seed=settings.seed,
        report=page,
        **settings.get_existing_evidence(),
    )
    image_paths = top_images(correction, settings.images)
    paths = project.save_run(correction, page.getvalue())
    return CommandResult(correction, image_paths, paths, str(select_device(device, model)))


def run_report(project: Project, device: str | None) -> Path:
    """Regenerate the report."""
    settings, correction = project.load_run()
    project.save_report(correction, _render_report(correction, settings, device))
    return project.report_path


def run_label(
    project: Project, images: Path, *, masks: Path | None, s3: bool, device: str | None
) -> LabelResult:
    """Name the concepts, and save the names and the report."""
    settings, correction = project.load_run()
    model, device = settings.load_model(), device or settings.device
    result = label(correction, model, images, masks=masks, s3=s3, device=device, seed=settings.seed)
    project.save_run(result.correction, _render_report(result.correction, settings, device))
    return result


def _render_report(correction: Correction, settings: Settings, device: str | None) -> str:
    report(
        correction,
        settings.load_model(),
        settings.images,
        page := io.StringIO(),
        device=device or settings.device,
        seed=settings.seed,
        **settings.get_existing_evidence(),
    )
    return page.getvalue()
