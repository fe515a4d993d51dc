"""Interpretable and influential directions: steps (a) to (d) of the paper's A.9."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.learners import iid_losses as losses
from iid_correct.concepts.learners.base import DownstreamForward
from iid_correct.concepts.learners.iid_config import IidConfig, IidStage
from iid_correct.concepts.thresholds import compute_bias_offsets
from iid_correct.concepts.vectors import estimate_signal_vectors
from iid_correct.numerics.kmeans import fit_spherical_kmeans
from iid_correct.numerics.lagrangian import minimize_with_constraints
from iid_correct.numerics.whitening import fit_whitening


@dataclass(frozen=True)
class IidLearner:
    """A `Learner`. Without a downstream model, it omits the losses that need one."""

    config: IidConfig

    def __call__(
        self,
        patches: Tensor,
        downstream: DownstreamForward | None,
        layer_name: str,
        concept_count: int,
        rng: torch.Generator,
    ) -> Concepts:
        """Run each stage, then calibrate the thresholds and estimate the signal vectors."""
        state = _TrainingState(patches, downstream, concept_count, rng, self.config)
        with torch.enable_grad():
            for stage in self.config.stages:
                state.run_stage(stage)
        with torch.no_grad():
            detectors = state.compute_detectors(is_shared=False)
            filters, biases = state.whitening.unwhiten_detectors(*detectors)
            logits = patches @ filters - biases
            bias_offsets = compute_bias_offsets(logits)
            signals = estimate_signal_vectors(patches, logits - bias_offsets)
        return Concepts(layer_name, filters.cpu(), (biases + bias_offsets).cpu(), signals.cpu())


class _TrainingState:
    """Detectors of whitened patches, each a unit direction, a threshold and a margin.

    Whitening speeds up Adam, and gives the margin constraint the same meaning at every layer.
    """

    def __init__(
        self,
        patches: Tensor,
        downstream: DownstreamForward | None,
        concept_count: int,
        rng: torch.Generator,
        config: IidConfig,
    ):
        self.downstream, self.rng, self.config = downstream, rng, config
        self.whitening = fit_whitening(patches, max(config.dimension_count, concept_count))
        self.patches = self.whitening(patches)
        sample = self.patches[: config.clustering_patch_count]
        centers, _ = fit_spherical_kmeans(sample, concept_count, rng)
        self.directions = centers.T.clone().requires_grad_()
        positive_count = max(1, len(sample) // concept_count)
        thresholds = (sample @ centers.T).topk(positive_count, dim=0).values[-1]
        self.thresholds = thresholds.requires_grad_()
        self.log_scales = torch.ones_like(thresholds, requires_grad=True)

    def compute_detectors(self, is_shared: bool) -> tuple[Tensor, Tensor]:
        """Return filters and biases. With `is_shared`, all have the mean threshold and margin."""
        thresholds, log_scales = self.thresholds, self.log_scales
        if is_shared:
            thresholds, log_scales = thresholds.mean(), log_scales.mean()
        scales = log_scales.exp()
        return normalize(self.directions, dim=0) * scales, thresholds * scales

    def run_stage(self, stage: IidStage) -> None:
        """Optimize the detectors under one stage's losses."""
        config = self.config
        direction_rate = config.direction_learning_rate / len(self.directions) ** 0.5
        parameter_groups = [
            {"params": [self.directions], "lr": direction_rate},
            {"params": [self.thresholds, self.log_scales], "lr": config.threshold_learning_rate},
        ]

        def evaluate_problem(step: int) -> tuple[Tensor, Tensor]:
            indices = torch.randint(len(self.patches), (config.batch_size,), generator=self.rng)
            batch = self.patches[indices]
            objective, constraints = self._compute_interpretability_losses(stage, batch)
            if self.downstream and stage.influence_weight and step % config.influence_interval == 0:
                influence_loss = self._compute_influence_loss(stage, batch, self.downstream)
                objective = objective + stage.influence_weight * influence_loss
            return objective, constraints

        step_multiplier = config.reference_concept_count // len(self.thresholds)
        minimize_with_constraints(
            evaluate_problem,
            torch.optim.Adam(parameter_groups, betas=(0.9, 0.99)),
            config.solver,
            max_steps=stage.max_steps * max(1, min(config.max_step_multiplier, step_multiplier)),
            project=self._orthogonalize_directions if stage.is_orthogonal else None,
        )
        if stage.is_orthogonal:
            with torch.no_grad():
                self.thresholds.fill_(self.thresholds.mean())

    def _compute_interpretability_losses(
        self, stage: IidStage, batch: Tensor
    ) -> tuple[Tensor, Tensor]:
        config, slack = self.config, self.config.constraint_slack
        filters, biases = self.compute_detectors(stage.is_orthogonal)
        logits = batch @ filters - biases
        outputs = logits.clamp(min=config.min_logit).sigmoid()
        coefficients = losses.compute_explanation_coefficients(outputs)
        activities = losses.compute_activities(outputs)
        entropies = losses.compute_patch_entropies(outputs)
        weights = torch.ones_like(coefficients) if stage.is_orthogonal else coefficients
        objective = stage.sparsity_weight * losses.compute_sparsity_loss(entropies, weights)
        constraints = [
            losses.compute_max_activation_loss(outputs, weights) - config.max_activation_loss,
            filters.norm(dim=0).mean() / config.max_inverse_margin - 1,  # equation 15
        ]
        if stage.tau:
            constraints.append(losses.compute_inactivity_loss(activities, stage.tau) - slack)
        if not stage.is_orthogonal:
            if "sparsity bound" not in stage.disabled_losses:  # section 3.1.2
                bound = losses.reduce_self_weighted(entropies)
                objective = objective + config.sparsity_bound_weight * bound
            if "excess activity" not in stage.disabled_losses:
                rho = min(config.max_activity, config.max_relative_activity / len(activities))
                constraints.append(losses.compute_excess_activity_loss(activities, rho) - slack)
            shortfall = losses.compute_explanation_loss(coefficients, config.explained_fraction)
            constraints.append(shortfall - slack)
        if stage.uses_signals and "orthogonality" not in stage.disabled_losses:
            scale = self.whitening.scale
            subset = slice(config.signal_patches_per_concept * len(activities))
            signals = estimate_signal_vectors(batch[subset], logits[subset]) * scale
            leakage = losses.compute_orthogonality_loss(filters / scale[:, None], signals)
            constraints.append(leakage - config.max_orthogonality_loss)
        return objective, torch.stack(constraints)

    def _compute_influence_loss(
        self, stage: IidStage, batch: Tensor, downstream: DownstreamForward
    ) -> Tensor:
        """Return the model's confidence after patches move toward every detector's boundary."""
        whitened_filters, whitened_biases = self.compute_detectors(stage.is_orthogonal)
        filters, biases = self.whitening.unwhiten_detectors(whitened_filters, whitened_biases)
        if stage.uses_signals:
            signals = estimate_signal_vectors(batch, batch @ whitened_filters - whitened_biases)
            signals = self.whitening.unwhiten_directions(signals)
            if stage.influence_loss == "baseline":
                return self._compute_baseline_loss(normalize(signals, dim=1), downstream)
        else:
            signals = filters.T
        shift_matrix = losses.compute_shift_matrix(filters, signals)
        uniform = float(torch.rand((), generator=self.rng))
        kappa = self.config.min_shift_fraction + self.config.shift_fraction_range * uniform

        def shift_activations(activations: Tensor) -> Tensor:
            logits = activations @ filters - biases
            # CBE's classifier loss removes only the concepts that are present.
            logits = logits.relu() if stage.influence_loss == "classifier" else logits
            return activations - logits @ (kappa * shift_matrix)

        return losses.compute_uncertainty_loss(downstream(shift_activations)[0])

    def _compute_baseline_loss(self, signals: Tensor, downstream: DownstreamForward) -> Tensor:
        """Return the loss of A.7, with one random concept added to each image."""
        steps: Tensor = self.config.baseline_step * self.whitening.scale.norm() * signals

        def add_concept(activations: Tensor) -> Tensor:
            indices = torch.randint(len(steps), (len(activations),), generator=self.rng)
            return (activations.movedim(0, -2) + steps[indices]).movedim(-2, 0)

        return losses.compute_baseline_influence_loss(*downstream(add_concept))

    @torch.no_grad()
    def _orthogonalize_directions(self) -> None:
        left_vectors, _, right_vectors = torch.linalg.svd(self.directions, full_matrices=False)
        self.directions.copy_(left_vectors @ right_vectors)
