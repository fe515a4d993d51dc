"""Settings of operator fitting."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Regularization:
    """What limits an operator that is trained on the model's outputs.

    Attributes:
        dimension_count: Principal axes that its filters can read.
        is_whitened: Whether all of them learn equally fast, and not the leading ones first.
        learning_rate: For its shifts and biases.
        channel_dropout: Applied to its inputs.
    """

    dimension_count: int
    is_whitened: bool
    learning_rate: float
    channel_dropout: float


@dataclass(frozen=True)
class FittingConfig:
    """The thresholds of training, selection and calibration.

    Attributes:
        training_pair_count: Pairs that operators are trained on.
        validation_pair_count: Pairs that candidates are compared on.
        step_count: Optimizer steps per operator.
        warmup_step_count: Steps of linear warmup. The rate decays to 0 over the second half.
        batch_size: Positions per step from counterfactuals, and as many from references.
        learning_rate: For the shifts.
        filter_rate_factor: For the filters, divided by the square root of their dimension.
        bias_rate_factor: For the biases.
        clean_training_weight: Weight of the error on references, relative to counterfactuals.
        uniform_sampling_weight: Added to each position's relative error before sampling.
        dimension_count: Whitened dimensions that the filters can read.
        initial_position_count: Counterfactual positions that initialize the units, with twice as
            many reference positions.
        initial_shift_fraction: A unit's initial shift, relative to its cluster's displacement.
        initial_closed_fraction: Fraction of the references at which a gate starts below its bias.
        layer_depths: Relative depths of the candidate layers. An artifact is easiest to remove
            before the model mixes it with the rest of the image.
        max_latency_overhead: Budget for the estimated cost. It leaves a margin below 1%.
        negligible_flops: A cost of tens of microseconds, which is allowed on any model.
        memory_overhead_units: Reading and writing the activations costs as much as these units.
        unit_count: ONNX Runtime pads channels to a multiple of 16, so fewer save nothing.
        max_wide_budget_fraction: An operator gets twice the units if that costs at most this.
        latency_penalty: Recovery that a candidate must gain to justify the whole budget.
        clean_validation_weight: Weight of the divergence on references in a candidate's score.
        screening_pair_count: Pairs on which candidates are compared first.
        screening_margin: A difference on those that is about twice its standard error.
        fallback_recovery_threshold: The single-unit operator is tried only below this recovery.
        reference_logit_margin: Predictions are softened to this median top-two margin, because a
            model is so confident on its training images that damage would not show.
        strength_factor: Step of the search for the single-unit operator's `k`.
        max_strength_step_count: Steps in each direction.
        min_strength_gain: Recovery that a step must gain.
        max_prediction_change_rate: Limit on the changed predictions among negative images, and on
            those that their logit changes imply for new images.
        bias_offsets: Added to `Operator.biases`, in ascending order. A larger offset lowers the
            gates. The last, 1e4, saturates every gate at 0 and disables the operator.
        rounding_error_factor: A logit margin below this multiple of the cache's largest rounding
            error is recomputed from the pixels.
        monitor_negative_count: Negative images per concept that the monitor is fitted on.
        max_tested_suspect_count: Top suspects that are tested against class labels.
        output_pair_count: Pairs for an operator that is trained on the model's outputs.
        output_step_count: Its optimizer steps.
        output_batch_size: Its images per step.
        gated: Its regularization if it has a context gate.
        ungated: Its regularization if it acts on every image.
        initial_filter_norm: Small enough that its gates start in their linear range.
        frequency_learning_rate: For the shift that restores the class frequencies.
        context_gain: Multiplies a context gate's logistic regression, which is underconfident.
        fold_count: Folds of the cross-fit on class labels.
        min_group_size: A smaller group is weighted like one of this size, and is not tested.
        min_error_rate: With fewer errors, the images are probably the model's training set, and
            their labels cannot judge a correction.
        min_recovery: A correction that removes less is rejected.
        min_real_effect_ratio: So is one that changes the logits of real images with the shortcut
            by less than this fraction of the change on generated ones.
    """

    training_pair_count: int = 192
    validation_pair_count: int = 64
    step_count: int = 300
    warmup_step_count: int = 5
    batch_size: int = 768
    learning_rate: float = 0.03
    filter_rate_factor: float = 8
    bias_rate_factor: float = 3
    clean_training_weight: float = 4.0
    uniform_sampling_weight: float = 0.1
    dimension_count: int = 512
    initial_position_count: int = 4096
    initial_shift_fraction: float = 0.3
    initial_closed_fraction: float = 0.99
    layer_depths: tuple[float, ...] = (0.0, 0.25, 0.42, 0.62, 0.8, 1.0)
    max_latency_overhead: float = 0.0085
    negligible_flops: float = 3.5e6
    memory_overhead_units: int = 12
    unit_count: int = 16
    max_wide_budget_fraction: float = 0.6
    latency_penalty: float = 0.02
    clean_validation_weight: float = 4.0
    screening_pair_count: int = 16
    screening_margin: float = 0.06
    fallback_recovery_threshold: float = 0.7
    reference_logit_margin: float = 3.0
    strength_factor: float = 1.6
    max_strength_step_count: int = 6
    min_strength_gain: float = 0.005
    max_prediction_change_rate: float = 0.01
    bias_offsets: tuple[float, ...] = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 9, 14, 25, 50, 1e4)
    rounding_error_factor: float = 4
    monitor_negative_count: int = 128
    max_tested_suspect_count: int = 3
    output_pair_count: int = 384
    output_step_count: int = 200
    output_batch_size: int = 32
    gated: Regularization = field(default=Regularization(256, True, 0.03, 0.0))
    ungated: Regularization = field(default=Regularization(64, False, 0.01, 0.3))
    initial_filter_norm: float = 0.3
    frequency_learning_rate: float = 0.01
    context_gain: float = 2.0
    fold_count: int = 3
    min_group_size: int = 10
    min_error_rate: float = 0.05
    min_recovery: float = 0.25
    min_real_effect_ratio: float = 0.2


DEFAULT_FITTING_CONFIG = FittingConfig()
