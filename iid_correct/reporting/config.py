"""Settings of the report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportConfig:
    """How much the report shows. Sizes are the longer side in pixels.

    Attributes:
        thumbnail_count: Top images per suspect.
        analyzed_image_count: Images per suspect on which predictions are compared.
        patch_count: Patches per row of the concept table.
        class_count: Classes per row of the concept table.
        comparison_thumbnail_count: Fixed images, and broken images, per pass.
        min_artifact_estimation_score: Score from which a suspect's artifact is estimated.
        min_artifact_overlap: The fraction of an artifact that must lie where its detector is
            positive, for it to be shown.
        pair_count: Generated pairs per background or degradation.
        subgroup_count: Rows of the comparison's table by class and concept.
        thumbnail_size: For a suspect's top images.
        patch_size: For its patches, and for its changed predictions.
        table_patch_size: For the concept table.
        comparison_thumbnail_size: For the comparison.
    """

    thumbnail_count: int = 6
    analyzed_image_count: int = 12
    patch_count: int = 4
    class_count: int = 5
    comparison_thumbnail_count: int = 24
    min_artifact_estimation_score: float = 0.5
    min_artifact_overlap: float = 0.25
    pair_count: int = 3
    subgroup_count: int = 12
    thumbnail_size: int = 288
    patch_size: int = 112
    table_patch_size: int = 64
    comparison_thumbnail_size: int = 160


DEFAULT_REPORT_CONFIG = ReportConfig()
