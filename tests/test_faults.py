"""Interrupted writes, oversized files, and models and images that are degenerate."""

import errno
import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from torch import nn

import iid_correct
from iid_correct import InputError
from tests.helpers import build_small_cnn, read_files, write_noise_images

LEARN_ARGUMENTS = ("learn", "--layer", "blocks", "--concepts", 4)
TINY_PREPROCESSING = {"size": 24, "mean": (0.5,) * 3, "std": (0.5,) * 3}


@pytest.mark.parametrize(
    ("failure", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 1)]
)
def test_interrupted_write_leaves_files_unchanged(
    failure, code, run_cli, project_directory, monkeypatch
):
    before, write = read_files(project_directory), Path.write_bytes

    def fail_during_write(path, content):
        write(path, content[: len(content) // 2] if path.suffix == ".toml" else content)
        if path.suffix == ".toml":
            raise failure

    monkeypatch.setattr(Path, "write_bytes", fail_during_write)
    assert run_cli(*LEARN_ARGUMENTS).exit_code == code
    assert read_files(project_directory) == before
    assert not [*project_directory.glob(".iid-correct-*")]


def test_sigkill_during_write_leaves_file_intact(tmp_path):
    (path := tmp_path / "file").write_text("old")
    script = (
        "import os, pathlib, sys, iid_correct.utils.filesystem as filesystem\n"
        "with filesystem.write_atomically(pathlib.Path(sys.argv[1])) as path:\n"
        "    path.write_text('ne'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_text() == "old"


def test_files_from_different_runs_are_detected(run_cli, project_directory, chess_directory):
    earlier = (project_directory / "directions.safetensors").read_bytes()
    assert run_cli(*LEARN_ARGUMENTS).exit_code == 0
    (project_directory / "directions.safetensors").write_bytes(earlier)
    assert "come from different runs" in run_cli("compare", chess_directory / "test").stderr
    lines = (settings := project_directory / "iid-correct.toml").read_text().splitlines()
    settings.write_text("\n".join(setting for setting in lines if not setting.startswith("run =")))
    result = run_cli("compare", chess_directory / "test")
    assert result.exit_code == 0
    assert "report.html shows another run" in result.stderr


def test_learn_with_new_evidence_backs_up_previous_correction(
    run_cli, project_directory, chess_directory
):
    earlier = (project_directory / "directions.safetensors").read_bytes()
    (project_directory / "artifact-999.png").touch()
    result = run_cli(*LEARN_ARGUMENTS, "--overlay", chess_directory / "watermark.png")
    assert iid_correct.load("directions.safetensors").suppressed
    assert (project_directory / "directions.previous.safetensors").read_bytes() == earlier
    assert "is kept as" in result.stderr
    assert "artifact-999.png is from an earlier run" in result.stderr


def test_oversized_file_is_rejected_without_allocation(tmp_path):
    with safe_open(Path(__file__).parent / "data/format-1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["iid_correct"])
    side, entries, end = 20_000, {}, 0
    header["concepts"][0] |= {"channels": side, "count": side}
    for part, shape in ("filters", [side] * 2), ("biases", [side]), ("signals", [side] * 2):
        start, end = end, end + 4 * side ** len(shape)
        entries[f"concepts.0.{part}"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [start, end],
        }
    head = json.dumps(entries | {"__metadata__": {"iid_correct": json.dumps(header)}}).encode()
    with (path := tmp_path / "huge.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(head)) + head)
        file.truncate(8 + len(head) + end)  # 3.2 GB of zeros, which take no room on the disk
    script = (
        "import resource, sys, iid_correct\n"
        "load = iid_correct.load\n"
        "used = int(open('/proc/self/statm').read().split()[5]) * resource.getpagesize()\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28,) * 2)\n"
        "load(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "FileFormatError" in result.stderr.splitlines()[-1]
    with pytest.raises(InputError, match="larger than any file"):
        iid_correct.load(path)


def test_oversized_image_is_skipped_before_decoding(tmp_path, caplog):
    Image.new("1", (9000, 9000)).save(path := write_noise_images(tmp_path, 24) / "huge.png")
    os.truncate(path, 100)  # Decoding it would fail for another reason.
    iid_correct.learn(build_small_cnn(), tmp_path, concepts=4, **TINY_PREPROCESSING)
    assert "more than 80,000,000 pixels" in caplog.text


@pytest.mark.parametrize(
    ("weight", "images", "options", "message"),
    [
        (torch.nan, 20, {}, "NaN"),
        (0.0, 20, {}, "are constant"),
        (None, 3, {}, "only 3 images"),
        (None, 20, {"concepts": 4000, "layers": ["4"]}, "more than the 2420 patches"),
    ],
)
def test_degenerate_input_error_names_cause(weight, images, options, message, tmp_path):
    model = build_small_cnn()
    if weight is not None:
        nn.init.constant_(model[0].weight, weight)
    with pytest.raises(InputError, match=message):
        iid_correct.learn(
            model, write_noise_images(tmp_path, images), **TINY_PREPROCESSING, **options
        )
