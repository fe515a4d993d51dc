"""Running the original and the corrected model on the same images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from iid_correct.activations.runner import Interventions, ModelRunner
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.scoring import score_activations
from iid_correct.counterfactuals.base import PairGenerator
from iid_correct.data.classes import Classes
from iid_correct.data.loader import ImageLoader, LoadedImage, stack_pixels
from iid_correct.errors import ModelError
from iid_correct.evaluation.results import Comparison, summarize_predictions
from iid_correct.numerics.statistics import create_rng

# Maps pixels to the original and the corrected model's logits, then any concepts' image scores.
PairedPredictor = Callable[[Tensor], list[Tensor]]


def build_paired_predictor(
    runner: ModelRunner, interventions: Interventions, concepts: Sequence[Concepts] = ()
) -> PairedPredictor:
    """Return a predictor that runs the layers before the first intervention only once."""
    layers = (runner.layers[name] for name in interventions)
    resume_layer = runner.find_resume_layer(min(layers, key=lambda layer: layer.call_index))
    captured_layers = [runner.layers[concept.layer] for concept in concepts]
    captured_layers += [resume_layer] if resume_layer else []

    def predict_both(pixels: Tensor) -> list[Tensor]:
        logits, activations = runner.run_forward(pixels, captured_layers=captured_layers)
        inputs = activations[resume_layer.name] if resume_layer else pixels
        corrected = runner.run_forward(inputs, interventions, resume_layer=resume_layer)
        scores = [
            score_activations(runner.layers[c.layer], c, activations[c.layer]) for c in concepts
        ]
        return [logits, corrected.logits, *scores]

    return predict_both


@torch.no_grad()
def run_comparison(
    predict_both: PairedPredictor,
    loader: ImageLoader,
    batch_size: int,
    classes: Classes,
    perturbations: Sequence[PairGenerator] = (),
    thresholds: Mapping[int, float] | None = None,
) -> Comparison:
    """Decode each image once. `thresholds` are those of the predictor's concepts, by id."""
    source, concept_thresholds = loader.source, thresholds or {}

    def match_labels(labels: Sequence[str]) -> Tensor | None:
        return torch.tensor(classes.match_labels(labels, source.origin)) if any(labels) else None

    def predict_classes(images: Iterable[Tensor | None]) -> list[list[int]]:
        """Return per image both class indices, then whether each concept is present."""
        original, corrected, *scores = predict_both(stack_pixels(images))
        if (logits := torch.stack([original, corrected], 1)).isnan().any():
            raise ModelError(f"The model returns NaN on {source.origin}. Check its weights.")
        presence = map(torch.gt, scores, concept_thresholds.values(), strict=True)
        return torch.cat([logits.argmax(2).cpu(), *presence], 1).tolist()

    def process_batch(batch: list[LoadedImage]) -> Iterable[tuple[Any, ...]]:
        variants: list[Iterable[Tensor | None]] = [[image.pixels for image in batch]]
        variants += [[image.overlaid_pixels for image in batch]] if loader.overlay else []
        variants += [
            [generator.generate_counterfactual(i.pixels, create_rng(i.source_index)) for i in batch]
            for generator in perturbations
        ]
        return zip((image.label for image in batch), *map(predict_classes, variants), strict=True)

    # File labels are matched before the model runs, and include those of unreadable images.
    all_labels = match_labels(source.labels or [])
    rows = loader.map_batches(process_batch, range(len(source)), batch_size, "Comparing")
    label_names, *passes = zip(*rows.values(), strict=True)
    labels = match_labels(label_names) if all_labels is None else all_labels[[*rows]]
    names = [source.names[index] for index in rows]
    groups = [source.groups[index] for index in rows] if source.groups else []

    def summarize_pass(results: Sequence[list[int]]) -> Comparison:
        columns = torch.tensor(results).T
        presence = dict(zip(concept_thresholds, columns[2:].bool(), strict=True))
        return summarize_predictions(columns[:2], labels, names, classes, groups, presence)

    plain, *others = map(summarize_pass, passes)
    return plain.replace_fields(
        skipped=sorted(loader.skipped),
        overlay=others.pop(0) if loader.overlay else None,
        perturbed={g.kind: result for g, result in zip(perturbations, others, strict=True)},
    )
