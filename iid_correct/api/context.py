"""A model with a cached sample of its images, which most calls start from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.collection import collect_activations
from iid_correct.activations.config import DEFAULT_CACHE_CONFIG
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.model import create_runner
from iid_correct.concepts.scoring import ConceptScores, score_concepts
from iid_correct.correction.correction import Correction
from iid_correct.data.classes import Classes
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, ImageSource, open_images
from iid_correct.errors import DataError, ParameterError
from iid_correct.fitting.config import DEFAULT_FITTING_CONFIG
from iid_correct.fitting.fitter import CorrectionFitter
from iid_correct.models.device import DeviceInput
from iid_correct.numerics.statistics import create_rng
from iid_correct.progress import log_notice

FIT_MODES = ("auto", "paper")


@dataclass(frozen=True)
class LearningContext:
    """The model, the source of the images, and a random sample of them with its activations."""

    runner: ModelRunner
    loader: ImageLoader
    samples: CachedSamples
    seed: int

    @classmethod
    def from_layers(
        cls, runner: ModelRunner, loader: ImageLoader, layers: Sequence[Layer], seed: int
    ) -> Self:
        """Cache `layers`. Raises DataError if the source has too few images."""
        source, config = loader.source, DEFAULT_CACHE_CONFIG
        if len(source) < config.min_image_count:
            raise DataError(
                f"{source.origin} has only {len(source)} images. Pass {config.min_image_count} or "
                "more; a few hundred work best."
            )
        return cls(runner, loader, collect_activations(runner, loader, layers, config, seed), seed)

    @classmethod
    def from_correction(
        cls,
        correction: Correction,
        model: nn.Module,
        images: ImagesInput,
        device: DeviceInput,
        seed: int,
    ) -> Self:
        """Cache the layers of an earlier `learn`."""
        loader = ImageLoader(open_images(images), correction.preprocessing)
        runner = create_runner(correction, model, device)
        names = [*correction.layers, *(concepts.layer for concepts in correction.concepts)]
        return cls.from_layers(runner, loader, [runner.layers[name] for name in names], seed)

    def score_concepts(self, correction: Correction) -> list[ConceptScores]:
        """Score every concept, indexed by id. The suspects keep their saved thresholds."""
        results = score_concepts(self.samples, correction.concepts)
        for suspect in correction.suspects:
            results[suspect.id] = replace(results[suspect.id], threshold=suspect.threshold)
        return results

    def create_rng(self) -> torch.Generator:
        """Return a new generator, so that a stage's result does not depend on earlier stages."""
        return create_rng(self.seed)

    def match_labels(
        self,
        classes: Classes,
        source: ImageSource | None = None,
        samples: CachedSamples | None = None,
        *,
        log_failure: bool = False,
    ) -> Tensor | None:
        """Return class indices, by default the learning images', if all labels match a class."""
        source, metadata = source or self.loader.source, (samples or self.samples).metadata
        labels = source.labels or [sample.label for sample in metadata]
        if not any(labels):
            return None
        try:
            indices = torch.tensor(classes.match_labels(labels, source.origin))
        except DataError as error:
            if log_failure:
                log_notice(f"Continuing without labels. {error}")
            return None
        return indices[[sample.source_index for sample in metadata]] if source.labels else indices

    def has_informative_labels(self, labels: Tensor) -> bool:
        """Return whether the model makes enough errors for `labels` to judge a correction."""
        error_rate = (self.samples.logits.argmax(1) != labels).float().mean()
        return bool(error_rate >= DEFAULT_FITTING_CONFIG.min_error_rate)

    def form_groups(self, labels: Tensor, positive_mask: Tensor) -> Tensor:
        """Return each sample's group: from the manifest if it has them, else class and presence."""
        if not any(names := self.loader.source.groups or ()):
            return 2 * labels + positive_mask
        index_by_name = {name: index for index, name in enumerate(dict.fromkeys(names))}
        indices = [index_by_name[names[sample.source_index]] for sample in self.samples.metadata]
        return labels * len(index_by_name) + torch.tensor(indices)

    def create_fitter(
        self, correction: Correction, labels: Tensor | None, fit: str, force: bool
    ) -> CorrectionFitter:
        """Return a fitter for the correction's candidate layers."""
        layers = [] if fit == "paper" else [self.runner.layers[name] for name in correction.layers]
        return CorrectionFitter(self.runner, self.samples, layers, self.create_rng(), labels, force)


def validate_fit_options(fit: str, seed: int) -> None:
    """Raise ParameterError before any slow work."""
    if fit not in FIT_MODES:
        raise ParameterError(f"`fit` must be one of {', '.join(FIT_MODES)}, got '{fit}'.")
    if not 0 <= seed < 2**63:
        raise ParameterError(f"`seed` must be in [0, 2**63), got {seed}.")
