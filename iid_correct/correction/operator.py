"""The correction operator in PyTorch. Pickled hooks refer to `Operator` and its field names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from iid_correct.activations.layout import Layout

# A gate with zero filters and this bias is exactly 1 in float32.
OPEN_GATE_BIAS = -30.0
TENSOR_FIELDS = ("filters", "biases", "shifts", "context_filters", "context_biases")


@dataclass(frozen=True, eq=False)
class Operator:
    """`x' = ReLU(x - m (k S))` at one layer. Without `clamp` there is no ReLU.

    The mask is `m = sigmoid(x W - b)`, times `sigmoid(mean(x) V - c)` if there is a context gate.
    """

    layer: str
    layout: Layout
    clamp: bool
    filters: Tensor  # W, (channel_count, unit_count)
    biases: Tensor  # b, (unit_count,)
    shifts: Tensor  # k S, (unit_count, channel_count)
    context_filters: Tensor | None = None  # V, (channel_count, unit_count)
    context_biases: Tensor | None = None  # c, (unit_count,)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that are set, by field name."""
        return {name: value for name in TENSOR_FIELDS if (value := getattr(self, name)) is not None}

    def replace_tensors(self, tensors: Mapping[str, Tensor]) -> Operator:
        """Return a copy with these fields."""
        return replace(self, **cast("dict[str, Any]", tensors))

    def compute_gates(self, activations: Tensor) -> Tensor:
        """Map (image_count, ..., channel_count) to (image_count, ..., unit_count) in [0, 1]."""
        gates = (_multiply_matrices(activations, self.filters) - self.biases).sigmoid_()
        if self.context_filters is None or self.context_biases is None:
            return gates
        axes = tuple(range(1, activations.ndim - 1))
        means = activations.mean(axes, keepdim=True) if axes else activations
        return gates * (means @ self.context_filters - self.context_biases).sigmoid()

    def compute_mean_gates(self, activations: Tensor) -> Tensor:
        """Map (image_count, position_count, channel_count) to (image_count, unit_count)."""
        return self.compute_gates(activations).mean(1, dtype=torch.float32)

    def __call__(self, activations: Tensor) -> Tensor:
        """Correct channels-last activations."""
        flat = activations.flatten(1, -2) if activations.ndim > 3 else activations
        corrected = subtract_shifts(flat, self.compute_gates(flat), self.shifts, self.clamp)
        return corrected.view_as(activations)

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Operator:
        """Return a detached copy on `device`."""
        return self.replace_tensors(
            {name: value.detach().to(device, dtype) for name, value in self.get_tensors().items()}
        )

    def raise_threshold(self, offset: float) -> Operator:
        """Return a copy whose context gate, or else whose position gates, open less."""
        if self.context_biases is None:
            return replace(self, biases=self.biases + offset)
        return replace(self, context_biases=self.context_biases + offset)


def subtract_shifts(activations: Tensor, gates: Tensor, shifts: Tensor, clamp: bool) -> Tensor:
    """Return `activations - gates @ shifts`, rectified if `clamp`."""
    # In place, because memory traffic dominates the cost.
    corrected = _multiply_matrices(gates, -shifts).to(activations.dtype).add_(activations)
    return corrected.relu_() if clamp else corrected


def merge_operators_by_layer(operators: Iterable[Operator]) -> dict[str, Operator]:
    """Return one operator per layer, by concatenating the units of those that share a layer."""
    merged: dict[str, Operator] = {}
    for operator in operators:
        if previous := merged.get(operator.layer):
            names = {*previous.get_tensors(), *operator.get_tensors()}
            first, second = map(_get_tensors_with_context, (previous, operator))
            operator = operator.replace_tensors(
                {
                    name: torch.cat([first[name], second[name]], int(name.endswith("filters")))
                    for name in names
                }
            )
        merged[operator.layer] = operator
    return merged


def _get_tensors_with_context(operator: Operator) -> dict[str, Tensor]:
    return {
        "context_filters": torch.zeros_like(operator.filters),
        "context_biases": torch.full_like(operator.biases, OPEN_GATE_BIAS),
    } | operator.get_tensors()


def _multiply_matrices(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Return `inputs @ matrix` in the memory order of `inputs`, so NCHW data is never copied."""
    if inputs.ndim == 3 and inputs.stride(2) != 1:
        # Not .T or .mT, which the TorchScript exporter cannot convert to ONNX.
        transposed = matrix.t().expand(inputs.shape[0], -1, -1)
        return torch.bmm(transposed, inputs.transpose(1, 2)).transpose(1, 2)
    return inputs @ matrix
