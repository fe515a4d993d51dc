"""The result of `learn` and `suppress`."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from torch import Tensor, nn

from iid_correct.concepts.concepts import Concepts, enumerate_concept_ids
from iid_correct.correction.hook import Handle, attach_operators
from iid_correct.correction.monitor import Monitor
from iid_correct.correction.operator import Operator
from iid_correct.correction.schema import ConceptName, Evaluation, Suspect, SuspectKind
from iid_correct.correction.serialization import read_fields, serialize_fields
from iid_correct.data.classes import Classes
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.errors import CorrectionError, ParameterError
from iid_correct.models.fingerprint import TensorSketch, find_layer_modules
from iid_correct.utils.filesystem import StrPath, write_files
from iid_correct.utils.text import format_truncated_list

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Correction:
    """A model's concepts, the suspects among them, and the operators that suppress some.

    Attributes:
        preprocessing: The transformation from an image to the model's input.
        classes: The model's classes.
        fingerprint: Identifies the weights that it was learned on.
        layers: The candidate layers for trained operators.
        concepts: The detectors and signal vectors. Concept ids count through the entries.
        suspects: The suspected shortcuts, highest score first.
        suppressed: The ids of the suppressed concepts.
        operators: At most one per layer.
        evaluation: The operators' results on images outside their fit.
        monitor: Computes the suppressed concepts' scores while serving.
        names: The result of `label`, by concept id.
        rejection: Why `learn` did not suppress what its evidence identified.
        artifacts: Estimated RGBA artifacts by concept id. They can contain parts of the user's
            images, so they are not saved in the file.
    """

    preprocessing: Preprocessing
    classes: Classes = field(repr=False)
    fingerprint: dict[str, TensorSketch] = field(repr=False)
    layers: tuple[str, ...] = field(repr=False)
    concepts: tuple[Concepts, ...] = field(repr=False)
    suspects: tuple[Suspect, ...] = field(repr=False)
    suppressed: tuple[int, ...] = ()
    operators: tuple[Operator, ...] = field(default=(), repr=False)
    evaluation: Evaluation | None = None
    monitor: Monitor | None = field(default=None, repr=False)
    names: dict[int, ConceptName] = field(default_factory=dict, repr=False)
    artifacts: dict[int, Image] = field(default_factory=dict, repr=False)
    rejection: str | None = field(default=None, repr=False)

    def attach(self, model: nn.Module) -> Handle:
        """Correct a model in place with forward hooks, until the handle is removed.

        Args:
            model: The model that the correction was learned on, or a cast, copy or wrapper of it.

        Returns:
            A handle that bypasses, monitors and removes the correction.

        Raises:
            CorrectionError: If nothing is suppressed, or another correction is attached.
            ModelError: If `model` has other weights, or is scripted, traced or exported.
        """
        self.require_operators()
        layer_names = [operator.layer for operator in self.operators]
        modules = find_layer_modules(model, self.fingerprint, layer_names)
        return attach_operators(model, modules, self.operators, self.monitor)

    def save(self, path: StrPath) -> None:
        """Write the safetensors file atomically.

        Args:
            path: The destination, usually `directions.safetensors`.

        Raises:
            WriteError: If `path` cannot be written.
        """
        write_files({Path(path): self.to_bytes()})

    def to_bytes(self) -> bytes:
        """Return the content of the safetensors file."""
        return serialize_fields(vars(self))

    def require_operators(self) -> None:
        """Raise CorrectionError if the corrected model would equal the original."""
        if self.operators:
            return
        if self.rejection:
            raise CorrectionError(f"Nothing is suppressed. {self.rejection}")
        if not (recommended := [suspect for suspect in self.suspects if suspect.recommended]):
            raise CorrectionError(
                "Nothing is suppressed, and no suspect is recommended. Run `learn()` with class "
                "labels, `examples`, `overlay` or `perturbation`, or `suppress()` with an id."
            )
        summary = ", ".join(f"{s.id} (score {s.score:.2f})" for s in recommended[:3])
        raise CorrectionError(
            f"Nothing is suppressed. The top suspects are {summary}. Inspect their images, then "
            f"run `suppress()` with id {recommended[0].id} or another."
        )

    def get_concept(self, concept_id: int) -> Concepts:
        """Return one concept. Raises ParameterError if the id does not exist."""
        for concept_ids, layer_concepts in enumerate_concept_ids(self.concepts):
            if concept_id in concept_ids:
                return layer_concepts.select_concepts([concept_ids.index(concept_id)])
        raise ParameterError(
            f"There is no concept {concept_id}. Choose from 0 to "
            f"{sum(map(len, self.concepts)) - 1}; the suspects are "
            f"{format_truncated_list((suspect.id for suspect in self.suspects), 10)}."
        )

    def get_suspect(self, concept_id: int) -> Suspect | None:
        """Return the suspect with this id, if there is one."""
        return next((suspect for suspect in self.suspects if suspect.id == concept_id), None)

    def get_threshold(self, concept_id: int) -> float:
        """Return the image score above which an image is positive."""
        return suspect.threshold if (suspect := self.get_suspect(concept_id)) else 0.0

    def resolve_concept_id(self, id_or_name: int | str) -> int:
        """Validate an id, map a kind to its only suspect, or map a name to its best concept."""
        if not isinstance(id_or_name, str) or id_or_name.isdecimal():
            self.get_concept(int(id_or_name))
            return int(id_or_name)
        ious = {key: name.iou for key, name in self.names.items() if name.text == id_or_name}
        if not ious and id_or_name in get_args(SuspectKind):
            ids = [suspect.id for suspect in self.suspects if suspect.kind == id_or_name]
            if len(ids) != 1:
                raise ParameterError(
                    f"{len(ids)} suspects have the kind '{id_or_name}'. Pass one of the ids "
                    f"{format_truncated_list(ids or [s.id for s in self.suspects], 10)}."
                )
            return ids[0]
        if not ious:
            known_names = format_truncated_list(sorted({n.text for n in self.names.values()}), 10)
            raise ParameterError(
                f"No concept is named '{id_or_name}' (the names are: {known_names or 'none yet'}). "
                "Pass an id, or name the concepts with `label()`."
            )
        suspect_ids = (suspect.id for suspect in self.suspects if suspect.id in ious)
        return next(suspect_ids, max(ious, key=ious.__getitem__))

    def compute_run_id(self) -> str:
        """Return a hash of the concepts, which `suppress` and `label` do not change."""
        return _hash_tensors(layer_concepts.biases for layer_concepts in self.concepts)

    def compute_digest(self) -> str:
        """Return a hash of the concepts and the operators."""
        tensors = (t for op in self.operators for t in op.get_tensors().values())
        return self.compute_run_id() + _hash_tensors(tensors)


def load(path: StrPath) -> Correction:
    """Read a saved correction. No code in the file is executed.

    Args:
        path: A `directions.safetensors` of this or any earlier format.

    Returns:
        The correction, on the CPU.

    Raises:
        FileFormatError: If the file is missing, corrupt, foreign, or of a newer format.
    """
    return Correction(**read_fields(Path(path)))


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    return hashlib.sha256(repr([tensor.tolist() for tensor in tensors]).encode()).hexdigest()[:12]
