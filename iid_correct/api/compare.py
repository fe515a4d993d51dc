"""`compare`: the original model against the corrected one."""

from dataclasses import replace

import torch
from torch import nn

from iid_correct.activations.runner import ModelRunner
from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import Evidence, create_target, open_evidence
from iid_correct.api.model import create_runner
from iid_correct.api.targets import create_saved_target
from iid_correct.correction.correction import Correction
from iid_correct.correction.operator import merge_operators_by_layer
from iid_correct.counterfactuals.dataset import generate_pairs
from iid_correct.counterfactuals.perturbation import PerturbationInput
from iid_correct.data.compositing import OverlayInput, open_overlay
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, open_images
from iid_correct.distributed import run_on_main_rank
from iid_correct.errors import DataError, ParameterError
from iid_correct.evaluation.results import Comparison, summarize_predictions
from iid_correct.evaluation.runner import build_paired_predictor, run_comparison
from iid_correct.models.device import DeviceInput
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.progress import log_notice


@isolate_torch_state
def compare(
    correction: Correction,
    model: nn.Module,
    images: ImagesInput,
    *,
    overlay: OverlayInput | None = None,
    perturbation: PerturbationInput | None = None,
    device: DeviceInput = None,
) -> Comparison:
    """Run the model with and without the correction.

    Args:
        correction: A correction that suppresses at least one concept.
        model: The model that it was learned on.
        images: Test images. Without labels, only the agreement is reported.
        overlay: An RGBA image or its path. It adds a pass with that on every image.
        perturbation: As in `learn`. Each adds a pass with it on every image.
        device: Where the model runs. By default CUDA, if it is available.

    Returns:
        Both accuracies with intervals, the changed images, and a significance test.

    Raises:
        CorrectionError: If nothing is suppressed.
        DataError: If the images are unreadable, or a label matches no class.
        ModelError: If `model` has other weights, or returns NaN.
        DeviceError: If `device` is unavailable.
    """
    correction.require_operators()
    overlay = None if overlay is None else open_overlay(overlay)
    loader = ImageLoader(open_images(images), correction.preprocessing, overlay)
    evidence = open_evidence(None, None, perturbation)
    runner = create_runner(correction, model, device)
    operators = merge_operators_by_layer(op.to(runner.device) for op in correction.operators)
    concepts = [*map(correction.get_concept, correction.suppressed)]
    thresholds = {key: correction.get_threshold(key) for key in correction.suppressed}
    predictor = build_paired_predictor(runner, operators, concepts)
    result = run_comparison(
        predictor, loader, runner.batch_size, correction.classes, evidence.perturbations, thresholds
    )
    if result.shared_concepts:
        concept_id = result.shared_concepts[0]
        counterfactual = run_on_main_rank(
            lambda: _compare_counterfactuals(correction, concept_id, runner, loader, evidence)
        )
        result = result.replace_fields(counterfactual=counterfactual)
    return result.replace_fields(device=str(runner.device))


def _compare_counterfactuals(
    correction: Correction,
    concept_id: int,
    runner: ModelRunner,
    loader: ImageLoader,
    evidence: Evidence,
) -> Comparison | None:
    """Add the concept to test images of any class, or return None if nothing imitates it."""
    suspect = correction.get_suspect(concept_id)
    if suspect and suspect.source == "labels":
        return None
    layers = [runner.layers[concepts.layer] for concepts in correction.concepts]
    try:
        context = LearningContext.from_layers(runner, replace(loader, overlay=None), layers, seed=0)
        samples, scores, rng = (
            context.samples,
            context.score_concepts(correction),
            context.create_rng(),
        )
        if suspect and (suspect.kind == "background" or suspect.perturbation):
            target = create_saved_target(correction, concept_id, scores, context, evidence, None)
        else:
            target = create_target(context, [scores[concept_id]])
    except (DataError, ParameterError) as error:
        log_notice(f"There is no counterfactual pass. {error}")
        return None
    negatives = (~target.positive_mask).nonzero()[:, 0]
    if target.swapper:
        pairs, _ = target.swapper.generate_pairs(runner, samples.all_indices, len(samples), rng)
    elif target.generator and len(negatives):
        pairs = generate_pairs(runner, samples, [target.generator], negatives, len(negatives), rng)
    else:
        return None
    generated, labels = pairs.counterfactual, context.match_labels(correction.classes)
    assert labels is not None
    operators = merge_operators_by_layer(op.to(runner.device) for op in correction.operators)
    logits = torch.stack([generated.logits, runner.predict_pixels(generated.pixels, operators)])
    names = [sample.name for sample in generated.metadata]
    return summarize_predictions(
        logits.argmax(2), labels[pairs.reference_indices], names, correction.classes
    )
