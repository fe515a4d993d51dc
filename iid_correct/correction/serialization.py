"""Conversion between a correction's fields and the safetensors format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from iid_correct.concepts.concepts import Concepts
from iid_correct.correction.monitor import Monitor
from iid_correct.correction.operator import TENSOR_FIELDS, Operator
from iid_correct.correction.schema import FORMAT_VERSION, ConceptEntry, Header, OperatorEntry
from iid_correct.errors import FileFormatError
from iid_correct.utils.records import summarize_validation_error
from iid_correct.utils.text import summarize_exception

METADATA_KEY = "iid_correct"
_CONCEPT_TENSORS = ("filters", "biases", "signals")

_MONITOR_TENSORS = ("filters", "biases")
# The fields that a correction and its header have in the same form.
_SHARED_FIELDS = Header.model_fields.keys() - {"format_version", "concepts", "operators"}


def serialize_fields(fields: Mapping[str, Any]) -> bytes:
    """Return the file for the attributes of a `Correction`."""
    tensors: dict[str, Tensor] = {}

    def add_tensors(prefix: str, owner: object, names: tuple[str, ...]) -> None:
        for name in names:
            tensors[f"{prefix}.{name}"] = getattr(owner, name).cpu().contiguous().clone()

    for index, concepts in enumerate(fields["concepts"]):
        add_tensors(f"concepts.{index}", concepts, _CONCEPT_TENSORS)
    for index, operator in enumerate(fields["operators"]):
        add_tensors(f"operators.{index}", operator, tuple(operator.get_tensors()))
    if fields["monitor"]:
        add_tensors("monitor", fields["monitor"], _MONITOR_TENSORS)
    header = Header(
        **{name: fields[name] for name in _SHARED_FIELDS},
        concepts=tuple(
            ConceptEntry(**_get_dimensions(entry), pooling=entry.pooling)
            for entry in fields["concepts"]
        ),
        operators=tuple(
            OperatorEntry(
                **_get_dimensions(operator),
                layout=operator.layout,
                clamp=operator.clamp,
                has_context=operator.context_filters is not None,
            )
            for operator in fields["operators"]
        ),
    )
    return safetensors.torch.save(tensors, {METADATA_KEY: header.model_dump_json()})


def read_fields(path: Path) -> dict[str, Any]:
    """Return the attributes of the `Correction` in a file."""
    if not path.is_file():
        raise FileFormatError(f"{path} does not exist. Run `learn()` to create it.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = _parse_header((file.metadata() or {}).get(METADATA_KEY), path)
            return {name: getattr(header, name) for name in _SHARED_FIELDS} | {
                "concepts": _read_concepts(file, header),
                "operators": _read_operators(file, header),
                "monitor": _read_monitor(file, header),
            }
    except (safetensors.SafetensorError, OSError, ValueError, RuntimeError, MemoryError) as error:
        reason = (
            summarize_validation_error(error)
            if isinstance(error, ValidationError)
            else summarize_exception(error)
        )
        raise FileFormatError(
            f"{path} is truncated or corrupt ({reason}). Copy it again, or run `learn()`."
        ) from error


def _get_dimensions(detectors: Concepts | Operator) -> dict[str, Any]:
    channel_count, detector_count = detectors.filters.shape
    return {"layer": detectors.layer, "channels": channel_count, "count": detector_count}


def _parse_header(text: str | None, path: Path) -> Header:
    if text is None:
        raise FileFormatError(
            f"{path} was not written by iid-correct. Pass the directions.safetensors that "
            "`learn()` wrote."
        )
    fields = json.loads(text)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FileFormatError(f"{path} has the newer format {version}. Upgrade iid-correct.")
    return Header.model_validate(fields)


def _read_concepts(file: Any, header: Header) -> tuple[Concepts, ...]:
    concepts = []
    for index, entry in enumerate(header.concepts):
        filters, biases, signals = _read_tensors(
            file, f"concepts.{index}", _CONCEPT_TENSORS, entry.tensor_shapes
        )
        concepts.append(Concepts(entry.layer, filters, biases, signals, entry.pooling))
    return tuple(concepts)


def _read_operators(file: Any, header: Header) -> tuple[Operator, ...]:
    operators = []
    for index, entry in enumerate(header.operators):
        shapes = entry.tensor_shapes + (entry.tensor_shapes[:2] if entry.has_context else [])
        tensors = _read_tensors(file, f"operators.{index}", TENSOR_FIELDS[: len(shapes)], shapes)
        operators.append(Operator(entry.layer, entry.layout, entry.clamp, *tensors))
    return tuple(operators)


def _read_monitor(file: Any, header: Header) -> Monitor | None:
    if not any(key.startswith("monitor.") for key in file.keys()):  # noqa: SIM118 (not a dict)
        return None
    unit_count, concept_count = (
        sum(entry.count for entry in header.operators),
        len(header.suppressed),
    )
    shapes = [[unit_count, concept_count], [concept_count]]
    return Monitor(*_read_tensors(file, "monitor", _MONITOR_TENSORS, shapes))


def _read_tensors(
    file: Any, prefix: str, names: tuple[str, ...], expected_shapes: list[list[int]]
) -> list[Tensor]:
    """Check the shapes before reading, so that an invalid header allocates no memory."""
    keys = [f"{prefix}.{name}" for name in names]
    if [file.get_slice(key).get_shape() for key in keys] != expected_shapes:
        raise ValueError(f"the shapes of {prefix} differ from the header")
    # Cloned, because the originals map a file that may later be replaced or truncated.
    tensors = [file.get_tensor(key).clone() for key in keys]
    if not all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in tensors):
        raise ValueError(f"the tensors of {prefix} are not all finite float32")
    return tensors
