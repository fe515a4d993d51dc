"""Suspects and evaluations as sentences."""

from collections.abc import Sequence

from iid_correct.correction.schema import Evaluation, Measurement, Metric, Suspect
from iid_correct.data.classes import Classes
from iid_correct.evaluation.results import SubsetMetrics
from iid_correct.fitting.config import DEFAULT_FITTING_CONFIG

# The model depends on a concept if removing it exceeds the change limit by this factor, or lowers
# the accuracy on its images by this much.
DEPENDENCE_FACTOR, DEPENDENCE_ACCURACY_DROP = 3, 0.05
LISTED_CLASS_COUNT = 3
METRIC_TITLES: dict[Metric, str] = {
    "changed": "Predictions that the shortcut changes",
    "accuracy": "Accuracy",
    "weakest group": "Accuracy in the weakest group",
    "example accuracy": "Accuracy on the examples",
}


def format_measurement(measurement: Measurement) -> str:
    """Return one sentence, with the origin of the images."""
    origin = "real images" if measurement.origin == "real" else "generated pairs"
    return (
        f"{METRIC_TITLES[measurement.metric]}, on {measurement.images} {origin}: "
        f"{_format_fraction(measurement.before, measurement.before_interval)} before, "
        f"{_format_fraction(measurement.after, measurement.after_interval)} after."
    )


def format_evaluation(evaluation: Evaluation, classes: Classes) -> list[str]:
    """Return one sentence per finding: the shortcut's size, what is removed, and side effects."""
    lines = [*map(format_measurement, evaluation.measurements)]
    if evaluation.restored is not None:
        kinds = ", ".join(dict.fromkeys(evaluation.pairs))
        restored = _format_fraction(evaluation.restored, evaluation.restored_interval)
        lines.append(f"On generated pairs ({kinds}), it removes {restored} of the divergence.")
    elif not evaluation.measurements:
        lines.append("No pairs could be generated, so its strength was not calibrated.")
    if evaluation.unflagged:
        lines += _format_guard(evaluation)
    if evaluation.class_changes:
        changes = _format_class_fractions(evaluation.class_changes, classes)
        lines.append(
            f"It acts on every image. Of the learning images' predictions, it changes {changes}."
        )
    if evaluation.failures:
        lines.append(f"It was kept only by force. {' '.join(evaluation.failures)}")
    return lines


def format_suspect(suspect: Suspect, classes: Classes) -> list[str]:
    """Return sentences on where a suspect occurs, and on what it does."""
    raised_classes = "; ".join(map(classes.get_name, suspect.towards)) or "no class"
    if suspect.kind == "background":
        lines = [f"It is in every image. In {suspect.share:.1%}, it raises {raised_classes}."]
    else:
        lines = [f"It is in {suspect.share:.1%} of the images, and raises {raised_classes}."]
    if suspect.class_shares:
        lines.append(f"By class: {_format_class_fractions(suspect.class_shares, classes)}.")
    if suspect.changed is not None:
        action = f"Applying {suspect.perturbation}" if suspect.perturbation else "Another setting"
        lines.append(
            f"{action} changes {suspect.changed:.0%} of the predictions on generated pairs."
        )
    return lines


def format_shared_concepts(concept_ids: Sequence[int]) -> str:
    """Return the warning for a test set that shares the shortcut."""
    return (
        f"In these images, concept {', '.join(map(str, concept_ids))} depends on the class, so "
        "they reward the shortcut. A lower accuracy on them can mean that it is removed."
    )


def select_changed_subsets(subsets: Sequence[SubsetMetrics], count: int) -> list[SubsetMetrics]:
    """Return the subsets whose number of correct images changes most, in their given order."""
    ranked = sorted(subsets, key=lambda s: -abs(s.corrected - s.original) * s.images)
    return sorted(ranked[:count], key=subsets.index)


def _format_guard(evaluation: Evaluation) -> list[str]:
    limit = DEFAULT_FITTING_CONFIG.max_prediction_change_rate
    lines = [
        f"It changes {evaluation.changed:.1%} of the predictions on {evaluation.unflagged} "
        "real images without the concept."
    ]
    if evaluation.changed > limit:
        lines.append(f"That exceeds the limit of {limit:.0%}.")
    elif evaluation.changed_unguarded > limit:
        lines.append(
            f"At full strength it changed {evaluation.changed_unguarded:.1%} of them, so it was "
            "weakened (suppress --force does not weaken it)."
        )
    if evaluation.changed_unguarded > DEPENDENCE_FACTOR * limit:
        lines.append(
            f"The model seems to need this concept: without it, {evaluation.changed_unguarded:.1%} "
            "of the predictions on other images change."
        )
    if evaluation.flagged_changed is not None:
        lines.append(
            f"On the learning images with the concept, {evaluation.flagged_changed:.1%} change."
        )
    if evaluation.flagged_accuracy:
        before, after = evaluation.flagged_accuracy
        is_needed = after < before - DEPENDENCE_ACCURACY_DROP
        suffix = ": the model needs this concept on them" if is_needed else ""
        if is_needed or not evaluation.measurements:
            lines.append(f"Accuracy on those goes from {before:.1%} to {after:.1%}{suffix}.")
    return lines


def _format_fraction(value: float, interval: tuple[float, float] | None) -> str:
    return f"{value:.0%}" + (f" [{interval[0]:.0%}, {interval[1]:.0%}]" if interval else "")


def _format_class_fractions(fractions: dict[int, float], classes: Classes) -> str:
    items = [*fractions.items()][:LISTED_CLASS_COUNT]
    return ", ".join(f"{value:.0%} of {classes.get_name(index)}" for index, value in items)
