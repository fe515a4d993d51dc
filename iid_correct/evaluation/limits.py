"""Acceptance limits on a comparison, for a release pipeline."""

from dataclasses import dataclass

from iid_correct.errors import DataError, ParameterError
from iid_correct.evaluation.results import Comparison

MIN_SUBGROUP_SIZE = 10


@dataclass(frozen=True)
class Limits:
    """Limits that every pass of a comparison must meet. Each is a fraction, or None.

    Args:
        fail_under: The lowest acceptable accuracy of the corrected model.
        max_drop: The largest acceptable decrease from the original model's accuracy.
        max_group_drop: The same for every class and group. Without a `group` column, the groups
            are the subgroups of at least 10 images.

    Raises:
        ParameterError: If a limit is out of range.
    """

    fail_under: float | None = None
    max_drop: float | None = None
    max_group_drop: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= value <= 1:
                raise ParameterError(f"`{name}` must be in [0, 1], got {value:g}. Use 0.01 for 1%.")
            if value == 1 and name.endswith("drop"):
                raise ParameterError(f"`{name}` 1 would allow any decrease. Use 0.01 for 1%.")

    def missed(self, result: Comparison) -> list[str]:
        """Check a comparison against the limits.

        Args:
            result: The result of `compare` or `compare_deployed`.

        Returns:
            A sentence for each violated limit.

        Raises:
            DataError: If a limit is set and the images had no labels.
        """
        violations = []
        for title, comparison in result.get_passes().items() if self != Limits() else ():
            original, corrected = comparison.original.accuracy, comparison.corrected.accuracy
            if original is None or corrected is None:
                raise DataError(
                    "`max_group_drop`, `fail_under` and `max_drop` need labels. Pass a directory "
                    "per class, or a CSV of path and label."
                )
            if self.fail_under is not None and corrected < self.fail_under:
                violations.append(
                    f"Accuracy {title} is {corrected:.2%}, under {self.fail_under:.2%}."
                )
            if self.max_drop is not None and original - corrected > self.max_drop + 1e-12:
                violations.append(
                    f"Accuracy {title} drops by {original - corrected:.2%}, over "
                    f"{self.max_drop:.2%}."
                )
            violations += self._check_groups(title, comparison)
        return violations

    def _check_groups(self, title: str, comparison: Comparison) -> list[str]:
        if (limit := self.max_group_drop) is None:
            return []
        subgroups = [
            subset for subset in comparison.subgroups if subset.images >= MIN_SUBGROUP_SIZE
        ]
        return [
            f"Accuracy {title} on '{subset.name}' drops by {drop:.2%}, over {limit:.2%}."
            for subset in (*comparison.classes, *(comparison.groups or subgroups))
            if (drop := subset.original - subset.corrected) > limit + 1e-12
        ]
