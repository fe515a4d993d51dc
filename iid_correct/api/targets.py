"""Rebuilding the target of a saved suspect."""

from collections.abc import Sequence

from torch import Tensor

from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import Evidence, create_target
from iid_correct.api.whole_image import (
    create_background_target,
    create_degradation_target,
    create_group_target,
)
from iid_correct.concepts.scoring import ConceptScores
from iid_correct.correction.correction import Correction
from iid_correct.detection.background import compute_concept_maps
from iid_correct.errors import ParameterError
from iid_correct.fitting.target import Target


def create_saved_target(
    correction: Correction,
    concept_id: int,
    concept_scores: Sequence[ConceptScores],
    context: LearningContext,
    evidence: Evidence,
    labels: Tensor | None,
) -> Target:
    """Return the target of any concept. Informative `labels` are used where no guard applies."""
    suspect = correction.get_suspect(concept_id)
    concepts = [concept_scores[key] for key in (concept_id, *(suspect.members if suspect else ()))]
    if not suspect:
        return create_target(context, concepts)
    if suspect.kind == "background":
        maps = compute_concept_maps(context.samples, correction.concepts)
        groups = (
            context.form_groups(labels, concepts[0].positive_mask)
            if labels is not None and context.has_informative_labels(labels)
            else None
        )
        return create_background_target(context, maps, concepts, groups)
    if suspect.perturbation:
        generator = evidence.get_perturbation(suspect.perturbation)
        return create_degradation_target(context, generator, concepts)
    if suspect.source == "labels":
        if labels is None:
            raise ParameterError(
                f"Concept {concept_id} was found from class labels. Pass the labeled images."
            )
        return create_group_target(context, concepts, labels)
    if suspect.source == "images":
        return create_target(context, concepts)
    examples = evidence.collect_examples(suspect.source, context)
    return evidence.create_target(suspect.source, context, concepts, examples)
