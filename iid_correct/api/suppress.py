"""`suppress`: a correction for the concepts that the user selects."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from iid_correct.api.context import LearningContext, validate_fit_options
from iid_correct.api.evidence import apply_fit, describe_rejection, open_evidence
from iid_correct.api.report import ReportOutput, write_report
from iid_correct.api.targets import create_saved_target
from iid_correct.concepts.concepts import enumerate_concept_ids
from iid_correct.correction.correction import Correction
from iid_correct.counterfactuals.perturbation import PerturbationInput
from iid_correct.data.compositing import OverlayInput
from iid_correct.data.sources import ImagesInput
from iid_correct.errors import ParameterError, RejectionError
from iid_correct.models.device import DeviceInput
from iid_correct.models.isolation import isolate_torch_state


@isolate_torch_state
def suppress(
    correction: Correction,
    model: nn.Module,
    images: ImagesInput,
    ids: Sequence[int | str],
    *,
    examples: ImagesInput | None = None,
    overlay: OverlayInput | None = None,
    perturbation: PerturbationInput | None = None,
    include: Sequence[int | str] = (),
    exclude: Sequence[int | str] = (),
    fit: str = "auto",
    force: bool = False,
    device: DeviceInput = None,
    seed: int = 0,
    report: ReportOutput | None = None,
) -> Correction:
    """Fit a correction. It changes at most 1% of the predictions on images without the concepts.

    A background is in every image, so that limit does not apply to it.

    Args:
        correction: The result of `learn`.
        model: The model that it was learned on.
        images: The learning images.
        ids: The complete set of concepts to suppress, by id, name or kind. Empty removes the
            operators.
        examples: The examples that were passed to `learn`, if a concept came from them.
        overlay: The overlay that was passed to `learn`, if a concept came from it.
        perturbation: The function that was passed to `learn`, if a concept came from it.
        include: Concepts to add to the background suspect.
        exclude: Concepts to remove from it.
        fit: `auto`, or `paper` for the single-unit operator.
        force: Whether to disable the 1% limit, and keep a correction that would be rejected.
        device: Where the model runs. By default CUDA, if it is available.
        seed: The same seed gives the same result on the same machine.
        report: A path for the HTML report.

    Returns:
        A copy of `correction` with new operators and their evaluation.

    Raises:
        ParameterError: If a concept does not exist, or its evidence is missing.
        RejectionError: If the correction removes too little, or fails on real images.
        DataError: If the images are unreadable, or too few lack the concepts.
        ModelError: If `model` has other weights.
        DeviceError: If `device` is unavailable.
        WriteError: If `report` cannot be written.
    """
    validate_fit_options(fit, seed)
    concept_ids = _resolve_ids(correction, ids)
    if include or exclude:
        correction = _edit_background(correction, concept_ids, include, exclude)
    evidence = open_evidence(examples, overlay, perturbation)
    context = LearningContext.from_correction(correction, model, images, device, seed)
    scores = context.score_concepts(correction)
    labels = context.match_labels(correction.classes)
    if targets := [
        create_saved_target(correction, key, scores, context, evidence, labels)
        for key in concept_ids
    ]:
        result = context.create_fitter(correction, labels, fit, force).fit_targets(targets)
        if not force and (message := describe_rejection(result)):
            raise RejectionError(message)
        correction = apply_fit(correction, targets, result)
    else:
        correction = replace(
            correction, suppressed=(), operators=(), monitor=None, evaluation=None, artifacts={}
        )
    if report:
        write_report(correction, context, evidence, report, concept_scores=scores)
    return correction


def _resolve_ids(correction: Correction, ids: Sequence[int | str]) -> list[int]:
    keys = [ids] if isinstance(ids, str) else ids
    return [*dict.fromkeys(map(correction.resolve_concept_id, keys))]


def _edit_background(
    correction: Correction,
    concept_ids: Sequence[int],
    include: Sequence[int | str],
    exclude: Sequence[int | str],
) -> Correction:
    suspect = next((s for s in correction.suspects if s.kind == "background"), None)
    if not suspect or suspect.id not in concept_ids:
        raise ParameterError("`include` and `exclude` edit a background suspect. Suppress one.")
    added, removed = _resolve_ids(correction, include), _resolve_ids(correction, exclude)
    entries = enumerate_concept_ids(correction.concepts)
    learned_ids = {key for keys, entry in entries if entry.is_learned for key in keys}
    if invalid := [key for key in added if key in removed or key not in learned_ids]:
        raise ParameterError(
            f"Concept {invalid[0]} is excluded too, or is not learned. Remove it from `include`."
        )
    members = [key for key in dict.fromkeys((*suspect.members, *added)) if key not in removed]
    if not members:
        raise ParameterError("`exclude` leaves the background without concepts. Keep at least one.")
    edited = suspect.replace_fields(members=members)
    return replace(
        correction, suspects=tuple(edited if s is suspect else s for s in correction.suspects)
    )
