"""The product with one part taken out at a time.

A refined correction keeps nothing of a concept but its images, so the parts of the learner and
the signal estimator are scored under the paper's correction, where they matter most.
"""

from dataclasses import replace

from torch.nn.functional import normalize

from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import create_target
from iid_correct.concepts.config import ConceptConfig
from iid_correct.concepts.discovery import discover_concepts
from iid_correct.concepts.learners.iid_config import IidConfig
from iid_correct.concepts.learners.registry import create_staged_learner
from iid_correct.concepts.scoring import score_concepts
from iid_correct.concepts.vectors import estimate_pattern_vectors
from iid_correct.correction.operator import merge_operators_by_layer
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import open_images
from iid_correct.detection.ranking import rank_suspects
from iid_correct.fitting.fitter import CorrectionFitter
from iid_correct.numerics.statistics import compute_auroc, create_rng

PAPER = "the paper's correction"
STAGE_VARIANTS = {
    PAPER: IidConfig().stages,
    "paper's, no uncertainty region alignment": [
        replace(stage, influence_weight=0) for stage in IidConfig().stages
    ],
    "paper's, no step (d)": IidConfig().stages[:2],
    "paper's, the clustering alone": (),
}


def iter_ablations(scorer):
    """Yield (name, result) for each variant."""
    runner, prepared = scorer.runner, scorer.prepared
    loader = ImageLoader(open_images(prepared.get_learning_directory()), runner.preprocessing)
    context = LearningContext.from_layers(runner, loader, scorer.layers, prepared.seed)
    samples, is_marked = context.samples, scorer.get_marked_mask(context.samples)

    def score_target(target, layers=()):
        result = CorrectionFitter(runner, samples, layers, context.create_rng()).fit_targets(
            [target]
        )
        interventions = merge_operators_by_layer(op.to(runner.device) for op in result.operators)
        outcomes = scorer.compute_outcomes(
            lambda images: scorer.predict_cached(images, interventions)
        )
        return {"outcomes": outcomes, "where": ", ".join(interventions)}

    for name, stages in STAGE_VARIANTS.items():
        learner = create_staged_learner(*stages)
        concepts = [
            discover_concepts(runner, samples, layer, learner, context.create_rng())
            for layer in scorer.layers
        ]
        top = rank_suspects(runner, samples, score_concepts(samples, concepts))[0]
        target, scores = create_target(context, [top.primary, *top.members]), top.primary.scores
        auroc = float(compute_auroc(scores[is_marked], scores[~is_marked]))
        yield name, score_target(target) | {"auroc": auroc, "influence": top.effect.total_variation}
        if name == PAPER:
            yield "paper's, along the filter", score_target(replace_signals(target, get_filter))
            yield "paper's, along a Pattern-CAV", score_target(replace_signals(target, get_pattern))
            yield "refined, no layer search", score_target(target, scorer.layers[-1:])


def replace_signals(target, estimate_direction):
    """Return `target` with other directions as its signal vectors."""

    def replace_signal(scores):
        patches = target.positives.samples.sample_positions(
            scores.layer, ConceptConfig().max_patch_count, create_rng(0)
        )
        concept = replace(scores.concept, signals=estimate_direction(scores.concept, patches))
        return replace(scores, concept=concept)

    best_by_layer = {scores.layer: scores for scores in reversed(target.concepts)}
    return replace(target, concepts=[*map(replace_signal, best_by_layer.values())])


def get_filter(concept, _patches):
    return normalize(concept.filters.T, dim=1)


def get_pattern(concept, patches):
    return estimate_pattern_vectors(patches, concept.compute_logits(patches) > 0).cpu()
