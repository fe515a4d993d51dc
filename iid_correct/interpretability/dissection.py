"""Network Dissection (section 2.4): matching detectors to annotations, and scoring them."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from iid_correct.numerics.logistic import fit_logistic_detectors
from iid_correct.utils.records import Record


class DetectorMetrics(Record):
    """The metrics of one detector, or their mean over several."""

    iou: float
    precision: float
    recall: float
    f1: float
    average_precision: float


class AnnotatedSamples(NamedTuple):
    """Positions or whole images, one per row."""

    features: Tensor
    logits: Tensor  # (sample_count, detector_count)
    annotations: Tensor  # (sample_count, name_count), boolean


@dataclass(frozen=True)
class Dissection:
    """Each detector's annotation index and test metrics, and the mean metrics of each variant."""

    name_indices: list[int]
    detector_metrics: list[DetectorMetrics]
    variants: dict[str, DetectorMetrics]

    def compute_s1(self) -> float:
        """Return equation 8. The integral of a count over thresholds equals the sum of IoUs."""
        return sum(metrics.iou for metrics in self.detector_metrics)

    def compute_s2(self) -> float:
        """Return S1 with only the best detector of each name."""
        best_ious: dict[int, float] = {}
        for name_index, metrics in zip(self.name_indices, self.detector_metrics, strict=True):
            best_ious[name_index] = max(metrics.iou, best_ious.get(name_index, 0))
        return sum(best_ious.values())


def dissect_detectors(training: AnnotatedSamples, test: AnnotatedSamples) -> Dissection:
    """Assign names and fit the supervised variants on `training`, and score them on `test`."""
    predictions, annotations = (training.logits > 0).float(), training.annotations.float()
    intersections = predictions.T @ annotations
    unions = predictions.sum(0)[:, None] + annotations.sum(0) - intersections
    name_indices = (intersections / unions.clamp(min=1)).argmax(1)
    unique_names = name_indices.unique()
    targets = training.annotations.T[name_indices]
    thresholds = torch.stack(
        [*map(_find_best_f1_threshold, training.logits.T, targets, strict=True)]
    )
    union_logits = torch.stack([test.logits[:, name_indices == n].amax(1) for n in unique_names], 1)
    # IBD (Zhou et al., ECCV 2018) fits a logistic regression per name.
    filters, biases = fit_logistic_detectors(training.features, annotations[:, unique_names])
    variants = {
        "individual": (test.logits, name_indices),
        "Linear-OR": (union_logits, unique_names),
        "supervised thresholds": (test.logits - thresholds, name_indices),
        "IBD": (test.features @ filters - biases, unique_names),
    }
    metrics = {
        variant: [
            *map(compute_detector_metrics, logits.T, test.annotations.T[columns], strict=True)
        ]
        for variant, (logits, columns) in variants.items()
    }
    mean_metrics = {variant: _average_metrics(values) for variant, values in metrics.items()}
    return Dissection(name_indices.tolist(), metrics["individual"], mean_metrics)


def compute_detector_metrics(logits: Tensor, targets: Tensor) -> DetectorMetrics:
    """Score one detector's logits against boolean targets."""
    true_positive_count = int(((logits > 0) & targets).sum())
    predicted_count, target_count = int((logits > 0).sum()), int(targets.sum())
    sorted_targets = targets[logits.argsort(descending=True, stable=True)]
    precisions = sorted_targets.cumsum(0) / torch.arange(1, len(sorted_targets) + 1)
    return DetectorMetrics(
        iou=true_positive_count / max(predicted_count + target_count - true_positive_count, 1),
        precision=true_positive_count / max(predicted_count, 1),
        recall=true_positive_count / max(target_count, 1),
        f1=2 * true_positive_count / max(predicted_count + target_count, 1),
        average_precision=float(precisions[sorted_targets].sum()) / max(target_count, 1),
    )


def _find_best_f1_threshold(logits: Tensor, targets: Tensor) -> Tensor:
    sorted_logits, order = logits.sort(descending=True)
    f1_scores = targets[order].cumsum(0) / (torch.arange(1, len(order) + 1) + targets.sum())
    best_index = int(f1_scores.argmax())
    return sorted_logits[best_index : best_index + 2].mean()


def _average_metrics(metrics: list[DetectorMetrics]) -> DetectorMetrics:
    fields = DetectorMetrics.model_fields
    return DetectorMetrics(**{key: fmean(getattr(item, key) for item in metrics) for key in fields})
