"""The images on which each class's sensitivity is measured."""

from dataclasses import dataclass

import torch
from torch import Tensor

from iid_correct.errors import DataError
from iid_correct.interpretability.config import InterpretabilityConfig


@dataclass(frozen=True)
class ClassSamples:
    """Entry `i` measures the response of class `class_indices[i]` on sample `sample_indices[i]`."""

    sample_indices: Tensor
    class_indices: Tensor

    @property
    def unique_classes(self) -> list[int]:
        """The tested classes, in ascending order."""
        return sorted({*self.class_indices.tolist()})

    def average_by_class(self, values: Tensor) -> Tensor:
        """Map (..., entry_count) to (..., len(unique_classes))."""
        membership = (self.class_indices[:, None] == torch.tensor(self.unique_classes)).float()
        return values.float() @ membership / membership.sum(0)


def select_frequent_classes(labels: Tensor, config: InterpretabilityConfig) -> ClassSamples:
    """Test each of the most frequent classes on its own images."""
    counts = labels.bincount()
    classes = counts.argsort(descending=True, stable=True)[: config.max_class_count]
    classes = classes[counts[classes] >= config.min_images_per_class]
    if not len(classes):
        raise DataError(
            f"No class has {config.min_images_per_class} images. Pass more images of the classes "
            "to test, or name classes with `targets`."
        )
    indices = [(labels == index).nonzero()[: config.max_images_per_class, 0] for index in classes]
    return ClassSamples(torch.cat(indices), labels[torch.cat(indices)])


def select_named_classes(
    class_indices: list[int], sample_count: int, config: InterpretabilityConfig
) -> ClassSamples:
    """Test each class on the same images, whatever their labels."""
    sample_indices = torch.arange(min(sample_count, config.max_images_per_class))
    pairs = torch.cartesian_prod(torch.tensor(class_indices).unique(), sample_indices)
    return ClassSamples(pairs[:, 1], pairs[:, 0])
