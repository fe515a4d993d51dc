import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import iid_correct
from iid_correct import InputError
from iid_correct.utils.filesystem import write_files
from tests.helpers import load_and_verify_pinned_format

DATA = Path(__file__).parent / "data"


def rewrite_file(source, target, change):
    with safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["iid_correct"])
    tensors = load_file(source)
    change(header, tensors)
    save_file(tensors, target, {"iid_correct": json.dumps(header)})
    return target


def test_format_1_file_reproduces_pinned_outputs():
    correction = load_and_verify_pinned_format(1)
    assert correction.classes.names == ("a", "b", "c")
    assert correction.suppressed == (correction.suspects[0].id,)
    assert correction.evaluation.pairs == ("overlay",)
    assert [len(concepts) for concepts in correction.concepts] == [4, 4, 1]


def test_save_load_round_trip_preserves_bytes(corrected, tmp_path):
    corrected.save(tmp_path / "d.safetensors")
    assert iid_correct.load(tmp_path / "d.safetensors").to_bytes() == corrected.to_bytes()


def test_saved_file_contains_no_path_or_code_reference(corrected, chess_directory):
    content = corrected.to_bytes()
    for secret in (chess_directory.name, ".png", "chess_net"):
        assert secret.encode() not in content


@pytest.mark.parametrize("kept", [0, 7, 200, -1])
def test_truncated_file_error_names_file(kept, tmp_path):
    (path := tmp_path / "cut.safetensors").write_bytes(
        (DATA / "format-1.safetensors").read_bytes()[:kept]
    )
    with pytest.raises(InputError, match=r"cut\.safetensors is truncated"):
        iid_correct.load(path)


def test_foreign_file_is_rejected():
    with pytest.raises(InputError, match="was not written by iid-correct"):
        iid_correct.load(DATA / "format-1-model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=99), "newer format 99. Upgrade"),
        (lambda header, _: header.update(suppressed=[999]), "concept that it does not contain"),
        (lambda header, _: header["operators"][0].update(count=3), "shape"),
        (lambda _, tensors: tensors["operators.0.shifts"].fill_(torch.nan), "finite"),
        (lambda _, tensors: tensors.pop("operators.0.biases"), "corrupt"),
    ],
)
def test_inconsistent_file_is_rejected(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        iid_correct.load(rewrite_file(DATA / "format-1.safetensors", tmp_path / "d", change))


def test_failed_write_replaces_no_file(tmp_path):
    (first := tmp_path / "first").write_bytes(b"old")
    with pytest.raises(InputError, match="Cannot write"):
        write_files({first: b"new", first / "inside-a-file": b"new"})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
