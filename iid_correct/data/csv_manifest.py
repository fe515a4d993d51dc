"""CSV manifests with a `path` column, and optionally `label` and `group`."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from iid_correct.errors import DataError
from iid_correct.utils.text import summarize_exception

DELIMITERS = ",;\t|"


class ManifestRow(NamedTuple):
    """One image. A missing cell is an empty string."""

    path: Path
    label: str
    group: str


def read_manifest(manifest_path: Path) -> list[ManifestRow]:
    """Return the unique rows, with paths relative to the manifest's directory."""
    try:
        columns, lines = _parse_lines(manifest_path.read_text("utf-8-sig"), manifest_path)
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError(
            f"{manifest_path} is not a UTF-8 CSV file ({summarize_exception(error)}). Save it as "
            "'CSV UTF-8', or pass a directory of images."
        ) from error
    rows: dict[Path, ManifestRow] = {}
    for line_number, cells in lines:
        if not any(cells) or [cell.lower() for cell in cells] == columns:
            continue
        fields = dict(zip(columns, cells, strict=False))
        if any(cells[len(columns) :]) or not fields.get("path"):
            raise DataError(
                f"Line {line_number} of {manifest_path} has no path, or more cells than the "
                "header. Fix or remove it, and quote any cell that contains the delimiter."
            )
        path = manifest_path.parent / fields["path"].replace("\\", "/")
        row = ManifestRow(path, fields.get("label", ""), fields.get("group", ""))
        if rows.setdefault(path, row) != row:
            raise DataError(
                f"Line {line_number} of {manifest_path} lists {fields['path']} again with other "
                "values. Keep one of the two lines."
            )
    return list(rows.values())


def _parse_lines(text: str, manifest_path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the numbered lines below it.

    The delimiter is the first that yields a `path` cell, so title rows do not affect it.
    """
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        for _, cells in lines:
            columns = [cell.lower() for cell in cells]
            if "path" in columns:
                if duplicates := [name for name in ManifestRow._fields if columns.count(name) > 1]:
                    raise DataError(f"{manifest_path} has two '{duplicates[0]}' columns. Keep one.")
                return columns, list(lines)
    raise DataError(f"{manifest_path} has no 'path' column. Start it with the header: path,label")
