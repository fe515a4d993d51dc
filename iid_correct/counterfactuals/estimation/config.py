"""Settings of artifact estimation. Pixel values are in [0, 1]."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EstimationConfig:
    """The thresholds of each explanation of an artifact.

    Attributes:
        reference_count: Images without the artifact that estimates are contrasted with.
        positive_margin_factor: Images up to this multiple of the positives' count are not used as
            references, since those just below the threshold may contain the artifact.
        max_positive_fraction: Upper bound on the fraction that this excludes.
        min_explained_fraction: Fraction of the positives that an explanation must cover.
        max_unmatched_fraction: If more positives match no template, the detector's confident
            positives also count as containing the artifact.
        confident_quantile: The quantile of the matched images' scores that is confident.
        min_peak_z_score: Correlation peak of a match. Chance peaks stay below about 5.5.
        min_match_count: Images that must share a mark.
        registration_start_count: Images that are tried as the first reference.
        min_fixed_fraction: Fraction of zero offsets from which a mark has a fixed location.
        max_reference_match: If the references match this well, the mark is not distinctive.
        match_threshold_fraction: Position of the match threshold between the references and 1.
        min_gradient_magnitude: Weakest median gradient that is an edge of the mark.
        min_gradient_z_score: Agreement of the gradients' signs across the images.
        min_component_size: Smaller connected components of edges are noise.
        max_constant_std_ratio: A pixel that varies less, relative to the references, is covered.
        max_mark_area: Largest fraction of the image that a mark may cover.
        min_opaque_alpha: Estimated opacity from which a pixel is opaque.
        noise_floor: Opacities, and standard deviations, below this are 0.
        max_tint_transmittance: A tint that keeps more of the channel ranges is undetectable.
        tint_quantile: Quantile of the images' extremes, robust to images without the tint.
        tint_tolerance: How far a tinted image may exceed the range that the tint leaves.
        max_cutout_area: A larger detector region is not a local artifact.
        min_stroke_alpha: Fainter strokes are texture of the scene.
        min_stroke_score_ratio: Strokes are preferred to whole regions if they raise the detector's
            score by this fraction as much.
    """

    reference_count: int = 32
    positive_margin_factor: float = 1.25
    max_positive_fraction: float = 0.75
    min_explained_fraction: float = 0.75
    max_unmatched_fraction: float = 0.05
    confident_quantile: float = 0.25
    min_peak_z_score: float = 6.5
    min_match_count: int = 6
    registration_start_count: int = 8
    min_fixed_fraction: float = 0.8
    max_reference_match: float = 0.6
    match_threshold_fraction: float = 0.3
    min_gradient_magnitude: float = 0.025
    min_gradient_z_score: float = 2.5
    min_component_size: int = 8
    max_constant_std_ratio: float = 0.45
    max_mark_area: float = 0.6
    min_opaque_alpha: float = 0.85
    noise_floor: float = 0.02
    max_tint_transmittance: float = 0.92
    tint_quantile: float = 0.3
    tint_tolerance: float = 0.04
    max_cutout_area: float = 0.5
    min_stroke_alpha: float = 0.1
    min_stroke_score_ratio: float = 0.5


DEFAULT_ESTIMATION_CONFIG = EstimationConfig()
