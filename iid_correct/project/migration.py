"""Migration of project directories from version 0.1.0, whose comparison is only in the report."""

import html
import re

from iid_correct.evaluation.results import ModelMetrics
from iid_correct.reporting.comparison_view import ComparisonView, PassView
from iid_correct.reporting.html import COMPARISON_MARKER
from iid_correct.reporting.view_models import Thumbnail

_METRICS = r'\s*<td><b>([\d.]+)%</b> <span class="muted">\[([\d.]+)%, ([\d.]+)%\]</span></td>'
_ROW = re.compile(
    rf"<th>([\w ]+), (\d+) images</th>{_METRICS * 2}\s*<td>(\d+)</td><td>(\d+)</td><td>([-+.e\d]+)<"
)
_THUMBNAIL = re.compile(r'src="(data:[^"]*)" alt=""><figcaption title="([^"]*)"')


def migrate_comparison(page: str, correction_digest: str) -> ComparisonView | None:
    """Return the comparison in a report of version 0.1.0, at the precision that it displays."""
    section = page.split(COMPARISON_MARKER)[1]

    def parse_metrics(percentages: list[str]) -> ModelMetrics:
        accuracy, lower, upper = (float(text) / 100 for text in percentages)
        return ModelMetrics(accuracy=accuracy, interval=(lower, upper))

    def parse_thumbnails(heading: str) -> tuple[Thumbnail, ...]:
        gallery = section.partition(f"<h3>{heading}")[2].partition("</div>")[0]
        matches = _THUMBNAIL.findall(gallery)
        return tuple(Thumbnail(data_uri=uri, caption=html.unescape(name)) for uri, name in matches)

    passes = tuple(
        PassView(
            title=title,
            image_count=image_count,
            original=parse_metrics(percentages[:3]),
            corrected=parse_metrics(percentages[3:]),
            fixed_count=fixed_count,
            broken_count=broken_count,
            p_value=p_value,
            fixed_thumbnails=parse_thumbnails(f"{title}: {fixed_count} fixed"),
            broken_thumbnails=parse_thumbnails(f"{title}: {broken_count} broken"),
        )
        for title, image_count, *percentages, fixed_count, broken_count, p_value in _ROW.findall(
            section
        )
    )
    return ComparisonView(correction_digest=correction_digest, passes=passes) if passes else None
