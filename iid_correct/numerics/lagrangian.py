"""Constrained minimization by the augmented Lagrangian method."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Maps a step index to the objective (a scalar) and the constraints (a vector).
ConstrainedProblem = Callable[[int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class LagrangianConfig:
    """Settings of the solver.

    Attributes:
        penalty: Weight of the squared constraint violations.
        window_size: Steps between multiplier updates, over which minibatch noise is averaged.
        relative_tolerance: Smallest relative decrease that counts as progress.
        min_tolerance_scale: Lower bound on the value that the tolerance is relative to.
        learning_rate_decay: Factor applied after each window without progress.
        max_stall_count: Number of windows without progress at which the solver stops.
    """

    penalty: float = 20.0
    window_size: int = 20
    relative_tolerance: float = 0.02
    min_tolerance_scale: float = 0.25
    learning_rate_decay: float = 0.4
    max_stall_count: int = 3


def minimize_with_constraints(
    problem: ConstrainedProblem,
    optimizer: torch.optim.Optimizer,
    config: LagrangianConfig,
    *,
    max_steps: int,
    project: Callable[[], None] | None = None,
) -> int:
    """Minimize the objective subject to every constraint being at most 0.

    `project` is called after each optimizer step. Returns the number of steps taken.
    """
    multipliers: Tensor | float = 0.0
    previous_losses, stall_count, step_count = (torch.inf, torch.inf), 0, 0
    for _ in range(max_steps // config.window_size):
        history = []
        for _ in range(config.window_size):
            objective, constraints = problem(step_count)
            violations = (multipliers + config.penalty * constraints).relu()
            optimizer.zero_grad()
            (objective + violations.square().sum() / (2 * config.penalty)).backward()
            optimizer.step()
            if project:
                project()
            history.append(torch.cat([objective[None], constraints]).detach())
            step_count += 1
        window_mean = torch.stack(history).mean(0)
        multipliers = (multipliers + config.penalty * window_mean[1:]).relu()
        losses = (float(window_mean[0]), float(window_mean[1:].max().relu()))
        if not any(
            old - new > config.relative_tolerance * max(abs(new), config.min_tolerance_scale)
            for new, old in zip(losses, previous_losses, strict=True)
        ):
            stall_count += 1
            if stall_count == config.max_stall_count:
                break
            for group in optimizer.param_groups:
                group["lr"] *= config.learning_rate_decay
        previous_losses = losses
    return step_count
