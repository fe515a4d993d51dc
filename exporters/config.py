"""Settings of export verification."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from iid_correct.onnx_graph.io import Precision


@dataclass(frozen=True)
class VerificationConfig:
    """The tolerances for one precision.

    Attributes:
        precision: The lowest precision of the model and the file.
        max_logit_error: Largest difference from the hooked model. Quantization can change a single
            logit by any amount, so for int8 only the effect is checked.
        target_effect: Logit change at which the correction is distinguishable from rounding.
        max_monitor_error: Largest mean difference of the concept scores.
        max_layer_distance: Largest distance of a graph value from the layer that it matches,
            relative to the layer's standard deviation.
        layer_distance_tie_factor: Values within this factor of the best distance are copies.
        batch_sizes: Batch sizes that are run. The model is traced at 2.
        min_effect_fraction: Verification is impossible below this fraction of `target_effect`.
        effect_ratio_range: Bounds on the file's effect, projected on the hook's.
        reference_logit_magnitude: Tolerances scale with logits above this.
        min_log_probability: Smaller probabilities are dominated by rounding.
        max_ascent_step_count: Gradient steps that open the gates, if the images do not.
        ascent_step_size: The change of each pixel per step.
        gates_per_ascent_peak: The ascent raises one in this many gates.
    """

    precision: Precision
    max_logit_error: float
    target_effect: float
    max_monitor_error: float
    max_layer_distance: float
    layer_distance_tie_factor: float = 1.02
    batch_sizes: tuple[int, ...] = (1, 7)
    min_effect_fraction: float = 0.1
    effect_ratio_range: tuple[float, float] = (0.5, 1.6)
    reference_logit_magnitude: float = 20
    min_log_probability: float = -8
    max_ascent_step_count: int = 60
    ascent_step_size: float = 0.03
    gates_per_ascent_peak: int = 200


VERIFICATION_CONFIGS: Mapping[Precision, VerificationConfig] = {
    "float32": VerificationConfig("float32", 1e-3, 0.02, 0.002, 0.005),
    "float16": VerificationConfig("float16", 0.25, 1.0, 0.25, 0.1),
    "int8": VerificationConfig("int8", torch.inf, 2.0, 0.25, 0.8),
}
