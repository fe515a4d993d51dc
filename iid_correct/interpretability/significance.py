"""A randomization test against random directions, and the records of its results."""

import math

import torch
from torch import Tensor

from iid_correct.data.classes import Classes
from iid_correct.interpretability.class_samples import ClassSamples
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.numerics.statistics import SIGNIFICANCE_LEVEL
from iid_correct.utils.records import Record


class Response(Record):
    """The response of one class to one concept.

    Attributes:
        concept: The concept's id, or the name of its examples.
        layer: The layer of the test.
        target: The class's name.
        score: In [-1, 1] for RCAV, and in [0, 1] for TCAV.
        effect: The mean change in log-odds for RCAV, and the mean cosine for TCAV.
        p_value: Corrected for all tested concepts and classes.
        significant: Whether `p_value` is at most 0.05.
    """

    concept: int | str
    layer: str
    target: str
    score: float
    effect: float
    p_value: float
    significant: bool


class Influence(Record):
    """The result of `rcav` and `tcav`.

    Attributes:
        responses: One per concept and class.
        sdc: Under the paper's test, the directions that are significant for any class. RCAV only.
        scdp: Under that test, the significant pairs of a class and a direction.
    """

    responses: tuple[Response, ...]
    sdc: int | None = None
    scdp: int | None = None


def compute_null_count(concept_count: int, config: InterpretabilityConfig) -> int:
    """Return enough null directions for the smallest p-value to pass Bonferroni's correction."""
    return max(config.min_null_count, math.ceil(concept_count / SIGNIFICANCE_LEVEL))


def compute_p_values(effects: Tensor, null_effects: Tensor, concept_count: int) -> Tensor:
    """Test one direction's effects (class_count,) against (null_count, class_count).

    The direction counts as one of the nulls, so no p-value is 0. Each class is compared with the
    nulls' maximum over classes (Westfall and Young), and Bonferroni's factor is `concept_count`.
    """
    all_effects = torch.cat([effects[None], null_effects])
    magnitudes = all_effects.abs() / all_effects.square().mean(0).sqrt().clamp(min=1e-30)
    exceedance_rates = (magnitudes.amax(1, keepdim=True) >= magnitudes[0]).float().mean(0)
    return (concept_count * exceedance_rates).clamp(max=1)


def build_responses(
    concept: int | str,
    layer_name: str,
    class_samples: ClassSamples,
    classes: Classes,
    statistics: tuple[Tensor, Tensor, Tensor],
) -> list[Response]:
    """Return a record per class, from its score, effect and p-value."""
    rows = zip(class_samples.unique_classes, torch.stack(statistics, 1).tolist(), strict=True)
    return [
        Response(
            concept=concept,
            layer=layer_name,
            target=classes.get_name(class_index),
            score=score,
            effect=effect,
            p_value=p_value,
            significant=p_value <= SIGNIFICANCE_LEVEL,
        )
        for class_index, (score, effect, p_value) in rows
    ]
