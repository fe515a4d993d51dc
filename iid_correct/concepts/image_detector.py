"""A detector of a property of the whole image."""

from torch import Tensor
from torch.nn.functional import normalize

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.scoring import ConceptScores, score_samples
from iid_correct.concepts.thresholds import find_bimodal_thresholds
from iid_correct.numerics.logistic import fit_logistic_detectors


def fit_image_detector(
    samples: CachedSamples, layer: Layer, features: Tensor, is_positive: Tensor, concept_id: int
) -> ConceptScores:
    """Fit a logistic regression on pooled activations of `layer`, and score `samples` with it."""
    targets = is_positive[:, None].float()
    filters, biases = fit_logistic_detectors(features, targets)
    signals = normalize((targets - targets.mean()).T @ features)
    concept = Concepts(layer.name, filters, biases, signals, pooling="mean")
    scores = score_samples(samples, concept)
    separation = float(find_bimodal_thresholds(scores)[0])
    return ConceptScores(concept_id, concept, layer, scores[:, 0], 0.0, separation)
