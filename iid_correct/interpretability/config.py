"""Settings of the influence tests and of concept naming."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InterpretabilityConfig:
    """Sample sizes and thresholds.

    Attributes:
        min_images_per_class: Smallest class that is tested.
        max_images_per_class: Images on which each class is tested.
        max_class_count: Classes that are tested, most frequent first.
        min_null_count: Lower bound on the random directions of a significance test.
        null_patch_count: Patches from which RCAV estimates a random direction.
        rcav_batch_element_count: Activation elements per batch. Late layers allow large batches.
        min_tcav_example_count: Smallest set of examples of a concept.
        control_set_count: TCAV's control sets.
        control_set_size: Images in each.
        min_naming_iou: IoU from which a detector gets a name, as in Network Dissection.
        naming_position_count: Positions that are sampled from each half of the images.
    """

    min_images_per_class: int = 5
    max_images_per_class: int = 20
    max_class_count: int = 10
    min_null_count: int = 100
    null_patch_count: int = 5000
    rcav_batch_element_count: int = 1_000_000
    min_tcav_example_count: int = 5
    control_set_count: int = 10
    control_set_size: int = 30
    min_naming_iou: float = 0.04
    naming_position_count: int = 40_000


DEFAULT_INTERPRETABILITY_CONFIG = InterpretabilityConfig()
