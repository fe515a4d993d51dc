"""The files of a project directory."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from iid_correct.correction.correction import Correction, load
from iid_correct.data.decoding import encode_png
from iid_correct.errors import FileFormatError
from iid_correct.progress import log_notice
from iid_correct.project.migration import migrate_comparison
from iid_correct.project.settings import Settings
from iid_correct.reporting.comparison_view import ComparisonView
from iid_correct.reporting.html import get_report_digest, insert_comparison
from iid_correct.utils.filesystem import write_files
from iid_correct.utils.text import format_truncated_list


@dataclass(frozen=True)
class Project:
    """Reads and writes the files in `directory`."""

    directory: Path

    @property
    def settings_path(self) -> Path:
        """The arguments of the last `learn`."""
        return self.directory / "iid-correct.toml"

    @property
    def directions_path(self) -> Path:
        """The saved correction."""
        return self.directory / "directions.safetensors"

    @property
    def report_path(self) -> Path:
        """The HTML report."""
        return self.directory / "report.html"

    @property
    def comparison_path(self) -> Path:
        """The data of the report's comparison section."""
        return self.directory / "report.comparison.json"

    def load_run(self) -> tuple[Settings, Correction]:
        """Read the settings and the correction. A killed `learn` can leave those of two runs."""
        settings, correction = Settings.from_file(self.settings_path), load(self.directions_path)
        if settings.run not in (None, correction.compute_run_id()):
            raise FileFormatError(
                f"{self.settings_path} and {self.directions_path} come from different runs. Run "
                "`learn()`, or delete the line 'run = ...' if they do belong together."
            )
        if (page := self._read_report()) and get_report_digest(page) != correction.compute_digest():
            log_notice(f"{self.report_path} shows another run. `report()` regenerates it.")
        return settings, correction

    def save_run(
        self, correction: Correction, page: str, settings: Settings | None = None
    ) -> list[Path]:
        """Write the correction, its report and artifacts, and the `settings` of a new run."""
        files = {self.directions_path: correction.to_bytes()} | self._serialize_report(
            correction, page
        )
        if settings:
            settings = settings.model_copy(update={"run": correction.compute_run_id()})
            files[self.settings_path] = settings.to_bytes(self.directory)
            files |= self._create_backup(correction)
        for concept_id, image in correction.artifacts.items():
            files[self.directory / f"artifact-{concept_id}.png"] = encode_png(image)
        for path in self.directory.glob("artifact-*.png") if settings else ():
            if path not in files:
                log_notice(f"{path} is from an earlier run, in which the concepts had other ids.")
        write_files(files)
        return list(files)

    def save_report(self, correction: Correction, page: str) -> None:
        """Write a report, with the stored comparison if that is of the same correction."""
        write_files(self._serialize_report(correction, page))

    def has_current_report(self, correction: Correction) -> bool:
        """Return whether the saved report shows `correction`."""
        return get_report_digest(self._read_report()) == correction.compute_digest()

    def save_comparison(self, comparison: ComparisonView) -> None:
        """Store a comparison, and insert it into the saved report."""
        write_files(self._serialize_comparison(self._read_report(), comparison))

    def _serialize_report(self, correction: Correction, page: str) -> dict[Path, bytes]:
        return self._serialize_comparison(page, self._load_comparison(correction.compute_digest()))

    def _serialize_comparison(
        self, page: str, comparison: ComparisonView | None
    ) -> dict[Path, bytes]:
        files = {self.report_path: insert_comparison(page, comparison).encode()}
        return files | (
            {self.comparison_path: comparison.model_dump_json().encode()} if comparison else {}
        )

    def _load_comparison(self, correction_digest: str) -> ComparisonView | None:
        if not self.comparison_path.exists():
            page = self._read_report()
            is_current = get_report_digest(page) == correction_digest
            return migrate_comparison(page, correction_digest) if is_current else None
        try:
            comparison = ComparisonView.model_validate_json(self.comparison_path.read_bytes())
        except OSError, ValidationError:
            log_notice(f"Cannot read {self.comparison_path}. `compare()` regenerates it.")
            return None
        return comparison if comparison.correction_digest == correction_digest else None

    def _read_report(self) -> str:
        return self.report_path.read_text("utf-8", "replace") if self.report_path.is_file() else ""

    def _create_backup(self, replacement: Correction) -> dict[Path, bytes]:
        """Return a copy of a saved correction that `replacement` would discard."""
        with suppress(FileFormatError):
            previous = load(self.directions_path)
            if previous.suppressed and previous.compute_digest() != replacement.compute_digest():
                path = self.directions_path.with_suffix(".previous.safetensors")
                log_notice(
                    f"The earlier correction, which suppressed "
                    f"{format_truncated_list(previous.suppressed)}, is kept as {path}."
                )
                return {path: self.directions_path.read_bytes()}
        return {}
