"""The model's classes, and the mapping from labels to class indices."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from iid_correct.errors import DataError
from iid_correct.utils.records import Record
from iid_correct.utils.text import format_truncated_list, summarize_exception


class Classes(Record):
    """`names` and `wordnet_ids` are in output order. A name may be a comma-separated synset."""

    count: int = Field(ge=2, le=1_000_000)
    names: tuple[str, ...] | None = None
    wordnet_ids: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _validate_name_count(self) -> Self:
        if any(len(names) != self.count for names in (self.names, self.wordnet_ids) if names):
            raise ValueError("the class names do not match the class count")
        return self

    def get_name(self, class_index: int) -> str:
        """Return a class's display name."""
        if not self.names:
            return str(class_index)
        name = self.names[class_index]
        return name.split(",")[0] if self.wordnet_ids else name

    def match_labels(self, labels: Sequence[str], origin: str) -> list[int]:
        """Return each label's class index, under one scheme that matches all of them.

        Raises:
            DataError: If a label is empty or no scheme matches. The message names `origin`.
        """
        unique_labels = sorted(set(labels))
        if unique_labels[0] == "":
            raise DataError(
                f"{labels.count('')} of the {len(labels)} images in {origin} have no label. Put "
                "each in a directory named after its class, or list them in a CSV of path and "
                "label."
            )
        matchers = [self._build_name_matcher(), self._match_index]
        mappings = [{label: match(label) for label in unique_labels} for match in matchers]
        if not self.names and len(unique_labels) == self.count:
            mappings.append({label: index for index, label in enumerate(unique_labels)})
        mapping = min(mappings, key=lambda mapping: list(mapping.values()).count(None))
        if unmatched := [repr(label) for label, index in mapping.items() if index is None]:
            raise DataError(
                f"These labels in {origin} match no single one of the model's {self.count} "
                f"classes: {format_truncated_list(unmatched, 10)}. Use class names, WordNet ids "
                "or indices, or name the outputs with `classes`."
            )
        return [index for label in labels if (index := mapping[label]) is not None]

    def _match_index(self, label: str) -> int | None:
        match = re.fullmatch(r"([0-9]{1,9})([.,]0{1,2})?", label)
        return int(match[1]) if match and int(match[1]) < self.count else None

    def _build_name_matcher(self) -> Callable[[str], int | None]:
        by_name: dict[str, set[int]] = {}
        by_normalized_name: dict[str, set[int]] = {}
        by_synonym: dict[str, set[int]] = {}
        for names in (self.names, self.wordnet_ids):
            for index, name in enumerate(names or ()):
                by_name.setdefault(name, set()).add(index)
                by_normalized_name.setdefault(_normalize_name(name), set()).add(index)
                for synonym in name.split(","):
                    by_synonym.setdefault(_normalize_name(synonym), set()).add(index)

        def match_name(label: str) -> int | None:
            key = _normalize_name(label)
            indices = by_name.get(label) or by_normalized_name.get(key) or by_synonym.get(key)
            return min(indices) if indices and len(indices) == 1 else None

        return match_name


def read_class_names(path: Path) -> list[str]:
    """Read one class name per line, in output order."""
    try:
        names = [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"Cannot read the classes in {path}: {summarize_exception(error)}. Pass a UTF-8 text "
            "file with one class name per line."
        ) from error
    return [name for name in names if name]


def _normalize_name(name: str) -> str:
    """Remove the differences that file systems and spreadsheets introduce."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return re.sub(r"^([0-9]+)[.,]0{1,2}$", r"\1", " ".join(words))
