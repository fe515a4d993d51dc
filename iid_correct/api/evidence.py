"""Examples, overlays and perturbations, with which the user identifies a shortcut."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from PIL import Image
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.collection import collect_activations, collect_from_pixels
from iid_correct.api.context import LearningContext
from iid_correct.concepts.scoring import ConceptScores
from iid_correct.correction.correction import Correction
from iid_correct.correction.schema import SuspectSource
from iid_correct.counterfactuals.dataset import MIN_NEGATIVE_COUNT
from iid_correct.counterfactuals.estimation.inference import estimate_artifact
from iid_correct.counterfactuals.estimation.registration import compute_match_scores
from iid_correct.counterfactuals.overlay import OverlayGenerator, create_overlay_generator
from iid_correct.counterfactuals.perturbation import (
    PerturbationGenerator,
    PerturbationInput,
    is_builtin_specification,
    open_perturbations,
    parse_builtin_specification,
)
from iid_correct.data.compositing import (
    OverlayInput,
    composite_pixels,
    open_overlay,
    premultiply_alpha,
)
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, ImageSource, open_images
from iid_correct.detection.effects import Positives
from iid_correct.errors import DataError, ParameterError
from iid_correct.fitting.fitter import FitResult
from iid_correct.fitting.target import Target

MIN_EXAMPLE_COUNT, MAX_EXAMPLE_COUNT = 10, 40
OVERLAY_EXAMPLE_COUNT = 24
# Match scores are about 0 without the overlay, and 0.5 to 1 with it.
MIN_OVERLAY_MATCH = 0.25
COMMON_OVERLAY_FRACTION = 0.4


@dataclass(frozen=True)
class Evidence:
    """The opened `examples`, `overlay`, `perturbation` and `counterexamples` arguments."""

    examples: ImageSource | None = None
    overlay: Image.Image | None = None
    perturbations: Sequence[PerturbationGenerator] = ()
    counterexamples: ImageSource | None = None
    _overlay_scores: dict[int, Tensor] = field(default_factory=dict)  # by id of the context

    @property
    def is_empty(self) -> bool:
        """Whether nothing identifies a shortcut."""
        return not (self.list_sources() or self.perturbations)

    def list_sources(self) -> list[SuspectSource]:
        """Return the kinds of evidence that `collect_examples` accepts."""
        values: dict[SuspectSource, object] = {"examples": self.examples, "overlay": self.overlay}
        return [source for source, value in values.items() if value is not None]

    def get_perturbation(self, specification: str) -> PerturbationGenerator:
        """Return a saved suspect's generator. A saved name never imports code."""
        if is_builtin_specification(specification):
            return parse_builtin_specification(specification)
        if generator := next((g for g in self.perturbations if g.kind == specification), None):
            return generator
        raise ParameterError(
            f"That concept was found from the function {specification}. Pass the same "
            "`perturbation` again."
        )

    def collect_examples(self, source: SuspectSource, context: LearningContext) -> CachedSamples:
        """Cache images with the artifact: the user's, or learning images under the overlay."""
        if source == "examples" and self.examples:
            return collect_small_source(self.examples, context)
        if source == "overlay" and self.overlay:
            is_marked = self.find_common_overlay(context)
            indices = (
                context.samples.all_indices if is_marked is None else (~is_marked).nonzero()[:, 0]
            )
            pixels = self._composite_overlay(context, indices)[0]
            return collect_from_pixels(
                context.runner, pixels, context.samples, indices[: len(pixels)]
            )
        raise ParameterError(
            f"That concept was found from `{source}`. Pass the same {source} again."
        )

    def find_common_overlay(self, context: LearningContext) -> Tensor | None:
        """Return the samples that contain the overlay, if too many do to serve as negatives."""
        if id(context) not in self._overlay_scores:
            stamped, rgba = self._composite_overlay(context, context.samples.all_indices)
            scores = compute_match_scores(context.samples.pixels, stamped, rgba[0, -1], False)
            self._overlay_scores[id(context)] = scores
        is_marked = self._overlay_scores[id(context)] > MIN_OVERLAY_MATCH
        if (~is_marked).sum() < MIN_NEGATIVE_COUNT:
            raise DataError(
                f"All but {int((~is_marked).sum())} of the learning images contain `overlay`. Add "
                "images without it, so that the correction can be fitted and validated."
            )
        return is_marked if is_marked.float().mean() >= COMMON_OVERLAY_FRACTION else None

    def create_target(
        self,
        source: SuspectSource,
        context: LearningContext,
        concepts: Sequence[ConceptScores],
        examples: CachedSamples,
    ) -> Target:
        """Return the target for the result of `collect_examples`."""
        positives = Positives(examples, examples.all_indices)
        if source != "overlay":
            return create_target(context, concepts, positives)
        if (is_marked := self.find_common_overlay(context)) is None:
            is_marked = create_target(context, concepts, positives).positive_mask
        return Target(positives, is_marked, self._create_generator(context), concepts)

    def _composite_overlay(
        self, context: LearningContext, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the first of `indices` under the overlay, and its RGBA for each."""
        rgba = torch.stack([t.rgba for t in self._create_generator(context).templates])[
            : len(indices)
        ]
        if not rgba[:, -1].any():
            raise DataError(
                "The model's center crop removes the whole overlay. Pass `size` to resize "
                "without a crop, if that is how the model is served."
            )
        pixels = context.samples.pixels[indices[: len(rgba)]].float()
        return composite_pixels(pixels, premultiply_alpha(rgba)), rgba

    def _create_generator(self, context: LearningContext) -> OverlayGenerator:
        assert self.overlay
        sizes = [sample.size for sample in context.samples.metadata[:OVERLAY_EXAMPLE_COUNT]]
        return create_overlay_generator(self.overlay, sizes, context.runner.preprocessing)


def open_evidence(
    examples: ImagesInput | None,
    overlay: OverlayInput | None,
    perturbation: PerturbationInput | None = None,
    counterexamples: ImagesInput | None = None,
) -> Evidence:
    """Open and validate the arguments."""
    if examples is None and counterexamples is not None:
        raise ParameterError("`counterexamples` are contrasted with `examples`. Pass both.")
    source = None if examples is None else open_images(examples)
    if source and len(source) < MIN_EXAMPLE_COUNT:
        raise DataError(
            f"{source.origin} has only {len(source)} images. `examples` needs {MIN_EXAMPLE_COUNT} "
            "or more that contain the artifact."
        )
    contrast = None if counterexamples is None else open_images(counterexamples)
    if contrast and len(contrast) < MIN_EXAMPLE_COUNT:
        raise DataError(
            f"{contrast.origin} has only {len(contrast)} images. `counterexamples` needs "
            f"{MIN_EXAMPLE_COUNT} or more that lack the artifact."
        )
    overlay_image = None if overlay is None else open_overlay(overlay)
    return Evidence(source, overlay_image, open_perturbations(perturbation), contrast)


def collect_small_source(source: ImageSource, context: LearningContext) -> CachedSamples:
    """Cache examples or counterexamples at the layers of the learning images."""
    runner, cache = context.runner, context.samples.cache
    config = replace(
        cache.config, min_image_count=MIN_EXAMPLE_COUNT, max_image_count=MAX_EXAMPLE_COUNT
    )
    loader = ImageLoader(source, runner.preprocessing)
    return collect_activations(runner, loader, [*cache.layers.values()], config)


def create_target(
    context: LearningContext, concepts: Sequence[ConceptScores], positives: Positives | None = None
) -> Target:
    """Estimate the artifact in `positives`, by default the first concept's top learning images."""
    runner, samples = context.runner, context.samples
    positives = positives or Positives(
        samples, concepts[0].get_top_positive_indices(MAX_EXAMPLE_COUNT)
    )
    estimate = estimate_artifact(runner, samples, concepts[0], positives, context.create_rng())
    return Target(positives, estimate.positive_mask, estimate.generator, concepts)


def apply_fit(correction: Correction, targets: Sequence[Target], result: FitResult) -> Correction:
    """Return a copy of `correction` that suppresses exactly `targets`."""
    return replace(
        correction,
        suppressed=tuple(target.concepts[0].concept_id for target in targets),
        operators=result.operators,
        monitor=result.monitor,
        evaluation=result.evaluation,
        rejection=None,
        artifacts={
            target.concepts[0].concept_id: generator.templates[0].render_image(
                correction.preprocessing
            )
            for target in targets
            if isinstance(generator := target.generator, OverlayGenerator)
            and generator.kind != "overlay"
            and not generator.kind.startswith("transplanted")
        },
    )


def describe_rejection(result: FitResult) -> str | None:
    """Return the message for a fit that must not be saved without `force`, or None."""
    if not result.evaluation.failures:
        return None
    reasons = " ".join(result.evaluation.failures)
    return f"The correction was rejected. {reasons} Pass other evidence, or `force` to keep it."
