"""The JSON header of `directions.safetensors`. Field names are part of the file format."""

from typing import Literal, Self

from pydantic import Field, model_validator

from iid_correct.activations.layout import Layout
from iid_correct.concepts.concepts import Pooling
from iid_correct.data.classes import Classes
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.models.fingerprint import TensorSketch
from iid_correct.utils.records import Record

FORMAT_VERSION = 2
# Over all filters. 4,096 concepts at each of four wide layers need half of it.
MAX_PARAMETER_COUNT = 1 << 26

SuspectSource = Literal["images", "examples", "overlay", "perturbation", "labels"]
SuspectKind = Literal["mark", "text", "background", "degradation", "other"]
FitMethod = Literal["refined", "paper"]
Metric = Literal["changed", "accuracy", "weakest group", "example accuracy"]


class Suspect(Record):
    """A suspected shortcut.

    Attributes:
        id: The concept that detects it best.
        layer: That concept's layer.
        score: The ranking key, in [0, 1]. It is not a probability.
        members: The other concepts, of any layer, that belong to it.
        threshold: The image score above which an image is positive.
        share: The fraction of the learning images that are positive.
        towards: Indices of the classes whose logits it raises, largest effect first.
        away: Indices of the classes whose logits it lowers.
        image_keys: Hashes of its top images' names.
        source: The input that it was found from.
        kind: What it looks like.
        recommended: Whether the evidence is strong enough to propose suppressing it.
        class_shares: `share` within each of the classes that have the most positives, by label or
            else by prediction.
        perturbation: The specification that reproduces a degradation.
        changed: The fraction of the predictions that change when it is added to an image.
    """

    id: int = Field(ge=0)
    layer: str
    score: float = Field(ge=0, le=1)
    members: tuple[int, ...]
    threshold: float
    share: float = Field(ge=0, le=1)
    towards: tuple[int, ...]
    away: tuple[int, ...]
    image_keys: tuple[str, ...]
    source: SuspectSource = "images"
    kind: SuspectKind = "other"
    recommended: bool = False
    class_shares: dict[int, float] = Field(default_factory=dict)
    perturbation: str | None = None
    changed: float | None = Field(default=None, ge=0, le=1)


class Measurement(Record):
    """A proportion on images outside the fit, for the original and the corrected model.

    Attributes:
        metric: `changed` counts the predictions that the shortcut changes. The others are
            accuracies.
        origin: Whether the images are real, or generated pairs.
        images: Their number.
        before: The original model's value.
        after: The corrected model's value.
        before_interval: The 95% Clopper-Pearson interval of `before`.
        after_interval: That of `after`.
    """

    metric: Metric
    origin: Literal["real", "generated"]
    images: int = Field(gt=0)
    before: float
    after: float
    before_interval: tuple[float, float]
    after_interval: tuple[float, float]


class Evaluation(Record):
    """A correction's results on images outside its fit.

    Attributes:
        method: Whether the operators were trained, or are the paper's single unit.
        pairs: The kind of each suppressed concept's pair generator.
        restored: The fraction of the pairs' divergence that is removed.
        cost: The estimated fraction that it adds to the model's latency.
        unflagged: The number of validation images without the artifact.
        changed: The fraction of their predictions that change.
        changed_unguarded: That fraction before the biases were calibrated.
        flagged_changed: The fraction that change among the learning images with the artifact.
        flagged_accuracy: The accuracy on those, before and after, if they have labels.
        restored_interval: The 95% bootstrap interval of `restored`.
        measurements: The size of the shortcut before and after the correction.
        class_changes: For a correction that acts on every image, the fraction of each predicted
            class's learning images that change.
        failures: The reasons for which it is not saved without `force`.
    """

    method: FitMethod
    pairs: tuple[str, ...]
    restored: float | None
    cost: float = Field(ge=0)
    unflagged: int = Field(ge=0)
    changed: float = Field(ge=0, le=1)
    changed_unguarded: float = Field(ge=0, le=1)
    flagged_changed: float | None = None
    flagged_accuracy: tuple[float, float] | None = None
    restored_interval: tuple[float, float] | None = None
    measurements: tuple[Measurement, ...] = ()
    class_changes: dict[int, float] = Field(default_factory=dict)
    failures: tuple[str, ...] = ()


class ConceptName(Record):
    """The annotation that a concept detects, and its IoU on held-out images."""

    text: str
    iou: float = Field(ge=0, le=1)


class TensorEntry(Record):
    """The dimensions of `count` detectors and directions at a layer."""

    layer: str
    channels: int = Field(gt=0, le=1 << 16)
    count: int = Field(gt=0, le=1 << 16)

    @property
    def tensor_shapes(self) -> list[list[int]]:
        """The shapes of the filters, the biases and the directions."""
        return [[self.channels, self.count], [self.count], [self.count, self.channels]]


class ConceptEntry(TensorEntry):
    """A layer's concepts, and how their logits become an image's score."""

    pooling: Pooling = "peak"


class OperatorEntry(TensorEntry):
    """An operator's dimensions and settings."""

    layout: Layout
    clamp: bool
    has_context: bool = False


class Header(Record):
    """Everything in the file but the tensors. The defaults give a format 1 file its meaning."""

    format_version: Literal[1, 2] = 2
    preprocessing: Preprocessing
    classes: Classes
    fingerprint: dict[str, TensorSketch]
    layers: tuple[str, ...]
    concepts: tuple[ConceptEntry, ...]
    suspects: tuple[Suspect, ...]
    suppressed: tuple[int, ...]
    operators: tuple[OperatorEntry, ...]
    evaluation: Evaluation | None
    names: dict[int, ConceptName]
    rejection: str | None = None

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        concept_ids, class_indices = [*self.suppressed, *self.names], list[int]()
        for suspect in self.suspects:
            concept_ids += (suspect.id, *suspect.members)
            class_indices += (*suspect.towards, *suspect.away, *suspect.class_shares)
        class_indices += self.evaluation.class_changes if self.evaluation else ()
        concept_count = sum(entry.count for entry in self.concepts)
        if not all(0 <= concept_id < concept_count for concept_id in concept_ids):
            raise ValueError("it refers to a concept that it does not contain")
        if not all(0 <= class_index < self.classes.count for class_index in class_indices):
            raise ValueError("it refers to a class that the model does not have")
        if len({entry.layer for entry in self.operators}) < len(self.operators):
            raise ValueError("it has two operators at one layer")
        entries = (*self.concepts, *self.operators)
        if sum(entry.channels * entry.count for entry in entries) > MAX_PARAMETER_COUNT:
            raise ValueError("it is larger than any file that iid-correct writes")
        return self
