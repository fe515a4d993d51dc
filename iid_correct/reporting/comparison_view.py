"""The report's comparison section, as a record that a project stores."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from iid_correct.data.compositing import composite_overlay
from iid_correct.data.decoding import DECODE_ERRORS, convert_to_rgb, open_image
from iid_correct.evaluation.results import (
    ChangedPrediction,
    Comparison,
    ModelMetrics,
    SubsetMetrics,
)
from iid_correct.reporting.config import DEFAULT_REPORT_CONFIG, ReportConfig
from iid_correct.reporting.images import encode_data_uri
from iid_correct.reporting.summary import format_shared_concepts, select_changed_subsets
from iid_correct.reporting.view_models import Thumbnail
from iid_correct.utils.records import Record
from iid_correct.utils.text import escape_control_characters


class PassView(Record):
    """One pass over labeled images."""

    title: str
    image_count: int
    original: ModelMetrics
    corrected: ModelMetrics
    fixed_count: int
    broken_count: int
    p_value: float
    fixed_thumbnails: tuple[Thumbnail, ...]
    broken_thumbnails: tuple[Thumbnail, ...]


class ComparisonView(Record):
    """A comparison of the correction with this digest. It contains no absolute path."""

    correction_digest: str
    passes: tuple[PassView, ...]
    subgroups: tuple[SubsetMetrics, ...] = ()
    notice: str | None = None


def build_comparison_view(
    correction_digest: str,
    result: Comparison,
    overlay: Image.Image | None = None,
    config: ReportConfig = DEFAULT_REPORT_CONFIG,
) -> ComparisonView | None:
    """Return None if the images had no labels."""
    if result.p_value is None:
        return None

    def build_pass(title: str, comparison: Comparison, is_shown: bool) -> PassView:
        changes = comparison.changes if is_shown else ()
        pass_overlay = overlay if comparison is result.overlay else None
        return PassView(
            title=title,
            image_count=comparison.images,
            original=comparison.original,
            corrected=comparison.corrected,
            fixed_count=len(comparison.fixed_images),
            broken_count=len(comparison.broken_images),
            p_value=comparison.p_value or 0,
            fixed_thumbnails=_load_thumbnails(
                [c for c in changes if c.corrected == c.label], pass_overlay, config
            ),
            broken_thumbnails=_load_thumbnails(
                [c for c in changes if c.original == c.label], pass_overlay, config
            ),
        )

    passes = [
        ("As given", result, True),
        ("With the overlay", result.overlay, True),
        *((f"With {name}", comparison, False) for name, comparison in result.perturbed.items()),
        ("Generated counterfactuals", result.counterfactual, False),
    ]
    return ComparisonView(
        correction_digest=correction_digest,
        passes=tuple(
            build_pass(title, value, is_shown) for title, value, is_shown in passes if value
        ),
        subgroups=tuple(select_changed_subsets(result.subgroups, config.subgroup_count)),
        notice=format_shared_concepts(result.shared_concepts) if result.shared_concepts else None,
    )


def _load_thumbnails(
    changes: Sequence[ChangedPrediction], overlay: Image.Image | None, config: ReportConfig
) -> tuple[Thumbnail, ...]:
    """Take one image of each class in turn. Dataset items and deleted files are omitted."""
    counts, thumbnails = Counter[str](), []

    def count_occurrence(change: ChangedPrediction) -> int:
        counts[change.label] += 1
        return counts[change.label]

    for change in sorted(changes, key=count_occurrence)[: config.comparison_thumbnail_count]:
        with suppress(*DECODE_ERRORS):
            image = convert_to_rgb(open_image(path := Path(change.image)))
            image = composite_overlay(image, overlay) if overlay else image
            details = (
                f"label: {change.label}",
                f"original: {change.original}",
                f"corrected: {change.corrected}",
            )
            thumbnails.append(
                Thumbnail(
                    data_uri=encode_data_uri(image, config.comparison_thumbnail_size),
                    caption=escape_control_characters(path.name),
                    details=tuple(map(escape_control_characters, details)),
                )
            )
    return tuple(thumbnails)
