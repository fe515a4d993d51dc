"""Settings of concept discovery and scoring."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConceptConfig:
    """Where concepts are learned, how many, and how they are thresholded.

    Attributes:
        layer_depths: Relative depths of the default layers. A mark is most distinct early, and
            object parts late.
        default_concept_count: Concepts per layer, unless the layer is too small.
        max_concepts_per_channel: Bounds the default on a narrow layer.
        min_patches_per_concept: Bounds the default on a small sample.
        max_patch_count: Positions that a learner receives.
        alignment_flops: Compute budget of one evaluation of the downstream model.
        max_alignment_image_count: Upper bound on the images in that evaluation.
        logit_scale: Logits per standard deviation, where a method learns no margin.
        min_positive_count: Smallest set of images that a threshold may separate.
        max_positive_fraction: Largest fraction of the images that it may separate.
        min_overlap_fraction: Fraction of one concept's top images that must be positives of
            another, for the two to detect the same thing.
        overlap_image_count: Number of top images in that test.
        confident_fraction: Fraction of the positives that are far enough from the threshold to
            serve as examples.
        example_start_count: Learned concepts per layer that initialize an example detector.
        example_refinement_count: Times that the examples' peak positions are selected again.
        example_whitening_patch_count: Positions from which its whitening is estimated.
        min_example_z_score: Significance of its AUROC, in standard deviations under the null.
    """

    layer_depths: tuple[float, ...] = (0.3, 0.5, 0.72, 1.0)
    default_concept_count: int = 64
    max_concepts_per_channel: int = 4
    min_patches_per_concept: int = 16
    max_patch_count: int = 49152
    alignment_flops: float = 6e9
    max_alignment_image_count: int = 64
    logit_scale: float = 3.0
    min_positive_count: int = 10
    max_positive_fraction: float = 0.7
    min_overlap_fraction: float = 0.7
    overlap_image_count: int = 12
    confident_fraction: float = 0.8
    example_start_count: int = 2
    example_refinement_count: int = 3
    example_whitening_patch_count: int = 16384
    min_example_z_score: float = 3.5


DEFAULT_CONCEPT_CONFIG = ConceptConfig()
