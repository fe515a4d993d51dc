"""Statistics of two models' predictions on the same images. Field names are JSON keys."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from iid_correct.data.classes import Classes
from iid_correct.numerics.statistics import (
    compute_binomial_interval,
    compute_mcnemar_p_value,
    is_associated,
)
from iid_correct.utils.records import Record


class ModelMetrics(Record):
    """One model's metrics. Accuracy needs labels, and latency a deployed model.

    Attributes:
        accuracy: The fraction of correct predictions.
        interval: Its 95% Clopper-Pearson interval.
        worst_group: The name of the group with the lowest accuracy.
        worst_group_accuracy: That accuracy.
        p50_ms: The median latency of a request.
        p99_ms: Its 99th percentile.
    """

    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    worst_group: str | None = None
    worst_group_accuracy: float | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None


class SubsetMetrics(Record):
    """Both accuracies on the `images` of one class or group."""

    index: int
    name: str
    images: int
    original: float
    corrected: float


class ChangedPrediction(Record):
    """A labeled image on which the models disagree, with class names."""

    image: str
    label: str
    original: str
    corrected: str


class Comparison(Record):
    """The result of `compare` and `compare_deployed`.

    Attributes:
        images: The number of scored images.
        agreement: The fraction on which both models predict the same class.
        changed_images: The names of the others.
        original: The original model's metrics.
        corrected: The corrected model's metrics.
        fixed: The number of images on which only the corrected model is correct.
        broken: The number on which only the original model is correct.
        p_value: The exact two-sided McNemar test of those two counts.
        classes: The accuracies per class.
        groups: The accuracies per value of a manifest's `group` column.
        fixed_images: The names of the fixed images.
        broken_images: The names of the broken images.
        skipped: The names of the unreadable images.
        batch_size: The size of a request to a deployed model.
        device: The device that ran the models, unless both are servers.
        overlay: The same comparison with the overlay on every image.
        perturbed: The same under each perturbation, by its specification.
        subgroups: The accuracies per class, with and without each suppressed concept.
        shared_concepts: The suppressed concepts whose presence depends on the class. These images
            then reward the shortcut, so a lower accuracy on them can mean that it is removed.
        counterfactual: In that case, the comparison on generated images, where it does not.
        changes: The fixed and the broken images' classes.
    """

    images: int
    agreement: float
    changed_images: tuple[str, ...]
    original: ModelMetrics = ModelMetrics()
    corrected: ModelMetrics = ModelMetrics()
    fixed: int | None = None
    broken: int | None = None
    p_value: float | None = None
    classes: tuple[SubsetMetrics, ...] = ()
    groups: tuple[SubsetMetrics, ...] = ()
    fixed_images: tuple[str, ...] = ()
    broken_images: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    batch_size: int | None = None
    device: str | None = None
    overlay: Comparison | None = None
    perturbed: dict[str, Comparison] = Field(default_factory=dict)
    subgroups: tuple[SubsetMetrics, ...] = ()
    shared_concepts: tuple[int, ...] = ()
    counterfactual: Comparison | None = None
    changes: tuple[ChangedPrediction, ...] = ()

    def get_passes(self) -> dict[str, Comparison]:
        """Return each pass over all of the images, by title."""
        passes = {"as given": self} | ({"with overlay": self.overlay} if self.overlay else {})
        return passes | {f"with {name}": result for name, result in self.perturbed.items()}


class PairedOutcomes(NamedTuple):
    """Whether each image's prediction is correct, for each model."""

    original: Tensor
    corrected: Tensor

    @property
    def is_fixed(self) -> Tensor:
        """Whether only the corrected model is correct."""
        return self.corrected & ~self.original

    @property
    def is_broken(self) -> Tensor:
        """Whether only the original model is correct."""
        return self.original & ~self.corrected


def summarize_predictions(
    predictions: Tensor,
    labels: Tensor | None,
    image_names: Sequence[str],
    classes: Classes,
    groups: Sequence[str] = (),
    presence: Mapping[int, Tensor] | None = None,
) -> Comparison:
    """Summarize the original and the corrected model's class indices, (2, image_count)."""

    def select_names(mask: Tensor) -> tuple[str, ...]:
        return tuple(image_names[index] for index in mask.nonzero()[:, 0].tolist())

    changed_images = select_names(predictions[0] != predictions[1])
    agreement = 1 - len(changed_images) / len(image_names)
    result = Comparison(images=len(image_names), agreement=agreement, changed_images=changed_images)
    if labels is None:
        return result
    outcomes = PairedOutcomes(*(predictions == labels))
    fixed_images, broken_images = select_names(outcomes.is_fixed), select_names(outcomes.is_broken)
    group_metrics: list[SubsetMetrics] = []
    if groups:
        index_by_group = {name: index for index, name in enumerate(sorted({*groups, ""}))}
        group_indices = torch.tensor([index_by_group[name] for name in groups])
        subsets = _compute_subset_metrics(outcomes, group_indices, [*index_by_group])
        group_metrics = [subset for subset in subsets if subset.name]
    smaller_count, larger_count = sorted([len(fixed_images), len(broken_images)])
    class_names = [*map(classes.get_name, range(classes.count))]
    masks = presence or {}
    subgroups = [
        subset
        for concept_id, mask in masks.items()
        for subset in _compute_subset_metrics(
            outcomes,
            2 * labels + mask,
            [
                f"{name}, {word} {concept_id}"
                for name in class_names
                for word in ("without", "with")
            ],
        )
    ]
    changes = [
        ChangedPrediction(
            image=image_names[index],
            label=class_names[labels[index]],
            original=class_names[predictions[0, index]],
            corrected=class_names[predictions[1, index]],
        )
        for index in (outcomes.is_fixed | outcomes.is_broken).nonzero()[:, 0].tolist()
    ]
    return result.replace_fields(
        subgroups=subgroups,
        shared_concepts=[key for key, mask in masks.items() if is_associated(labels, mask)],
        changes=changes,
        original=_compute_metrics(outcomes.original, {g.name: g.original for g in group_metrics}),
        corrected=_compute_metrics(
            outcomes.corrected, {g.name: g.corrected for g in group_metrics}
        ),
        fixed=len(fixed_images),
        broken=len(broken_images),
        p_value=min(1.0, 2 * compute_mcnemar_p_value(larger_count, smaller_count)),
        classes=_compute_subset_metrics(outcomes, labels, class_names),
        groups=group_metrics,
        fixed_images=fixed_images,
        broken_images=broken_images,
    )


def _compute_metrics(is_correct: Tensor, group_accuracies: dict[str, float]) -> ModelMetrics:
    correct_count = int(is_correct.sum())
    return ModelMetrics(
        accuracy=correct_count / len(is_correct),
        interval=compute_binomial_interval(correct_count, len(is_correct)),
        worst_group=min(group_accuracies, key=group_accuracies.__getitem__, default=None),
        worst_group_accuracy=min(group_accuracies.values(), default=None),
    )


def _compute_subset_metrics(
    outcomes: PairedOutcomes, subset_indices: Tensor, names: Sequence[str]
) -> list[SubsetMetrics]:
    image_counts, original_counts, corrected_counts = (
        subset_indices[mask].bincount(minlength=len(names)).tolist()
        for mask in (slice(None), *outcomes)
    )
    return [
        SubsetMetrics(
            index=index,
            name=names[index],
            images=image_count,
            original=original_counts[index] / image_count,
            corrected=corrected_counts[index] / image_count,
        )
        for index, image_count in enumerate(image_counts)
        if image_count
    ]
