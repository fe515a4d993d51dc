"""Settings of suspect detection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DetectionConfig:
    """The terms of the suspect score, and the thresholds of template matching.

    A concept's weight is its separation, times a repetition factor in [1, 2], a class-detector
    factor and an effect factor. Its score is `weight**2 / (half_score_weight**2 + weight**2)`.

    Attributes:
        screened_concept_count: Concepts, by separation, whose weight is computed.
        max_suspect_count: Suspects that are kept.
        analyzed_image_count: Top images on which repetition and effects are measured.
        top_image_count: Image keys that are saved per suspect.
        half_score_weight: The weight that gets a score of 0.5.
        chance_peak_z_score: Median correlation peak at which the repetition factor leaves 1. It
            reaches 2 at twice that.
        class_detector_penalty: Reduction for a last-layer concept that coincides with a class.
        class_detector_depth_exponent: Confines that penalty to the last layers.
        min_effect_factor: The effect factor of a concept that changes no prediction.
        effect_gain: Its increase per unit of total variation distance, up to 1.
        min_member_auroc: AUROC on the examples above which a learned concept joins their suspect.
        max_affected_class_count: Classes that are listed in each direction.
        min_affected_class_fraction: Their smallest logit change, relative to the largest.
        template_sizes: Images per template in each round. Few at first, while they are a mixture.
        template_beam_width: Starting points that survive a round.
        min_template_separation: Separation of a template's scores that counts as a mark.
        min_detector_separation: Separation from which a detector keeps its own threshold.
        refit_auroc_threshold: AUROC below which a mark gets a newly fitted detector.
        max_template_count: Marks that are looked for.
        max_template_example_count: Images on which such a detector is fitted.
        min_recommended_score: The score from which a suspect is recommended.
        min_subject_contrast: Below this, the images have no background suspect.
        background_pair_count: Swaps on which the background is scored.
        half_score_follow_rate: A background scores 0.5 if this fraction of the swaps take the
            class of their new setting.
        degradation_pair_count: Pairs on which a degradation is scored.
        half_score_change_rate: It scores 0.5 if it changes this fraction of the predictions.
        max_listed_class_count: Classes for which a suspect's share is saved.
    """

    screened_concept_count: int = 48
    max_suspect_count: int = 10
    analyzed_image_count: int = 12
    top_image_count: int = 10
    half_score_weight: float = 2
    chance_peak_z_score: float = 6
    class_detector_penalty: float = 0.7
    class_detector_depth_exponent: float = 4
    min_effect_factor: float = 0.5
    effect_gain: float = 10
    min_member_auroc: float = 0.95
    max_affected_class_count: int = 3
    min_affected_class_fraction: float = 0.2
    template_sizes: tuple[int, ...] = (6, 6, 12)
    template_beam_width: int = 64
    min_template_separation: float = 2.2
    min_detector_separation: float = 1.2
    refit_auroc_threshold: float = 0.995
    max_template_count: int = 3
    max_template_example_count: int = 40
    min_recommended_score: float = 0.5
    min_subject_contrast: float = 0.7
    background_pair_count: int = 96
    half_score_follow_rate: float = 0.3
    degradation_pair_count: int = 64
    half_score_change_rate: float = 0.06
    max_listed_class_count: int = 10


DEFAULT_DETECTION_CONFIG = DetectionConfig()
