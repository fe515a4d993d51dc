"""Class labels as evidence: a suspect is suppressed only if that raises accuracy significantly."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import create_target
from iid_correct.api.whole_image import (
    create_background_target,
    create_degradation_target,
    create_group_target,
)
from iid_correct.counterfactuals.perturbation import parse_builtin_specification
from iid_correct.detection.background import ConceptMap
from iid_correct.detection.ranking import SuspectCluster
from iid_correct.errors import DataError
from iid_correct.evaluation.results import PairedOutcomes
from iid_correct.fitting.calibration import predict_logits
from iid_correct.fitting.fitter import CorrectionFitter, FitResult
from iid_correct.fitting.target import Target
from iid_correct.numerics.statistics import (
    SIGNIFICANCE_LEVEL,
    compute_mcnemar_p_value,
    is_associated,
)
from iid_correct.progress import log_notice
from iid_correct.reporting.summary import format_measurement

MIN_BACKGROUND_CORRELATION = 0.5


def select_targets_by_accuracy(
    context: LearningContext,
    clusters: Sequence[SuspectCluster],
    labels: Tensor,
    fitter: CorrectionFitter,
) -> tuple[list[Target], FitResult | None]:
    """Return the top suspects that pass a one-sided McNemar test on images outside their fit.

    Each is tested in addition to those accepted before it, so that one gain is not counted twice.
    """
    runner, samples, config = context.runner, context.samples, fitter.config
    max_p_value = SIGNIFICANCE_LEVEL / config.max_tested_suspect_count  # Bonferroni
    is_correct = samples.logits.argmax(1) == labels
    accepted_targets: list[Target] = []
    accepted_result = None
    for cluster in clusters[: config.max_tested_suspect_count]:
        if not _can_reach_significance(is_correct, cluster.primary.positive_mask, max_p_value):
            continue
        concepts = [cluster.primary, *cluster.members]
        if cluster.perturbation:
            generator = parse_builtin_specification(cluster.perturbation)
            targets = [*accepted_targets, create_degradation_target(context, generator, concepts)]
        else:
            targets = [*accepted_targets, create_target(context, concepts)]
        try:
            result = fitter.fit_targets(targets)
        except DataError as error:  # The user did not select this suspect, so `learn` continues.
            log_notice(f"Suspect {cluster.primary.concept_id} cannot be tested. {error}")
            continue
        operators = [operator.to(runner.device) for operator in result.operators]
        is_correct_after = labels == predict_logits(
            runner, samples, samples.all_indices, operators, config
        ).argmax(1)
        indices = result.held_out_indices
        if accepted_result:
            indices = indices[torch.isin(indices, accepted_result.held_out_indices)]
        outcomes = PairedOutcomes(is_correct[indices], is_correct_after[indices])
        fixed_count, broken_count = int(outcomes.is_fixed.sum()), int(outcomes.is_broken.sum())
        p_value = compute_mcnemar_p_value(fixed_count, broken_count)
        log_notice(
            f"Suppressing {cluster.primary.concept_id} fixes {fixed_count} and breaks "
            f"{broken_count} of {len(indices)} held-out images (p = {p_value:.2g}; the limit is "
            f"{max_p_value:.3f})."
        )
        if p_value <= max_p_value:
            # A gain on real labeled images outweighs the checks on generated pairs.
            result = replace(result, evaluation=result.evaluation.replace_fields(failures=()))
            accepted_targets, accepted_result, is_correct = targets, result, is_correct_after
    return accepted_targets, accepted_result


def _can_reach_significance(is_correct: Tensor, positive_mask: Tensor, max_p_value: float) -> bool:
    """Return whether a fit could pass. Skipping one only makes the test more conservative."""
    error_count = int((~is_correct[positive_mask]).sum())
    is_worse = is_correct[positive_mask].float().mean() < is_correct[~positive_mask].float().mean()
    return bool(is_worse) and compute_mcnemar_p_value(error_count, 0) <= max_p_value


def select_targets_by_labels(
    context: LearningContext,
    clusters: Sequence[SuspectCluster],
    maps: Sequence[ConceptMap],
    labels: Tensor,
    fitter: CorrectionFitter,
) -> tuple[list[Target], FitResult | None]:
    """Try the recommended suspects' pairs, then a group-balanced fit, then the other suspects."""
    guarded = [c for c in clusters if c.kind != "background" and c.source != "labels"]
    guarded = guarded[: fitter.config.max_tested_suspect_count]
    targets, result = select_targets_by_accuracy(
        context, [c for c in guarded if c.is_recommended], labels, fitter
    )
    if (
        not result
        and fitter.can_fit_outputs
        and (target := _create_balanced_target(context, clusters, maps, labels))
    ):
        targets, result = [target], fitter.fit_targets([target])
        if result.evaluation.failures:
            findings = [
                *map(format_measurement, result.evaluation.measurements),
                *result.evaluation.failures,
            ]
            log_notice(f"A group-balanced fit was not accepted. {' '.join(findings)}")
            result = None
    if result:
        return targets, result
    return select_targets_by_accuracy(
        context, [c for c in guarded if not c.is_recommended], labels, fitter
    )


def _create_balanced_target(
    context: LearningContext,
    clusters: Sequence[SuspectCluster],
    maps: Sequence[ConceptMap],
    labels: Tensor,
) -> Target | None:
    """If the errors follow the setting, swapped backgrounds are added to the labeled images."""
    cluster = next((cluster for cluster in clusters if cluster.source == "labels"), None)
    if not cluster:
        return None
    target = create_group_target(context, [cluster.primary, *cluster.members], labels)
    for other in clusters:
        correlation = torch.stack([cluster.primary.scores, other.primary.scores]).corrcoef()[0, 1]
        if other.kind == "background" and correlation.abs() >= MIN_BACKGROUND_CORRELATION:
            return create_background_target(
                context,
                maps,
                [other.primary, *other.members],
                context.form_groups(labels, other.primary.positive_mask),
            )
    return target


def is_hidden_by_labels(context: LearningContext, cluster: SuspectCluster, labels: Tensor) -> bool:
    """Return whether a suspect agrees with the labels so well that they cannot test it.

    A concept of no known kind that does so is more likely the class's own feature.
    """
    mask, is_correct = cluster.primary.positive_mask, context.samples.logits.argmax(1) == labels
    if cluster.kind == "other" or context.has_informative_labels(labels):
        return False
    is_testable = cluster.kind != "background" and _can_reach_significance(
        is_correct, mask, SIGNIFICANCE_LEVEL
    )
    return is_associated(labels, mask) and not is_testable
