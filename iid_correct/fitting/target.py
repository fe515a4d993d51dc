"""One shortcut to suppress."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from iid_correct.concepts.scoring import ConceptScores
from iid_correct.counterfactuals.background import BackgroundSwapper
from iid_correct.counterfactuals.base import PairGenerator
from iid_correct.detection.effects import Positives


@dataclass(frozen=True)
class Target:
    """A shortcut, defined by a pair generator, by concepts, or by both.

    Attributes:
        positives: Images that contain it.
        positive_mask: The learning samples that may contain it.
        generator: Adds it to an image.
        concepts: The concepts that detect it, best first.
        is_degradation: Whether `generator` changes the whole image.
        swapper: For a background, exchanges it between images.
        groups: For a fit on class labels, each sample's group index.
        example_labels: The class indices of `positives`, if their accuracy must rise.
    """

    positives: Positives
    positive_mask: Tensor
    generator: PairGenerator | None = None
    concepts: Sequence[ConceptScores] = ()
    is_degradation: bool = False
    swapper: BackgroundSwapper | None = None
    groups: Tensor | None = None
    example_labels: Tensor | None = None

    @property
    def is_guarded(self) -> bool:
        """Whether some images lack it, and so must keep their predictions."""
        return self.swapper is None and self.groups is None

    @property
    def pair_kind(self) -> str:
        """The description that is saved in `Evaluation.pairs`."""
        if self.is_guarded:
            return self.generator.kind if self.generator else "none"
        return "swapped backgrounds" if self.swapper else "class labels"

    def __post_init__(self) -> None:
        if self.generator is None and not self.concepts:
            raise ValueError("A target needs a generator or at least one concept.")
