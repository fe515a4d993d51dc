import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from iid_correct.data.decoding import convert_to_pixels, open_image
from iid_correct.demo.dataset import MODEL_REFERENCE, PREPROCESSING

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_synthetic_example_recovers_true_signals(monkeypatch, capsys):
    run_example("synthetic.py", [], monkeypatch)
    lines = capsys.readouterr().out.splitlines()
    rows = {line[:14].strip(): [*map(float, line[14:].split())] for line in lines}
    assert min(rows["signal vector"]) >= 0.98
    assert min(rows["IoU"]) >= 0.97
    assert max(rows["filter"] + rows["Pattern-CAV"]) < 0.9


def test_serving_example_splits_requests_between_arms(
    project_directory, chess_directory, chess_model, monkeypatch
):
    files = (
        project_directory / "directions.safetensors",
        project_directory / "weights.safetensors",
    )
    classifier = run_example("serve_with_hook.py", [MODEL_REFERENCE, *files], monkeypatch)[
        "classifier"
    ]
    inputs = PREPROCESSING.normalize(
        convert_to_pixels(open_image(chess_directory / "images/rook-001.png"), PREPROCESSING)
    )[None]
    arms = dict(classifier.predict(str(index), inputs) for index in range(20))
    assert arms["original"].equal(chess_model(inputs))
    assert not torch.allclose(arms["corrected"], arms["original"], atol=0.1)


@pytest.mark.slow
def test_seismic_example_beats_image_level_labels(data_directory, monkeypatch, capsys):
    run_example("seismic.py", [data_directory / "seismic"], monkeypatch)
    accuracies = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    orthogonal_sparse, sparse, plain, image_labels = accuracies
    assert min(orthogonal_sparse, sparse) > max(plain, image_labels) + 1
    assert image_labels == 75


@pytest.mark.slow
def test_texture_example_links_stripes_to_zebra(data_directory, monkeypatch):
    result = run_example("texture_or_shape.py", [data_directory / "flowers/test"], monkeypatch)
    assert result["responses"]["zebra", "stripes"].score > 0.7
