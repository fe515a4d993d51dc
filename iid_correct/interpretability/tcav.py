"""TCAV (Kim et al., ICML 2018): whether a class's gradient points along a concept."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.vectors import estimate_pattern_vectors
from iid_correct.data.classes import Classes
from iid_correct.errors import ModelError
from iid_correct.interpretability.class_samples import ClassSamples
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.interpretability.significance import (
    Influence,
    Response,
    build_responses,
    compute_null_count,
    compute_p_values,
)

# Maps the pooled features of a concept's examples and of a control set to a unit vector.
CavEstimator = Callable[[Tensor, Tensor], Tensor]
RIDGE_FRACTION = 0.1


def _estimate_filter_cav(examples: Tensor, controls: Tensor) -> Tensor:
    """Return a ridge classifier's weights, solved in the dual since there are few images."""
    points = torch.cat([examples, controls])
    points = points - points.mean(0)
    targets = (torch.arange(len(points)) < len(examples)).float()
    gram = points @ points.T
    gram.diagonal().add_(RIDGE_FRACTION * gram.diagonal().mean() + 1e-12)
    return normalize(torch.linalg.solve(gram, targets - targets.mean()) @ points, dim=0)


def _estimate_pattern_cav(examples: Tensor, controls: Tensor) -> Tensor:
    positive_mask = torch.arange(len(examples) + len(controls)) < len(examples)
    return estimate_pattern_vectors(torch.cat([examples, controls]), positive_mask[:, None])[0]


def _estimate_multi_cav(examples: Tensor, _controls: Tensor) -> Tensor:
    """Return the minimizer of the IID paper's equation 20, which is the mean."""
    return normalize(examples.mean(0), dim=0)


CAV_ESTIMATORS: dict[str, CavEstimator] = {
    "filter": _estimate_filter_cav,
    "pattern": _estimate_pattern_cav,
    "multi": _estimate_multi_cav,
}


def compute_class_gradients(
    runner: ModelRunner, samples: CachedSamples, class_samples: ClassSamples, layer: Layer
) -> Tensor:
    """Return each entry's logit gradient for a shift of all positions, (entry_count, channels)."""
    if not runner.has_gradients(layer):
        raise ModelError(
            "TCAV needs gradients, and this model has none. Pass its float32 form, or use RCAV, "
            "which takes no `examples`."
        )
    gradients = []
    for entries in torch.arange(len(class_samples.sample_indices)).split(runner.batch_size):
        shifts = torch.zeros(len(entries), layer.channel_count, device=runner.device)
        with torch.enable_grad():
            interventions = {layer.name: partial(_add_shifts, shifts.requires_grad_())}
            result = runner.run_cached(
                samples, class_samples.sample_indices[entries], interventions
            )
            logits = result.logits.cpu().gather(1, class_samples.class_indices[entries, None])
            gradients.append(torch.autograd.grad(logits.sum(), shifts)[0].cpu())
    return torch.cat(gradients)


def run_tcav(
    runner: ModelRunner,
    samples: CachedSamples,
    class_samples: ClassSamples,
    layer: Layer,
    example_sets: Mapping[str, Tensor],
    estimate_cav: CavEstimator,
    classes: Classes,
    rng: torch.Generator,
    config: InterpretabilityConfig,
) -> Influence:
    """Test each named set of pooled features against control sets from `samples`."""
    gradients = normalize(compute_class_gradients(runner, samples, class_samples, layer), dim=1)
    # Null sets replace the examples, so like those they share no image with the controls.
    control_features, null_features = samples.compute_pooled_activations(layer).tensor_split(2)

    def sample_set(features: Tensor, size: int) -> Tensor:
        return features[
            torch.randperm(len(features), generator=rng)[: min(size, len(features) // 2)]
        ]

    control_sets = [
        sample_set(control_features, config.control_set_size)
        for _ in range(config.control_set_count)
    ]

    def measure_alignment(examples: Tensor) -> tuple[Tensor, Tensor]:
        cavs = torch.stack([estimate_cav(examples, controls) for controls in control_sets])
        cosines = cavs @ gradients.T
        scores, effects = map(class_samples.average_by_class, (cosines > 0, cosines))
        return scores.mean(0), effects.mean(0)

    null_count = compute_null_count(len(example_sets), config)
    null_effects_by_size = {
        size: torch.stack(
            [measure_alignment(sample_set(null_features, size))[1] for _ in range(null_count)]
        )
        for size in sorted({*map(len, example_sets.values())})
    }
    responses: list[Response] = []
    for name, examples in example_sets.items():
        scores, effects = measure_alignment(examples)
        null_effects = null_effects_by_size[len(examples)]
        center = torch.cat([effects[None], null_effects]).mean(0)
        p_values = compute_p_values(effects - center, null_effects - center, len(example_sets))
        statistics = scores, effects, p_values
        responses += build_responses(name, layer.name, class_samples, classes, statistics)
    return Influence(responses=tuple(responses))


def _add_shifts(shifts: Tensor, activations: Tensor) -> Tensor:
    return (activations.movedim(0, -2) + shifts).movedim(-2, 0)
