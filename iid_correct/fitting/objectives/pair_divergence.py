"""Validation by the KL divergence between the predictions on the two images of a pair."""

from functools import cached_property

from torch import Tensor

from iid_correct.activations.runner import Interventions, ModelRunner
from iid_correct.counterfactuals.dataset import PairDataset
from iid_correct.fitting.config import FittingConfig
from iid_correct.numerics.statistics import compute_kl_divergence, compute_ratio_interval


class PairDivergence:
    """A `ValidationSet` of pairs."""

    def __init__(self, runner: ModelRunner, pairs: PairDataset, config: FittingConfig):
        self.runner, self.pairs = runner, pairs
        self._reference_logits = pairs.reference.logits[pairs.reference_indices]
        logit_margin = -float(self._reference_logits.topk(2).values.diff().median())
        self._temperature = max(1.0, logit_margin / config.reference_logit_margin)

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def baseline_divergence(self) -> float:
        """The mean divergence of the uncorrected model."""
        logits = self.pairs.counterfactual.logits[: len(self)]
        return float(self._compute_divergences(logits, slice(None)).mean()) + 1e-9

    def compute_residual_losses(self, interventions: Interventions, indices: Tensor) -> Tensor:
        """Return the counterfactuals' divergences, relative to the baseline."""
        logits = self.runner.predict_cached(self.pairs.counterfactual, indices, interventions)
        return self._compute_divergences(logits, indices) / self.baseline_divergence

    def compute_clean_losses(self, interventions: Interventions, indices: Tensor) -> Tensor:
        """Return the references' divergences, relative to the baseline."""
        sample_indices = self.pairs.reference_indices[indices]
        logits = self.runner.predict_cached(self.pairs.reference, sample_indices, interventions)
        return self._compute_divergences(logits, indices) / self.baseline_divergence

    def measure_recovery(self, corrected_logits: Tensor) -> tuple[float, tuple[float, float]]:
        """Return the fraction of the divergence that is removed, and its 95% interval."""
        before, after = (
            self._compute_divergences(logits, slice(None))
            for logits in (self.pairs.counterfactual.logits, corrected_logits)
        )
        lower, upper = compute_ratio_interval(after, before)
        return 1 - float(after.mean()) / self.baseline_divergence, (1 - upper, 1 - lower)

    def _compute_divergences(self, logits: Tensor, indices: Tensor | slice) -> Tensor:
        reference_logits = self._reference_logits[indices]
        return compute_kl_divergence(
            logits / self._temperature, reference_logits / self._temperature
        )
