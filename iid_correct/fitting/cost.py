"""The estimated serving cost of operators, as a fraction of the model's latency."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from iid_correct.activations.layer import Layer
from iid_correct.activations.layer_selection import select_layers_by_depth
from iid_correct.correction.operator import Operator
from iid_correct.fitting.config import FittingConfig


@dataclass(frozen=True)
class CostModel:
    """Estimates latency from FLOPs, for a model with these layers and `model_flops` per image."""

    layers: Mapping[str, Layer]
    model_flops: float
    config: FittingConfig
    reserved_cost: float = 0.0  # for an operator that is fitted later

    @property
    def max_cost(self) -> float:
        """The budget for all operators together."""
        return max(
            self.config.max_latency_overhead, self.config.negligible_flops / self.model_flops
        )

    def estimate_layer_cost(self, layer: Layer, unit_count: int) -> float:
        """Return the cost of one operator: two matrix products of 2 FLOPs per weight."""
        unit_count += self.config.memory_overhead_units
        return 4 * unit_count * layer.position_count * layer.channel_count / self.model_flops

    def estimate_total_cost(self, operators: Iterable[Operator]) -> float:
        """Return the cost of several operators."""
        return sum(
            self.estimate_layer_cost(self.layers[operator.layer], len(operator.biases))
            for operator in operators
        )

    def select_layers_within_budget(self, layers: Sequence[Layer]) -> list[Layer]:
        """Return layers at several depths where an operator fits the budget, or else the last."""
        layers = [
            layer
            for layer in layers
            if self.estimate_layer_cost(layer, self.config.unit_count) <= self.max_cost
        ] or layers[-1:]
        return select_layers_by_depth(layers, self.config.layer_depths)

    def select_unit_count(self, layer: Layer, upstream: Sequence[Operator]) -> int:
        """Return twice the default where that is cheap, and 0 if `upstream` leaves no budget."""
        unit_count = self.config.unit_count
        remaining_cost = self.max_cost - self.reserved_cost - self.estimate_total_cost(upstream)
        max_wide_cost = min(remaining_cost, self.config.max_wide_budget_fraction * self.max_cost)
        if self.estimate_layer_cost(layer, 2 * unit_count) <= max_wide_cost:
            return 2 * unit_count
        fits_budget = self.estimate_layer_cost(layer, unit_count) <= remaining_cost
        return unit_count if fits_budget or not upstream else 0
