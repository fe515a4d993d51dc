import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import iid_correct
from iid_correct.concepts.concepts import Concepts
from iid_correct.data.decoding import convert_to_image
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from iid_correct.demo.pieces import render_watermark
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.interpretability.dissection import AnnotatedSamples, Dissection
from iid_correct.interpretability.naming import compute_s3
from iid_correct.interpretability.rcav import (
    compute_paper_significance,
    is_pattern_more_influential,
)
from iid_correct.interpretability.significance import compute_null_count, compute_p_values
from iid_correct.interpretability.tcav import CAV_ESTIMATORS
from iid_correct.numerics.statistics import SIGNIFICANCE_LEVEL
from tests.helpers import (
    cache_pixels,
    create_test_runner,
    make_random_correction,
    make_random_images,
)

PREPROCESSING_OPTIONS = {"size": 16, "mean": (0.5,) * 3, "std": (0.25,) * 3}


@pytest.fixture
def color_model():
    """Class 0 is red less green, and class 1 the opposite. Blue does nothing."""
    head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[1.0, -1, 0], [-1, 1, 0]])
    return nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def save_images(pixels, directory):
    directory.mkdir(parents=True)
    for index, image in enumerate(pixels):
        convert_to_image(image).save(directory / f"{index}.png")
    return directory


def test_rcav_separates_influential_from_inert_direction(color_model, tmp_path):
    signals = torch.tensor([[0.5**0.5, -(0.5**0.5), 0], [0, 0, 1]])
    concepts = Concepts("0", signals.T, torch.zeros(2), signals)
    correction = replace(make_random_correction(color_model, [], 16), concepts=(concepts,))
    result = iid_correct.rcav(
        correction, color_model, save_images(make_random_images(60, 16), tmp_path / "a"), [0, 1]
    )
    assert [response.score for response in result.responses] == pytest.approx([1, -1, 0, 0])
    assert [response.significant for response in result.responses] == [True, True, False, False]


def test_rcav_of_watermark_direction_raises_only_rook(learned, chess_model, chess_directory):
    """Along the direction in which the stamp really moves the last layer."""
    loader = ImageLoader(
        open_images(chess_directory / "test"),
        preprocessing := learned.preprocessing,
        render_watermark(),
    )
    [items] = loader.iter_batches(range(0, 300, 5), 60)
    clean, marked = (
        chess_model.blocks(preprocessing.normalize(stack_pixels(pixels))).detach().mean((0, 2, 3))
        for pixels in ([item.pixels for item in items], [item.overlaid_pixels for item in items])
    )
    signal = nn.functional.normalize((marked - clean)[None])
    concepts = Concepts("blocks", signal.T, torch.zeros(1), signal)
    correction = replace(learned, concepts=(concepts,), suspects=())
    bishop, knight, rook = iid_correct.rcav(
        correction, chess_model, chess_directory / "test", [0]
    ).responses
    assert max(bishop.score, knight.score) < 0 < rook.score


def test_rcav_defaults_to_last_layer_of_top_suspect(learned, chess_model, chess_directory):
    top, (first, *_) = (
        learned.suspects[0],
        iid_correct.rcav(learned, chess_model, chess_directory / "test").responses,
    )
    assert first.concept in (top.id, *top.members)
    assert first.layer == "blocks"


@pytest.mark.parametrize("cav", ["pattern", "filter"])
def test_tcav_separates_used_from_unused_color(color_model, cav, tmp_path):
    for name, channel in (("red", 0), ("blue", 2)):
        pixels = make_random_images(20, 16, seed=1)
        pixels[:, channel] += 0.5
        save_images(pixels, tmp_path / "concepts" / name)
    images = save_images(make_random_images(120, 16), tmp_path / "images")
    options = {"layer": "0", "cav": cav, "targets": ["0", "1"], **PREPROCESSING_OPTIONS}
    blue, _, *red = iid_correct.tcav(
        color_model, images, tmp_path / "concepts", **options
    ).responses
    assert [response.score for response in red] == pytest.approx([1, 0])
    assert red[0].effect > 0.6
    assert abs(blue.effect) < 0.2
    assert not blue.significant


def test_cav_estimators_match_definitions():
    noise = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    control = 3 * noise[:, :1] + 0.3 * noise[:, 1:] + torch.tensor([0.0, 4])
    concept = control + torch.tensor([3.0, 0])
    found = {name: estimate(concept, control).tolist() for name, estimate in CAV_ESTIMATORS.items()}
    assert found["pattern"] == pytest.approx([1, 0], abs=0.15)
    assert found["filter"] == pytest.approx([0.75, -0.65], abs=0.1)
    assert found["multi"] == pytest.approx([0.6, 0.8], abs=0.1)


def test_p_values_keep_significance_level_unlike_paper_test():
    draws = torch.randn(1000, 101, 10, generator=torch.Generator().manual_seed(0))
    ours = sum(
        bool(compute_p_values(effects[0], effects[1:], 1).min() <= SIGNIFICANCE_LEVEL)
        for effects in draws
    )
    published = sum(
        bool(compute_paper_significance(effects[:1], effects[1:], 10).any()) for effects in draws
    )
    assert 25 < ours < 70 < published


def test_null_count_allows_significance_for_many_concepts():
    nulls = torch.randn(
        compute_null_count(30, InterpretabilityConfig()),
        2,
        generator=torch.Generator().manual_seed(0),
    )
    assert (
        compute_p_values(torch.tensor([50.0, 0]), nulls, 30) <= SIGNIFICANCE_LEVEL
    ).tolist() == [True, False]


def test_pattern_cav_must_exceed_every_signal_vector():
    signals = torch.tensor([[0.2, 0.9], [-0.5, 0.1]])
    assert is_pattern_more_influential(signals, torch.tensor([0.6, 0.6])).tolist() == [True, False]


def test_influence_command_reports_rcav_and_tcav_scores(
    run_cli, project_directory, chess_directory
):
    result = json.loads(run_cli("influence", chess_directory / "test", "--json").stdout)
    assert [response["target"] for response in result["responses"]] == ["bishop", "knight", "rook"]
    arguments = (
        chess_directory / "images",
        "--examples",
        chess_directory / "test",
        "--layer",
        "blocks.3",
    )
    responses = json.loads(run_cli("influence", *arguments, "--json").stdout)["responses"]
    *others, rook_on_rook = (response for response in responses if response["concept"] == "rook")
    assert rook_on_rook["score"] > 0.8
    assert rook_on_rook["effect"] > max(0, *(response["effect"] for response in others))
    assert f"{rook_on_rook['effect']:+.3f}" in run_cli("influence", *arguments).stdout


@pytest.mark.parametrize(("signal", "expected"), [([0.0, 0, 1], 1), ([1.0, 0, 0], 0)])
def test_s3_is_one_when_only_the_pattern_cav_is_influential(signal, expected, color_model):
    runner = create_test_runner(color_model, 16)
    samples, signals = (
        cache_pixels(runner, make_random_images(60, 16), ["0"]),
        torch.tensor([signal]),
    )
    is_red = torch.tensor([[True], [False]])
    training = AnnotatedSamples(is_red * torch.tensor([1.0, 0, 0]), None, is_red)
    concepts, dissection = (
        Concepts("0", signals.T, torch.zeros(1), signals),
        Dissection([0], [], {}),
    )
    assert (
        compute_s3(runner, samples, concepts, dissection, training, InterpretabilityConfig())
        == expected
    )
