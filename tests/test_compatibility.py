"""What users of version 0.1.0 rely on. The files in `tests/data` never change."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file

import iid_correct
from iid_correct.cli import app

DATA_DIRECTORY = Path(__file__).parent / "data"
PINNED = json.loads((DATA_DIRECTORY / "interface-0.1.0.json").read_text())


def describe_parameters(qualified_name):
    """Return [name, kind, default] for each parameter of a public call."""
    member = iid_correct
    for name in qualified_name.split("."):
        member = getattr(member, name)
    parameters = inspect.signature(member).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def describe_command(name):
    """Return the number of arguments, and each option with whether it is a flag."""
    group = typer.main.get_command(app)
    parameters = (group.commands[name] if name else group).params
    options = {p.opts[0]: p.is_flag for p in parameters if p.param_type_name == "option"}
    return {"argument_count": len(parameters) - len(options), "options": options}


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {
        p for key, item in items for p in (prefix + key, *list_key_paths(item, f"{prefix}{key}."))
    }


@pytest.fixture
def released_project(chess_directory, tmp_path):
    shutil.copytree(chess_directory, tmp_path, dirs_exist_ok=True)
    return shutil.copytree(DATA_DIRECTORY / "project-0.1.0", tmp_path, dirs_exist_ok=True)


def test_released_names_are_exported():
    assert set(PINNED["names"]) <= set(iid_correct.__all__)
    assert [getattr(iid_correct, name).__name__ for name in PINNED["names"]] == PINNED["names"]


@pytest.mark.parametrize("name", PINNED["signatures"])
def test_released_signature_gains_only_optional_keywords(name):
    expected, actual = PINNED["signatures"][name], describe_parameters(name)
    positional = [parameter for parameter in expected if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    assert actual[: len(positional)] == positional
    assert all(parameter in actual for parameter in expected)
    assert all(parameter[2] is not None for parameter in actual if parameter not in expected)


@pytest.mark.parametrize("name", PINNED["commands"])
def test_released_command_keeps_options(name):
    expected, actual = PINNED["commands"][name], describe_command(name)
    assert actual["argument_count"] == expected["argument_count"]
    assert expected["options"].items() <= actual["options"].items()


@pytest.mark.parametrize("command_line", PINNED["json_keys"])
@pytest.mark.slow
def test_released_project_prints_released_json_keys(command_line, run_cli, released_project):
    result = run_cli(*command_line.split(), "--json")
    assert result.exit_code == 0, result.stderr
    assert set(PINNED["json_keys"][command_line]) <= list_key_paths(json.loads(result.stdout))


def test_released_project_keeps_comparison_when_report_is_regenerated(run_cli, released_project):
    def read_comparison_section():
        return (released_project / "report.html").read_text().split("<!-- comparison -->")[1]

    expected = read_comparison_section()
    assert "With the overlay: " in expected
    for _ in range(2):
        result = run_cli("report")
        assert (result.exit_code, result.stderr) == (0, "")
        assert read_comparison_section() == expected


def test_released_result_fields_exist(corrected, chess_model, chess_directory, tmp_path):
    image = chess_directory / "images/rook-001.png"
    results = {
        "Correction": corrected,
        "Suspect": corrected.suspects[0],
        "explain": iid_correct.explain(corrected, chess_model, image),
        "find": iid_correct.find(corrected, chess_model, 0, chess_directory / "test/rook")[0],
        "label": iid_correct.label(corrected, chess_model, chess_directory / "test"),
    }
    for name, fields in PINNED["fields"].items():
        assert [field for field in fields if not hasattr(results[name], field)] == [], name


def test_released_pickle_of_hooked_model_stays_corrected():
    model = torch.load(DATA_DIRECTORY / "hooked-model-0.1.0.pt", weights_only=False)
    expected = load_file(DATA_DIRECTORY / "format-1-model.safetensors")
    torch.testing.assert_close(model(expected["inputs"]), expected["logits"], atol=1e-5, rtol=1e-4)
    iid_correct.load(DATA_DIRECTORY / "format-1.safetensors").attach(model).remove()
    assert not model(expected["inputs"]).allclose(expected["logits"], atol=1e-4)
