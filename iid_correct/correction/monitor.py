"""Per-image scores of the suppressed concepts, computed from the operators' gates.

A concept's own detector cannot be used, since it may follow the layer that removes the concept.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from iid_correct.errors import CorrectionError

GATE_FLOOR = 1e-4  # Added before the logarithm. Saved monitors depend on it.


def compute_gate_features(mean_gates: Sequence[Tensor]) -> Tensor:
    """Concatenate each operator's (image_count, unit_count), and take the logarithm."""
    device = mean_gates[0].device
    return (torch.cat([gates.to(device).float() for gates in mean_gates], 1) + GATE_FLOOR).log()


@dataclass(frozen=True)
class Monitor:
    """A logistic regression per suppressed concept."""

    filters: Tensor  # (unit_count, concept_count)
    biases: Tensor  # (concept_count,)

    def __call__(self, mean_gates: Sequence[Tensor]) -> Tensor:
        """Return (image_count, concept_count) in [0, 1] on the CPU. Above 0.5 is positive."""
        with torch.autocast("cpu", enabled=False):
            return (compute_gate_features(mean_gates).cpu() @ self.filters - self.biases).sigmoid()


def require_monitor(monitor: Monitor | None) -> Monitor:
    """Return `monitor`, or raise CorrectionError if there is none."""
    if monitor is None:
        raise CorrectionError("This correction has no monitor. Run `suppress()` again.")
    return monitor
