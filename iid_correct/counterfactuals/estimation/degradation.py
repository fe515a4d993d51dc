"""Identification of the perturbations that explain a set of images, by their pixel statistics."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from iid_correct.concepts.thresholds import find_bimodal_thresholds
from iid_correct.counterfactuals.base import PairGenerator
from iid_correct.counterfactuals.perturbation import (
    BUILTIN_PERTURBATIONS,
    GAIN_BOUNDS,
    STEP_NAMES,
    PerturbationGenerator,
    parse_builtin_specification,
)
from iid_correct.numerics.image_statistics import MIN_SIDE, compute_image_statistics
from iid_correct.numerics.logistic import fit_logistic_detectors
from iid_correct.numerics.radial_profiles import compute_shading_profile, compute_spectrum_profile
from iid_correct.numerics.statistics import compute_auroc, create_rng

TYPICAL_FRACTION = 0.7  # of the references, which profiles are fitted against


@dataclass(frozen=True)
class DegradationConfig:
    """Thresholds of identification. A distance is a sum of squared, standardized differences.

    Attributes:
        reference_count: Images on which each candidate is tried.
        detector_pair_count: Pairs on which the detector of degraded images is fitted.
        detector_round_count: Its fits.
        min_detector_auroc: Below this on its pairs, it detects nothing.
        max_step_count: Perturbations in a mixture.
        min_step_gain: The distance that each must explain.
        min_explained_fraction: The fraction of the distance that the mixture must explain.
        min_separation: The bimodality of a statistic from which its outliers are examined.
        max_candidate_count: Sets of outliers that are examined.
    """

    reference_count: int = 12
    detector_pair_count: int = 64
    detector_round_count: int = 3
    min_detector_auroc: float = 0.85
    max_step_count: int = 3
    min_step_gain: float = 3.0
    min_explained_fraction: float = 0.55
    min_separation: float = 1.0
    max_candidate_count: int = 3


DEFAULT_DEGRADATION_CONFIG = DegradationConfig()


def identify_degradation(
    pixels: Tensor, references: Tensor, config: DegradationConfig = DEFAULT_DEGRADATION_CONFIG
) -> PerturbationGenerator | None:
    """Return the mixture that gives `references` the statistics of `pixels`, if there is one."""
    if min(pixels.shape[2:]) < MIN_SIDE or min(len(pixels), len(references)) < 2:
        return None
    observed, baseline = map(compute_image_statistics, (pixels, references))
    scale = (_compute_spread(observed) + _compute_spread(baseline)) / 2 + 0.01
    # The most typical references, which leaves out any that are degraded themselves.
    deviations = ((baseline - baseline.median(0).values) / scale).norm(dim=1)
    indices = deviations.argsort(stable=True)[: config.reference_count]

    def measure_distance(statistics: Tensor) -> float:
        return float(((observed.median(0).values - statistics.mean(0)) / scale).square().sum())

    @cache
    def compute_distance(specification: str) -> float:
        perturbed = perturb_images(parse_builtin_specification(specification), references[indices])
        return measure_distance(compute_image_statistics(perturbed))

    def search_mixture(options: list[tuple[str, str]]) -> PerturbationGenerator | None:
        steps: dict[str, str] = {}
        distance = initial_distance = measure_distance(baseline[indices])
        while distance > config.min_step_gain and len(steps) < config.max_step_count:
            candidates = [steps | {name: value} for name, value in options]
            distances = [compute_distance(_format_mixture(candidate)) for candidate in candidates]
            if distance - min(distances) < max(config.min_step_gain, distance / 4):
                break
            distance, steps = min(distances), candidates[distances.index(min(distances))]
        is_explained = steps and distance <= (1 - config.min_explained_fraction) * initial_distance
        return parse_builtin_specification(_format_mixture(steps)) if is_explained else None

    named = [
        (name, f"{strength:g}")
        for name, builtin in BUILTIN_PERTURBATIONS.items()
        for strength in builtin.strengths
    ]
    # Profiles can also fit differences in content, so they are tried only if nothing else fits.
    typical = references[deviations <= deviations.quantile(TYPICAL_FRACTION)]
    return search_mixture(named) or search_mixture(named + _fit_profiles(pixels, typical))


def find_outlier_sets(
    statistics: Tensor, config: DegradationConfig = DEFAULT_DEGRADATION_CONFIG
) -> list[Tensor]:
    """Return mostly disjoint masks of the images that one statistic separates from the rest."""
    scores = torch.cat([statistics, -statistics], 1)
    separations, thresholds = find_bimodal_thresholds(scores)
    masks: list[Tensor] = []
    for index in separations.argsort(descending=True, stable=True).tolist():
        mask = scores[:, index] > thresholds[index]
        is_new = all(2 * other[mask].sum() < mask.sum() for other in masks)
        if (
            separations[index] >= config.min_separation
            and 1 < mask.sum() <= len(mask) / 2
            and is_new
        ):
            masks.append(mask)
    return masks[: config.max_candidate_count]


def find_degraded_images(
    generator: PairGenerator,
    pixels: Tensor,
    examples: Tensor | None = None,
    config: DegradationConfig = DEFAULT_DEGRADATION_CONFIG,
) -> Tensor:
    """Return which of `pixels` have the statistics of `generator`'s images, or of `examples`.

    Some references are degraded already, so each fit leaves out those that the last one detects,
    and the first leaves out the half that lies furthest along the mean change.
    If the statistics cannot tell the generator's images from their references, none is returned.
    """
    if min(pixels.shape[2:]) < MIN_SIDE:
        return torch.zeros(len(pixels), dtype=torch.bool)
    statistics = compute_image_statistics(pixels)
    generated = compute_image_statistics(
        perturb_images(generator, pixels[: config.detector_pair_count])
    )
    scale = torch.cat([generated, statistics]).std(0) + 1e-6
    generated, statistics = generated / scale, statistics / scale
    real = generated[:0] if examples is None else compute_image_statistics(examples) / scale
    projections = statistics @ (generated - statistics[: len(generated)]).mean(0)
    is_degraded = projections > projections[: len(generated)].median()
    for _ in range(config.detector_round_count):
        is_clean = ~is_degraded[: len(generated)]
        if not is_clean.any():
            break
        positives, negatives = generated[is_clean], statistics[: len(generated)][is_clean]
        positives = torch.cat([positives, real])
        targets = (torch.arange(len(positives) + len(negatives)) < len(positives)).float()[:, None]
        filters, biases = fit_logistic_detectors(torch.cat([positives, negatives]), targets)
        is_degraded = (statistics @ filters - biases)[:, 0] > 0
        auroc = float(compute_auroc(positives @ filters, negatives @ filters))
    return is_degraded & (auroc >= config.min_detector_auroc)


def perturb_images(generator: PairGenerator, pixels: Tensor) -> Tensor:
    """Return a counterfactual of each image, the same on every call."""
    rng = create_rng(0)
    return torch.stack([generator.generate_counterfactual(image, rng) for image in pixels])


def _format_mixture(steps: dict[str, str]) -> str:
    return "+".join(f"{name}:{steps[name]}" for name in STEP_NAMES if name in steps)


def _compute_spread(statistics: Tensor) -> Tensor:
    """Return an estimate of each column's standard deviation that outliers do not affect."""
    return statistics.quantile(torch.tensor([0.16, 0.84]), dim=0).diff(dim=0)[0] / 2


def _fit_profiles(pixels: Tensor, references: Tensor) -> list[tuple[str, str]]:
    """Return the gains that give `references` the shading and the spectrum of `pixels`."""
    steps = []
    for name, compute in (
        ("shading", compute_shading_profile),
        ("spectrum", compute_spectrum_profile),
    ):
        ratios = (compute(pixels) + 1e-6) / (compute(references) + 1e-6)
        # Content changes the overall level, and a lens leaves the center as it is.
        gains = (ratios / ratios[: 4 if name == "shading" else 1].mean()).clamp(*GAIN_BOUNDS)
        steps.append((name, ",".join(f"{gain:.2f}" for gain in gains.tolist())))
    return steps
