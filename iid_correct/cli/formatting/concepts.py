"""The output of `find`, `explain`, `influence` and `label`."""

import csv
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from iid_correct.cli.formatting.console import (
    add_table_row,
    console,
    create_table,
    print_error_line,
    print_line,
)
from iid_correct.utils.text import escape_control_characters

if TYPE_CHECKING:
    from iid_correct.api.explain import Explanation
    from iid_correct.api.find import ImageMatch
    from iid_correct.api.label import LabelResult
    from iid_correct.interpretability.significance import Influence

PRINTED_CONCEPT_COUNT, PRINTED_NAME_COUNT, PRINTED_RESPONSE_COUNT = 7, 14, 28


def print_matches(matches: Sequence[ImageMatch], include_negatives: bool, as_json: bool) -> None:
    """Print the positive images, or all, as CSV or JSON."""
    positives = [match for match in matches if match.score > 0]
    print_error_line(f"{len(positives)} of {len(matches)} images contain the concept.")
    matches = matches if include_negatives else positives
    if as_json:
        print(json.dumps({"images": [match._asdict() for match in matches]}))
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "score"])
    for path, score in matches:
        # A spreadsheet evaluates a cell that starts like a formula. "./" keeps the path valid.
        is_safe = path[:1].isalnum() or path.startswith((".", os.sep))
        writer.writerow(
            [escape_control_characters(path if is_safe else f"./{path}"), f"{score:.3f}"]
        )


def print_explanation(result: Explanation, path: Path, as_json: bool) -> None:
    """Print the prediction and the concepts with the largest effects."""
    if as_json:
        concepts = [{"id": c.id, "layer": c.layer, "effect": c.effect} for c in result.concepts]
        fields = {"prediction": result.prediction, "probability": result.probability}
        print(json.dumps(fields | {"concepts": concepts, "path": str(path)}))
        return
    print_line(f"The original model predicts {result.prediction} at {result.probability:.1%}.")
    for concept in result.concepts[:PRINTED_CONCEPT_COUNT]:
        print_line(
            f"  concept {concept.id}, layer {concept.layer}: {concept.effect:+.2f} in log-odds"
        )
    print_line(f"Wrote {path}.")


def print_influence(result: Influence, as_json: bool) -> None:
    """Print the most significant responses."""
    if as_json:
        print(result.model_dump_json(exclude_none=True))
        return
    table = create_table("concept", "layer", "class", "score", "effect", "p", "significant")
    responses = sorted(result.responses, key=lambda row: (row.p_value, -abs(row.effect)))
    for row in responses[:PRINTED_RESPONSE_COUNT]:
        values = (f"{row.score:.2f}", f"{row.effect:+.3f}", f"{row.p_value:.2g}")
        add_table_row(
            table, row.concept, row.layer, row.target, *values, "yes" if row.significant else "no"
        )
    console.print(table)
    print_line(
        f"p is corrected for all {len(responses)} pairs of a concept and a class; --json has all."
    )
    if result.sdc is not None:
        print_line(f"Under the paper's own test, SDC is {result.sdc} and SCDP is {result.scdp}.")


def print_label_result(result: LabelResult, as_json: bool) -> None:
    """Print each layer's metrics, and the best detector of each name."""
    if as_json:
        print(
            json.dumps({"layers": [layer.model_dump(exclude_none=True) for layer in result.layers]})
        )
        return
    table = create_table("detectors", "IoU", "precision", "recall", "F1", "AP")
    for layer in (layer for layer in result.layers if len(layer.detectors) > 1):
        s3 = "" if layer.s3 is None else f", S3 {layer.s3:.2f}"
        add_table_row(table, f"{layer.layer}: S1 {layer.s1:.2f}, S2 {layer.s2:.2f}{s3}")
        for variant, metrics in layer.variants.items():
            add_table_row(table, f"  {variant}", *(f"{value:.2f}" for _, value in metrics))
    console.print(table)
    names = sorted(result.correction.names.items(), key=lambda item: item[1].iou)
    best_by_name = {name.text: (name.iou, concept_id) for concept_id, name in names}
    print_line(f"Named {len(names)} concepts. The best detector of each name:")
    ranked = sorted(best_by_name.items(), key=lambda item: -item[1][0])
    for text, (iou, concept_id) in ranked[:PRINTED_NAME_COUNT]:
        print_line(f"  {text}: concept {concept_id}, IoU {iou:.2f}")
