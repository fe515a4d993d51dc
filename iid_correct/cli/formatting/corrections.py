"""The output of `learn`, `suppress` and `export`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from iid_correct.cli.formatting.console import print_error_line, print_line
from iid_correct.cli.messages import translate_message
from iid_correct.reporting.summary import format_evaluation, format_suspect

if TYPE_CHECKING:
    from iid_correct.api.export import ExportResult
    from iid_correct.project.correcting import CommandResult

PRINTED_SUSPECT_COUNT, PRINTED_IMAGE_COUNT = 5, 3


def print_command_result(result: CommandResult, as_json: bool) -> None:
    """Print the suspects and the evaluation."""
    correction, evaluation = result.correction, result.correction.evaluation
    evaluation_lines = format_evaluation(evaluation, correction.classes) if evaluation else []
    if as_json:
        print(json.dumps(_build_json_fields(result)))
        for line in evaluation_lines:
            print_error_line(line)
        return
    for suspect in correction.suspects[:PRINTED_SUSPECT_COUNT]:
        state = ", recommended" if suspect.recommended else ""
        state = ", suppressed" if suspect.id in correction.suppressed else state
        name = f" ({correction.names[suspect.id].text})" if suspect.id in correction.names else ""
        print_line(
            f"Suspect {suspect.id}{name}: score {suspect.score:.2f}, layer {suspect.layer}, "
            f"kind {suspect.kind}{state}"
        )
        paths = result.top_images[suspect.id][:PRINTED_IMAGE_COUNT]
        for line in (*format_suspect(suspect, correction.classes), *paths):
            print_line(f"  {line}")
    print_line()
    recommended = [suspect for suspect in correction.suspects if suspect.recommended]
    if evaluation:
        concept_ids = ", ".join(map(str, correction.suppressed))
        layers = ", ".join(operator.layer for operator in correction.operators)
        print_line(f"Suppressed {concept_ids} with the {evaluation.method} correction at {layers}.")
        for line in evaluation_lines:
            print_line(line)
    elif correction.rejection:
        print_line("Nothing is suppressed.")
    elif recommended:
        print_line(
            "Nothing is suppressed. If a suspect's images share a shortcut, select it, as in:"
        )
        print_line(f"  iid-correct suppress {recommended[0].id}")
    else:
        print_line("Nothing is suppressed. No suspect is convincing, so none is recommended.")
    print_line(f"Ran on {result.device}, and wrote {', '.join(map(str, result.written_paths))}.")


def print_export_results(results: dict[Path, ExportResult], as_json: bool) -> None:
    """Print each written model's verification."""
    if as_json:
        entries = [{"path": str(path), **result.model_dump()} for path, result in results.items()]
        print(json.dumps(entries[0] if len(entries) == 1 else {"models": entries}))
        return
    for path, result in results.items():
        print_line(
            f"Wrote {path}. In ONNX Runtime on {result.device}, its {result.precision} logits are "
            f"within {result.max_difference:.1g} of the model's."
        )


def _build_json_fields(result: CommandResult) -> dict[str, object]:
    correction, get_class_name = result.correction, result.correction.classes.get_name
    suspects = [
        suspect.model_dump(exclude={"image_keys", "threshold"})
        | {
            "towards": [*map(get_class_name, suspect.towards)],
            "away": [*map(get_class_name, suspect.away)],
            "class_shares": {get_class_name(k): share for k, share in suspect.class_shares.items()},
            "images": result.top_images[suspect.id],
        }
        for suspect in correction.suspects
    ]
    return {
        "suspects": suspects,
        "suppressed": correction.suppressed,
        "evaluation": correction.evaluation and correction.evaluation.model_dump(),
        "rejection": correction.rejection and translate_message(correction.rejection),
        "device": result.device,
    }
