import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import iid_correct
from iid_correct.concepts.concepts import Concepts
from iid_correct.data.compositing import composite_overlay
from iid_correct.demo.pieces import render_watermark
from iid_correct.interpretability.attribution import compute_attributions
from tests.helpers import create_test_runner, is_watermarked


def compute_precision(matches, count):
    return sum(is_watermarked(match.path) for match in matches[:count]) / count


def test_find_by_id_matches_learned_positive_rate(learned, chess_model, chess_directory):
    top = learned.suspects[0]
    matches = iid_correct.find(learned, chess_model, top.id, chess_directory / "images")
    assert compute_precision(matches, 60) > 0.8
    assert sum(match.score > 0 for match in matches) / 450 == pytest.approx(top.share, abs=0.02)


@pytest.mark.real_data
def test_find_by_patches_ranks_marked_images_first(chess_directory, tmp_path):
    model = iid_correct.load_model("timm:resnet18.a1_in1k")
    learned = iid_correct.learn(
        model, chess_directory / "images", size=85, method="pca", concepts=8
    )
    for index in range(1, 12, 2):
        image = Image.open(chess_directory / f"images/rook-{index:03}.png")
        image.crop((4, 6, 56, 28)).save(tmp_path / f"{index}.png")
    assert (
        compute_precision(
            iid_correct.find(learned, model, tmp_path, chess_directory / "images"), 60
        )
        > 0.8
    )


def test_find_csv_escapes_formula_paths(run_cli, project_directory, chess_directory):
    Path("=cmd").mkdir()
    shutil.copy(chess_directory / "images/rook-001.png", '=cmd/a,"b".png')
    [row] = csv.DictReader(io.StringIO(run_cli("find", 0, "=cmd", "--all").stdout))
    assert row["path"] == './=cmd/a,"b".png'
    assert Path(row["path"]).is_file()


def test_attribution_equals_log_odds_difference():
    """Class 0 is the mean of the red channel, which is high only at the top left."""
    model = nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    pixels = torch.full((3, 8, 8), 0.5)
    pixels[0, :4, :4] = 1.0
    detectors = Concepts("0", 20 * torch.eye(3), torch.full((3,), 10.0), torch.eye(3))
    [red] = compute_attributions(create_test_runner(model, 8), pixels, detectors, range(5, 8))
    assert (red.id, red.effect) == (5, pytest.approx(0.5, abs=1e-4))
    assert (red.heatmap > 0).equal(pixels[0] > 0.5)


def test_explain_command_lists_effects_by_magnitude(run_cli, project_directory, chess_directory):
    result = json.loads(
        run_cli("explain", chess_directory / "images/rook-001.png", "--json").stdout
    )
    magnitudes = [abs(concept["effect"]) for concept in result["concepts"]]
    assert result["prediction"] == "rook"
    assert magnitudes == sorted(magnitudes, reverse=True) != []
    assert Image.open("explanation.png").width > 500


def test_explain_attributes_wrong_prediction_to_watermark(learned, chess_model, chess_directory):
    def explain_image(image):
        result = iid_correct.explain(learned, chess_model, image)
        suspect_ids = {learned.suspects[0].id, *learned.suspects[0].members}
        return result.prediction, sum(c.effect for c in result.concepts if c.id in suspect_ids)

    image = Image.open(chess_directory / "test/bishop/bishop-000.png")
    prediction, effect = explain_image(composite_overlay(image, render_watermark()))
    assert prediction == "rook"
    assert effect > 1 > abs(explain_image(image)[1])
