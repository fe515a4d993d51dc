"""Fitting the monitor: which gates open for which suppressed concept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.monitor import Monitor, compute_gate_features
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.target import Target
from iid_correct.numerics.logistic import fit_logistic_detectors


def fit_monitor(
    runner: ModelRunner,
    samples: CachedSamples,
    targets: Sequence[Target],
    operators: Sequence[Operator],
    config: FittingConfig,
) -> Monitor:
    """Fit a logistic regression per target, of its positives against some negative samples."""
    interventions = merge_operators_by_layer(operators)
    layers = [runner.layers[name] for name in interventions]

    def compute_features(images: CachedSamples, indices: Tensor) -> Tensor:
        features = []
        for batch in images.split_batches(indices):
            _, activations = runner.run_cached(
                images, batch, interventions, captured_layers=layers, stop_early=True
            )
            mean_gates = [op.compute_mean_gates(activations[op.layer]) for op in operators]
            features.append(compute_gate_features(mean_gates).cpu())
        return torch.cat(features)

    detectors = []
    for target in targets:
        negative_indices = (~target.positive_mask).nonzero()[-config.monitor_negative_count :, 0]
        positive_features = compute_features(*target.positives)
        features = positive_features
        if len(negative_indices):
            features = torch.cat([features, compute_features(samples, negative_indices)])
        is_positive = torch.arange(len(features))[:, None] < len(positive_features)
        detectors.append(fit_logistic_detectors(features, is_positive.float()))
    return Monitor(*(torch.cat(tensors, -1) for tensors in zip(*detectors, strict=True)))
