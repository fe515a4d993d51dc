"""An operator that acts only on images with a degradation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.correction.operator import Operator
from iid_correct.counterfactuals.dataset import SampleSplit, generate_pairs
from iid_correct.fitting.output_fit import OutputFitter, OutputTask, concatenate_tasks
from iid_correct.fitting.target import Target
from iid_correct.numerics.logistic import fit_logistic_detectors


def fit_degradation_operator(
    fitter: OutputFitter, samples: CachedSamples, targets: Sequence[Target], split: SampleSplit
) -> Operator:
    """Fit a context gate, then an operator that maps degraded images to their clean predictions."""
    config, generators = fitter.config, [t.generator for t in targets if t.generator]
    pair_count = min(config.output_pair_count, config.training_pair_count * len(generators))
    pairs = generate_pairs(
        fitter.runner, samples, generators, split.training, pair_count, fitter.rng
    )
    degraded = fitter.read_inputs(pairs.counterfactual)
    all_inputs = fitter.read_inputs(samples)
    probabilities = fitter.predict_logits(all_inputs).softmax(1)

    features = torch.cat([degraded.float().mean(1), all_inputs[split.training].float().mean(1)])
    is_degraded = torch.arange(len(features), device=features.device) < len(degraded)
    filters, biases = fit_logistic_detectors(features, is_degraded[:, None].float())

    def create_task(inputs: Tensor, indices: Tensor, weights: Tensor | float) -> OutputTask:
        return OutputTask(inputs, probabilities[indices], torch.ones(len(indices)) * weights)

    positive_weights = _weigh_missing_classes(probabilities, split) * len(pairs)
    task = concatenate_tasks(
        create_task(degraded, pairs.reference_indices, 1.0),
        create_task(all_inputs[split.positive], split.positive, positive_weights),
    )
    return fitter.train_operator(
        task, (config.context_gain * filters, config.context_gain * biases)
    )


def _weigh_missing_classes(probabilities: Tensor, split: SampleSplit) -> Tensor:
    """Return weights of the real degraded images that restore a class that the clean ones lack.

    If a degradation accompanies a class, the pairs contain almost none of that class, and an
    operator that is trained on them alone learns never to predict it.
    """
    predictions, class_count = probabilities.argmax(1), probabilities.shape[1]
    overall, clean, degraded = (
        predictions[indices].bincount(minlength=class_count)
        for indices in (slice(None), split.training, split.positive)
    )
    overall_shares, clean_shares = overall / overall.sum(), clean / clean.sum()
    deficits = (overall_shares - clean_shares) * (2 * clean_shares < overall_shares)
    return (deficits / degraded.clamp(min=1))[predictions[split.positive]]
