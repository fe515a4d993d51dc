import json
import shutil
from pathlib import Path

import pytest

import iid_correct
from iid_correct.demo.dataset import MODEL_REFERENCE
from iid_correct.errors import WriteError
from tests.helpers import PREPROCESSING_ARGUMENTS, read_files, write_noise_images

SMALL_RUN_ARGUMENTS = (*PREPROCESSING_ARGUMENTS, "--layer", "blocks", "--concepts", 8)


@pytest.mark.slow
def test_command_sequence_prints_documented_json(run_cli, chess_directory):
    weights = ("--weights", chess_directory / "weights.safetensors")
    learned = json.loads(
        run_cli(
            "-C",
            "p",
            "learn",
            MODEL_REFERENCE,
            chess_directory / "images",
            *weights,
            *PREPROCESSING_ARGUMENTS,
            "--json",
        ).stdout
    )
    top = learned["suspects"][0]
    assert learned["suppressed"] == []
    assert {"id", "layer", "score", "images"} <= top.keys()
    assert [Path(path).is_file() for path in top["images"]] == [True] * 10

    stopped = run_cli("-C", "p", "export", "m.onnx")
    assert stopped.exit_code == 1
    assert f"iid-correct suppress {top['id']}" in stopped.stderr
    assert json.loads(run_cli("suppress", top["id"], "-C", "p", "--json").stdout)["suppressed"] == [
        top["id"]
    ]
    assert run_cli("-C", "p", "export", "m.onnx").exit_code == 0
    assert Path("m.onnx").is_file()

    overlay = Path(f"p/artifact-{top['id']}.png")
    result = json.loads(
        run_cli(
            "-C", "p", "--json", "compare", chess_directory / "test", "--overlay", overlay
        ).stdout
    )
    for part in result, result["overlay"]:
        gain = part["corrected"]["accuracy"] - part["original"]["accuracy"]
        assert gain == pytest.approx((part["fixed"] - part["broken"]) / part["images"])
    assert result["overlay"]["p_value"] < 1e-6


@pytest.mark.slow
def test_learn_without_arguments_repeats_run_in_moved_directory(run_cli, chess_directory):
    shutil.copytree(chess_directory, "a")
    run_cli(
        "-C",
        "a",
        "learn",
        MODEL_REFERENCE,
        "a/images",
        "--weights",
        "a/weights.safetensors",
        *SMALL_RUN_ARGUMENTS,
    )
    first = read_files(Path("a").rename("b"))
    Path("b/directions.safetensors").unlink()
    assert run_cli("-C", "b", "learn").exit_code == 0
    assert read_files(Path("b")) == first


def test_learn_backs_up_previous_correction(run_cli, project_directory):
    earlier = (project_directory / "directions.safetensors").read_bytes()
    assert run_cli("learn", "--layer", "blocks", "--concepts", 8).exit_code == 0
    assert not iid_correct.load("directions.safetensors").suppressed
    assert (project_directory / "directions.previous.safetensors").read_bytes() == earlier


def test_learn_continues_without_unmatched_labels(run_cli, tmp_path):
    for name in ("[bold]cat", "dog"):
        write_noise_images(tmp_path / "images" / name, 10, size=85)
    result = run_cli("learn", MODEL_REFERENCE, "images", *SMALL_RUN_ARGUMENTS)
    assert result.exit_code == 0
    assert "Continuing without labels" in result.stderr
    assert "'[bold]cat'" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("learn", MODEL_REFERENCE, "nowhere"), "nowhere does not exist"),
        (("learn", MODEL_REFERENCE, "empty"), "No images in empty"),
        (("learn", MODEL_REFERENCE, "pets", *SMALL_RUN_ARGUMENTS), "only 2 images"),
        (("learn", MODEL_REFERENCE, "pets"), "--size"),
        (("learn", "resnet", "pets"), "Unknown model 'resnet'"),
        (("learn", "timm:no_such_net", "pets"), "Cannot load the model"),
        (("learn", "torchvision:no_such_net", "pets"), "Cannot load the model"),
        (("learn", "gone.py:build", "pets"), "gone.py does not exist"),
        (("learn", "--layer", "top"), "blocks.3"),
        (("learn", "--size", "big"), "big"),
        (("learn", "--size", "8"), "--size"),
        (("learn", "--mean", "120,120,120"), "255"),
        (("learn", "--examples", "pets"), "pets has only 2 images. --examples needs 10"),
        (("learn", "--overlay", "gone.png"), "gone.png"),
        (("learn", "--weights", "iid-correct.toml"), "iid-correct.toml"),
        (("learn", "--classes", "iid-correct.toml"), "the model has 3"),
        (("learn", "--device", "abacus"), "abacus"),
        (("learn", "--fit", "best"), "best"),
        (("learn", "--method", "magic"), "nmf"),
        (("suppress", "9999"), "9999"),
        (("suppress", "logo"), "iid-correct label"),
        (("influence", "pets", "--cav", "filter"), "--examples"),
        (("influence", "pets", "--examples", "pets"), "too few images"),
        (("label", "pets"), "only 2 images"),
        (("export", "weights.safetensors"), "weights.safetensors"),
        (("find", "9999", "pets"), "There is no concept 9999"),
        (("find", "pets", "pets"), "only 2 patches"),
        (("explain", "gone.png"), "gone.png"),
        (("explain", "pets/cat/0.png", "--out", "pets/cat/0.png"), "another PNG"),
        (("compare", "pets"), "'cat'"),
        (("compare", "pets/cat", "--fail-under", "0.9"), "need labels"),
        (("compare", "pets", "--fail-under", "90"), "--fail-under must be in [0, 1]"),
        (("compare", "pets", "--a", "a.onnx"), "--a and --b"),
        (("compare", "pets", "--a", "a.onnx", "--b", "b.onnx"), "Cannot read a.onnx"),
        (("compare", "pets", "--a", "grpc://model", "--b", "b.onnx"), "/v2/models/NAME"),
        (("learn", "gone.onnx", "pets", *PREPROCESSING_ARGUMENTS), "Cannot read gone.onnx"),
        (("export",), "--triton"),
        (("export", "m.onnx", "--tensorrt"), "--triton"),
        (("export", "m.onnx", "--into", "iid-correct.toml"), "as ONNX"),
        (("export", "m.onnx", "--opset", "3"), "--opset must be in [11, 30]"),
        (("export", "--triton", "models", "--name", "../up"), "--name must consist of"),
        (("-C", "empty", "compare", "pets"), "iid-correct learn"),
        (("demo", "pets"), "pets contains other files"),
    ],
)
def test_invalid_input_prints_one_line_without_changing_files(
    run_cli, project_directory, arguments, expected_text
):
    (project_directory / "empty").mkdir()
    write_noise_images(project_directory / "pets/cat", 2)
    before, result = read_files(project_directory), run_cli(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 0)
    assert expected_text in result.stderr
    assert read_files(project_directory) == before


@pytest.mark.parametrize(
    ("line", "expected_text"), [("sead = 1", "sead"), ("seed = 'one'", "seed")]
)
def test_invalid_setting_error_names_key(run_cli, project_directory, line, expected_text):
    with (project_directory / "iid-correct.toml").open("a") as file:
        file.write(line)
    assert f"iid-correct.toml, {expected_text}: " in run_cli("learn").stderr


@pytest.mark.slow
def test_demo_prints_accuracy_gain(run_cli):
    result = run_cli("demo")
    assert result.exit_code == 0
    assert "It has learned the shortcut" in result.stdout
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line.strip()}
    before, after = (float(rows[name].split()[4].rstrip("%")) for name in ("original", "corrected"))
    assert after > 90 > before + 10
    assert Path("demo/model.onnx").is_file()


def test_run_demo_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(WriteError, match="contains other files"):
        iid_correct.run_demo(folder=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
