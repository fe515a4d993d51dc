import json

import numpy as np
import pytest
import torch
from PIL import Image

import iid_correct
from iid_correct import InputError
from iid_correct.data.annotations import read_masks
from iid_correct.data.sources import open_images
from iid_correct.interpretability.dissection import (
    AnnotatedSamples,
    compute_detector_metrics,
    dissect_detectors,
)
from tests.helpers import is_watermarked, make_preprocessing, write_noise_images


def test_detector_metrics_match_definitions():
    scores = compute_detector_metrics(
        torch.tensor([3.0, 2, -1, -2, -3]), torch.tensor([1, 0, 1, 1, 0]).bool()
    )
    expected = (1 / 4, 1 / 2, 1 / 3, 2 / 5, (1 + 2 / 3 + 3 / 4) / 3)
    assert tuple(scores.model_dump().values()) == pytest.approx(expected)


def test_linear_or_combines_partial_detectors():
    position = torch.arange(400) % 4
    truth = torch.stack([position < 2, position == 3], 1)
    logits = torch.tensor([[1.0, -1, -9], [-1, 1, -9], [-5, -5, -9], [-5, -5, 1]])[position]
    samples = AnnotatedSamples(torch.eye(4)[position], logits, truth)
    dissection = dissect_detectors(samples, samples)
    assert (dissection.name_indices, dissection.compute_s1(), dissection.compute_s2()) == (
        [0, 0, 1],
        2,
        1.5,
    )
    ious = {name: scores.iou for name, scores in dissection.variants.items()}
    assert ious == pytest.approx(
        {"individual": 2 / 3, "Linear-OR": 1, "supervised thresholds": 1, "IBD": 1}
    )


def test_mask_encodings_read_identically(tmp_path):
    inside = np.zeros((24, 24), np.uint8)
    inside[4:12, 6:20] = 1
    red = np.stack([np.full_like(inside, 255), 0 * inside, 0 * inside, 255 * inside], 2)
    forms = {"ones": inside, "white": 255 * inside, "bits": inside > 0, "alpha": red}
    for name, values in forms.items():
        (tmp_path / "masks" / name).mkdir(parents=True)
        Image.fromarray(values).save(tmp_path / "masks" / name / "1.png")
    source = open_images(write_noise_images(tmp_path / "images", 2))
    for mask in read_masks(tmp_path / "masks", source, [1, 0], make_preprocessing(24)).values():
        assert mask.equal(torch.tensor(np.stack([inside, 0 * inside])).bool())
    (tmp_path / "masks/ones/1.png").rename(tmp_path / "masks/ones/1_mask.png")
    with pytest.raises(InputError, match=r"1_mask\.png match no image"):
        read_masks(tmp_path / "masks", source, [1, 0], make_preprocessing(24))


@pytest.mark.slow
def test_label_from_masks_gives_name_that_suppress_accepts(
    run_cli, project_directory, chess_directory, learned
):
    (masks := project_directory / "masks/<b>the word").mkdir(parents=True)
    for path in filter(is_watermarked, (chess_directory / "images").iterdir()):
        mask = Image.new("L", (85, 85))
        mask.paste(255, (6, 8, 54, 26))
        mask.save(masks / path.name)
    result = json.loads(
        run_cli("label", chess_directory / "images", "--masks", "masks", "--s3", "--json").stdout
    )
    chance_iou = 48 * 18 / 85**2 / 6  # the masks' share of all pixels
    assert max(layer["s2"] for layer in result["layers"]) > 5 * chance_iou
    assert all(0 <= layer["s3"] <= 1 for layer in result["layers"])
    assert "&lt;b&gt;the word" in (project_directory / "report.html").read_text()
    assert iid_correct.load("directions.safetensors").operators
    result = json.loads(run_cli("suppress", "<b>the word", "--json").stdout)
    assert result["suppressed"][0] in (learned.suspects[0].id, *learned.suspects[0].members)


def test_label_from_tags_names_watermark(learned, chess_model, chess_directory, tmp_path):
    paths = sorted((chess_directory / "images").iterdir())
    rows = [f"{path},{path.stem[:-4]}{'; word' * is_watermarked(path)}" for path in paths]
    (table := tmp_path / "tags.csv").write_text("\n".join(["path,label", *rows]))
    name = iid_correct.label(learned, chess_model, table).correction.names[learned.suspects[0].id]
    assert (name.text, name.iou > 0.6) == ("word", True)
