"""The report as one HTML file. Jinja escapes every inserted value."""

import re
from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from iid_correct.correction.correction import Correction
from iid_correct.reporting.comparison_view import ComparisonView
from iid_correct.reporting.summary import format_evaluation
from iid_correct.reporting.view_models import ConceptRow, SuspectCard
from iid_correct.utils.text import escape_control_characters

# Two of these delimit the comparison, so that `compare` can replace it without the model.
COMPARISON_MARKER = "<!-- comparison -->"

_environment = Environment(
    loader=PackageLoader("iid_correct.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # A file name need not be valid Unicode.
    finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
)
_environment.filters["percent"] = "{:.1%}".format


def render_report(
    correction: Correction,
    cards: Sequence[SuspectCard],
    rows: Sequence[ConceptRow],
    reliance: Mapping[int, Sequence[tuple[int, float]]],
    image_count: int,
) -> str:
    """Return the page, without a comparison."""
    return _environment.get_template("report.html").render(
        correction=correction,
        evaluation_lines=format_evaluation(correction.evaluation, correction.classes)
        if correction.evaluation
        else [],
        cards=cards,
        rows=rows,
        reliance=reliance,
        image_count=image_count,
    )


def insert_comparison(page: str, comparison: ComparisonView | None) -> str:
    """Return `page` with `comparison` as its comparison section, if there is one."""
    if comparison is None:
        return page
    section = _environment.get_template("comparison.html").render(comparison=comparison)
    before, _, after = page.split(COMPARISON_MARKER)
    return COMPARISON_MARKER.join([before, section, after])


def get_report_digest(page: str) -> str | None:
    """Return the digest of the correction that a page shows, or None if it is not a report."""
    match = re.search(r'<meta name="correction" content="(\w+)">', page)
    return match[1] if match and page.count(COMPARISON_MARKER) == 2 else None
