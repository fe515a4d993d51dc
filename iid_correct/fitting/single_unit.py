"""The paper's correction (A.14): one detector, its signal vector, and a strength `k`."""

from collections.abc import Callable
from functools import partial

from iid_correct.activations.cache import CachedSamples
from iid_correct.concepts.scoring import ConceptScores
from iid_correct.correction.operator import Operator
from iid_correct.detection.effects import build_single_unit_operator, estimate_suppression_strength
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.target import Target


def fit_single_unit(
    samples: CachedSamples,
    target: Target,
    compute_recovery: Callable[[Operator], float],
    config: FittingConfig,
) -> Operator:
    """Return the operator, of the target's best concept at each layer, with the best recovery."""
    device = samples.cache.compute_device

    def score_strength(concept_scores: ConceptScores, strength: float) -> float:
        return compute_recovery(build_single_unit_operator(concept_scores, strength, device))

    results = []
    for concept_scores in {scores.layer: scores for scores in reversed(target.concepts)}.values():
        strength = estimate_suppression_strength(samples, concept_scores, target.positives)
        recovery, strength = search_scale(partial(score_strength, concept_scores), strength, config)
        results.append((recovery, build_single_unit_operator(concept_scores, strength, device)))
    return max(results, key=lambda result: result[0])[1]


def search_scale(
    compute_score: Callable[[float], float], initial_value: float, config: FittingConfig
) -> tuple[float, float]:
    """Scale the value up, or else down, while the score improves. Return the score and value."""
    best_score, best_value = compute_score(initial_value), initial_value
    for factor in (config.strength_factor, 1 / config.strength_factor):
        for _ in range(config.max_strength_step_count):
            score = compute_score(best_value * factor)
            if score <= best_score + config.min_strength_gain:
                break
            best_score, best_value = score, best_value * factor
        if best_value != initial_value:
            break
    return best_score, best_value
