"""Settings of the IID learner. Section and table numbers refer to the paper."""

from dataclasses import dataclass, field
from typing import Literal

from iid_correct.numerics.lagrangian import LagrangianConfig


@dataclass(frozen=True)
class IidStage:
    """One optimization of A.9, with the weights of Table 13.

    Attributes:
        sparsity_weight: Weight of the sparsity loss.
        tau: Parameter of the inactive classifier loss. None disables the loss.
        max_steps: Step budget at the default concept count.
        is_orthogonal: Whether the filters are orthogonal, with one shared threshold and margin.
        uses_signals: Whether the signal vectors enter the losses.
        influence_weight: Weight of the loss that runs the downstream model.
        influence_loss: That loss: uncertainty region alignment, CBE's, or the baseline of A.7.
        disabled_losses: Losses to omit, for ablations.
    """

    sparsity_weight: float
    tau: float | None
    max_steps: int
    is_orthogonal: bool = False
    uses_signals: bool = False
    influence_weight: float = 0.25
    influence_loss: Literal["uncertainty", "classifier", "baseline"] = "uncertainty"
    disabled_losses: tuple[Literal["sparsity bound", "excess activity", "orthogonality"], ...] = ()


STEP_A = IidStage(sparsity_weight=2.6, tau=0.9, max_steps=60, is_orthogonal=True)
STEP_B = IidStage(sparsity_weight=0.85, tau=0.9, max_steps=100)
STEP_D = IidStage(sparsity_weight=0.85, tau=0.2, max_steps=160, uses_signals=True)


@dataclass(frozen=True)
class IidConfig:
    """Settings that all stages share.

    Attributes:
        stages: The optimizations, in order.
        solver: Settings of the augmented Lagrangian.
        dimension_count: Lower bound on the whitened dimensions.
        clustering_patch_count: Patches for the initial k-means.
        batch_size: Patches per step.
        direction_learning_rate: Divided by the square root of the dimension count.
        threshold_learning_rate: For the thresholds and the log margins.
        reference_concept_count: With fewer concepts, steps are cheaper and the budget grows.
        max_step_multiplier: Upper bound on that growth.
        signal_patches_per_concept: The noise of a small sample penalizes a filter that responds to
            distractors, which the orthogonality loss cannot detect otherwise.
        influence_interval: Steps between evaluations of the downstream model. Its gradient is
            noisy, and applying it at every step degrades the detectors of rare concepts.
        sparsity_bound_weight: Weight of the sparsity bound loss.
        max_activation_loss: Constraint on the maximum activation loss.
        max_inverse_margin: Constraint on the mean filter norm.
        max_orthogonality_loss: Constraint on the filter-signal orthogonality loss.
        constraint_slack: Constraint on the activity and explanation losses.
        max_relative_activity: rho, as a multiple of the uniform activity.
        max_activity: Upper bound on rho.
        explained_fraction: mu of equation 16.
        min_shift_fraction: Lower bound of the random kappa of A.12.
        shift_fraction_range: Width of its range.
        baseline_step: delta of A.7, as a fraction of a patch's RMS distance from the mean.
        min_logit: Keeps logarithms finite, and products out of the slow subnormal range.
    """

    stages: tuple[IidStage, ...] = (STEP_A, STEP_B, STEP_D)
    solver: LagrangianConfig = field(default_factory=LagrangianConfig)
    dimension_count: int = 256
    clustering_patch_count: int = 32768
    batch_size: int = 2048
    direction_learning_rate: float = 0.08
    threshold_learning_rate: float = 0.03
    reference_concept_count: int = 64
    max_step_multiplier: int = 8
    signal_patches_per_concept: int = 160
    influence_interval: int = 20
    sparsity_bound_weight: float = 2.6
    max_activation_loss: float = 0.8
    max_inverse_margin: float = 8.0
    max_orthogonality_loss: float = 0.01
    constraint_slack: float = 0.01
    max_relative_activity: float = 12
    max_activity: float = 0.5
    explained_fraction: float = 0.9
    min_shift_fraction: float = 0.5
    shift_fraction_range: float = 0.4
    baseline_step: float = 0.2
    min_logit: float = -30
