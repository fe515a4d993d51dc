"""The output of `compare`."""

import json
from collections.abc import Iterator

from iid_correct.cli.formatting.console import add_table_row, console, create_table, print_line
from iid_correct.evaluation.results import Comparison, ModelMetrics
from iid_correct.reporting.summary import format_shared_concepts, select_changed_subsets

PRINTED_CLASS_COUNT = 12


def print_comparison(result: Comparison, as_json: bool) -> None:
    """Print a summary per pass, and the classes whose accuracy changed most."""
    if as_json:
        print(json.dumps(result.model_dump(exclude_none=True)))
        return
    passes = result.get_passes()
    table = create_table(f"{result.images} images", *passes)
    for cells in zip(*map(_iter_summary_rows, passes.values()), strict=True):
        add_table_row(table, cells[0][0], *(text for _, text in cells))
    console.print(table)

    if result.classes:
        rows = list(zip(*(comparison.classes for comparison in passes.values()), strict=True))
        rows.sort(key=lambda row: -sum(abs(s.corrected - s.original) * s.images for s in row))
        table = create_table("class", "images", *passes)
        for row in rows[:PRINTED_CLASS_COUNT]:
            changes = (f"{subset.original:.1%} -> {subset.corrected:.1%}" for subset in row)
            add_table_row(table, row[0].name, row[0].images, *changes)
        console.print(table)
        _print_subgroups(result)
        suffix = f" Those are the classes that changed most; --json has all {len(rows)}."
        print_line(
            "Brackets are 95% intervals." + (suffix if len(rows) > PRINTED_CLASS_COUNT else "")
        )
    else:
        print_line("The images have no labels, so there is no accuracy to report.")
    for name, metrics in _get_models(result).items() if result.batch_size else ():
        print_line(
            f"Latency of the {name} model at batch {result.batch_size}: p50 {metrics.p50_ms:.1f} "
            f"ms, p99 {metrics.p99_ms:.1f} ms."
        )
    if result.skipped:
        print_line(f"{len(result.skipped)} unreadable images were skipped.")
    if result.device:
        print_line(f"Ran on {result.device}.")


def _print_subgroups(result: Comparison) -> None:
    if subsets := select_changed_subsets(result.subgroups, PRINTED_CLASS_COUNT):
        table = create_table("class and concept", "images", "as given")
        for subset in subsets:
            add_table_row(
                table,
                subset.name,
                subset.images,
                f"{subset.original:.1%} -> {subset.corrected:.1%}",
            )
        console.print(table)
    if result.shared_concepts:
        print_line(format_shared_concepts(result.shared_concepts))
    if generated := result.counterfactual:
        table = create_table(f"{generated.images} generated images", "counterfactual")
        for row in _iter_summary_rows(generated):
            add_table_row(table, *row)
        console.print(table)


def _get_models(result: Comparison) -> dict[str, ModelMetrics]:
    return {"original": result.original, "corrected": result.corrected}


def _iter_summary_rows(result: Comparison) -> Iterator[tuple[str, str]]:
    for name, metrics in _get_models(result).items():
        if metrics.interval:
            lower, upper = metrics.interval
            yield name, f"{metrics.accuracy:.1%} [{lower:.1%}, {upper:.1%}]"
    if result.p_value is not None:
        yield "fixed", str(result.fixed)
        yield "broken", str(result.broken)
        yield "p (exact McNemar)", f"{result.p_value:.2g}"
    for name, metrics in _get_models(result).items() if result.groups else ():
        yield f"worst group, {name}", f"{metrics.worst_group_accuracy:.1%} ({metrics.worst_group})"
    yield "agreement", f"{result.agreement:.1%}"
