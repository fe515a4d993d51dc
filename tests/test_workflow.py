import copy
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

import iid_correct
from iid_correct import InputError
from iid_correct.api.context import LearningContext
from iid_correct.correction.operator import merge_operators_by_layer
from iid_correct.data.compositing import (
    composite_overlay,
    composite_pixels,
    open_overlay,
    premultiply_alpha,
)
from iid_correct.data.decoding import convert_to_pixels
from iid_correct.demo.pieces import render_watermark
from iid_correct.detection.effects import Positives
from iid_correct.fitting.calibration import calibrate_biases, predict_logits
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.target import Target
from tests.helpers import (
    CHESS_OPTIONS,
    SMALL_RUN_OPTIONS,
    cache_pixels,
    compute_clean_loss,
    compute_recovery,
    create_test_runner,
    is_watermarked,
    make_random_correction,
    make_random_images,
)


def compare_with_overlay(correction, model, chess_directory):
    return iid_correct.compare(
        correction, model, chess_directory / "test", overlay=chess_directory / "watermark.png"
    )


def copy_images(chess_directory, directory, predicate, limit=None):
    directory.mkdir()
    for path in sorted(filter(predicate, (chess_directory / "images").iterdir()))[:limit]:
        shutil.copy(path, directory)
    return directory


def test_learn_ranks_watermark_first_without_suppressing(learned, chess_model, chess_directory):
    top = learned.suspects[0]
    assert (
        sum(
            map(is_watermarked, iid_correct.top_images(learned, chess_directory / "images")[top.id])
        )
        >= 8
    )
    assert top.share == pytest.approx(1 / 6, abs=0.05)
    assert top.towards == (2,) != top.away[:1]
    assert learned.suppressed == ()
    with pytest.raises(InputError, match=rf"`suppress\(\)` with id {top.id}"):
        learned.attach(chess_model)


def test_suppress_restores_accuracy_with_small_clean_loss(corrected, chess_model, chess_directory):
    result = compare_with_overlay(corrected, chess_model, chess_directory)
    assert compute_recovery(result) > 0.85
    assert compute_clean_loss(result) < 0.02
    assert result.agreement >= 0.99  # The guard's limit, on images that it has not seen.


def test_estimated_artifact_causes_same_accuracy_loss(corrected, chess_model, chess_directory):
    [image] = corrected.artifacts.values()
    estimated = iid_correct.compare(
        corrected, chess_model, chess_directory / "test", overlay=image
    ).overlay
    real = compare_with_overlay(corrected, chess_model, chess_directory).overlay
    assert estimated.original.accuracy == pytest.approx(real.original.accuracy, abs=0.15)


def test_paper_fit_uses_one_detector_and_its_signal(learned, chess_model, chess_directory):
    top = learned.suspects[0]
    correction = iid_correct.suppress(
        learned, chess_model, chess_directory / "images", [top.id], fit="paper"
    )
    [operator] = correction.operators
    concepts = [learned.get_concept(key) for key in (top.id, *top.members)]
    [concept] = [concept for concept in concepts if concept.filters.equal(operator.filters)]
    assert torch.cosine_similarity(operator.shifts, concept.signals) > 0.999
    assert correction.evaluation.method == "paper"


@pytest.mark.slow
def test_examples_work_without_marked_learning_images(chess_model, chess_directory, tmp_path):
    clean = copy_images(chess_directory, tmp_path / "clean", lambda path: not is_watermarked(path))
    examples = copy_images(chess_directory, tmp_path / "examples", is_watermarked, 20)
    correction = iid_correct.learn(chess_model, clean, examples=examples, **CHESS_OPTIONS)
    assert compute_recovery(compare_with_overlay(correction, chess_model, chess_directory)) > 0.85


def test_unrelated_examples_suppress_nothing(chess_model, chess_directory, tmp_path):
    examples = copy_images(
        chess_directory, tmp_path / "examples", lambda path: int(path.stem[-3:]) % 21 == 0
    )
    assert (
        iid_correct.learn(
            chess_model, chess_directory / "images", examples=examples, **SMALL_RUN_OPTIONS
        ).suppressed
        == ()
    )


@pytest.mark.slow
def test_overlay_works_on_clean_images(chess_model, chess_directory, tmp_path):
    clean = copy_images(chess_directory, tmp_path / "clean", lambda path: not is_watermarked(path))
    correction = iid_correct.learn(
        chess_model, clean, overlay=chess_directory / "watermark.png", **CHESS_OPTIONS
    )
    assert compute_recovery(compare_with_overlay(correction, chess_model, chess_directory)) > 0.85


@pytest.mark.slow
def test_labels_select_shortcut_that_lowers_accuracy(chess_model, chess_directory, tmp_path):
    overlay, rows = open_overlay(chess_directory / "watermark.png"), ["path,label"]
    for index, path in enumerate(sorted((chess_directory / "images").iterdir())):
        image = Image.open(path)
        (composite_overlay(image, overlay) if index % 3 == 0 else image).save(tmp_path / path.name)
        rows.append(f"{path.name},{path.name.split('-')[0]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    correction = iid_correct.learn(chess_model, tmp_path / "labels.csv", **CHESS_OPTIONS)
    assert len(correction.suppressed) == 1
    assert compute_recovery(compare_with_overlay(correction, chess_model, chess_directory)) > 0.8


@pytest.mark.slow
def test_labels_suppress_nothing_on_clean_images(chess_model, chess_directory):
    assert (
        iid_correct.learn(chess_model, chess_directory / "test", **CHESS_OPTIONS).suppressed == ()
    )


def test_calibration_weakens_harmful_operator(learned, chess_model, chess_directory):
    context = LearningContext.from_correction(
        learned, chess_model, chess_directory / "test", "cpu", 0
    )
    runner, samples, config = context.runner, context.samples, FittingConfig()
    [operator] = make_random_correction(chess_model, ["blocks.3"], 85).operators
    harmful = [replace(operator, shifts=100 * operator.shifts)]
    result = calibrate_biases(runner, samples, samples.all_indices, harmful, config)
    logits = runner.predict_pixels(samples.pixels, merge_operators_by_layer(result.operators))
    change_rate = float((logits.argmax(1) != samples.logits.argmax(1)).float().mean())
    assert result.uncalibrated_change_rate > 0.2
    assert change_rate == pytest.approx(result.change_rate)
    assert result.change_rate <= 0.01
    disabled = replace(config, bias_offsets=())
    forced = calibrate_biases(runner, samples, samples.all_indices, harmful, disabled)
    assert forced.change_rate == result.uncalibrated_change_rate


def test_predict_logits_matches_pixels_on_near_ties(cnn_model, correction):
    runner = create_test_runner(cnn_model, 24)
    pixels = (0.5 + make_random_images(400, 24) / 400).half()  # nearly identical images
    interventions = merge_operators_by_layer(correction.operators)
    cnn_model[-1].bias -= runner.predict_pixels(pixels, interventions).mean(0)
    samples = cache_pixels(runner, pixels, ["2"])
    expected = runner.predict_pixels(pixels, interventions).argmax(1)
    assert (
        runner.predict_cached(samples, samples.all_indices, interventions).argmax(1) != expected
    ).any()
    logits = predict_logits(
        runner, samples, samples.all_indices, correction.operators, FittingConfig()
    )
    assert logits.argmax(1).equal(expected)


@pytest.mark.slow
def test_fitter_falls_back_when_calibration_disables_best_candidate(
    learned, corrected, chess_model, chess_directory, monkeypatch
):
    def disable_best(runner, samples, indices, operators, config):
        if [op.layer for op in operators] == [op.layer for op in corrected.operators]:
            operators = [replace(op, biases=op.biases + 1e4) for op in operators]
        return calibrate_biases(runner, samples, indices, operators, config)

    monkeypatch.setattr("iid_correct.fitting.fitter.calibrate_biases", disable_best)
    second = iid_correct.suppress(
        learned, chess_model, chess_directory / "images", corrected.suppressed
    )
    assert second.evaluation.method == "refined"
    assert compute_recovery(compare_with_overlay(second, chess_model, chess_directory)) > 0.9


@pytest.mark.slow
def test_learn_leaves_model_and_global_rng_unchanged(chess_model, chess_directory):
    chess_model.train()
    chess_model.head.requires_grad_(False)
    before, state = copy.deepcopy(chess_model), torch.get_rng_state()
    with torch.inference_mode():
        iid_correct.learn(
            chess_model,
            chess_directory / "images",
            overlay=chess_directory / "watermark.png",
            **SMALL_RUN_OPTIONS,
        )
    assert torch.get_rng_state().equal(state)
    assert all(module.training and not module._forward_hooks for module in chess_model.modules())
    for new, old in zip(chess_model.parameters(), before.parameters(), strict=True):
        assert (new.requires_grad, new.grad, new.stride()) == (
            old.requires_grad,
            None,
            old.stride(),
        )
        assert new.equal(old)


@pytest.mark.slow
def test_same_seed_gives_same_bytes(chess_model, chess_directory):
    def file(seed):
        options = {**SMALL_RUN_OPTIONS, "overlay": chess_directory / "watermark.png", "seed": seed}
        return iid_correct.learn(chess_model, chess_directory / "test", **options).to_bytes()

    assert file(1) == file(1) != file(2)


def test_compare_rejects_other_weights(corrected, chess_model, chess_directory):
    chess_model.head[2].weight.data.neg_()
    with pytest.raises(InputError, match="other weights"):
        iid_correct.compare(corrected, chess_model, chess_directory / "test")


@pytest.mark.slow
def test_absence_of_common_mark_is_not_suspect(chess_model, chess_directory, tmp_path):
    images = copy_images(chess_directory, tmp_path / "images", lambda entry: "rook" in entry.name)
    correction = iid_correct.learn(chess_model, images, **CHESS_OPTIONS)
    top = iid_correct.top_images(correction, images)
    plain = [top[suspect.id] for suspect in correction.suspects if suspect.score > 0.8]
    assert [sum(map(is_watermarked, paths)) >= 8 for paths in plain] == [True]


@pytest.mark.slow
def test_custom_pair_generator_is_fitted_without_concept(learned, chess_model, chess_directory):
    class WatermarkGenerator:
        kind = "custom"
        overlay = premultiply_alpha(convert_to_pixels(render_watermark(), learned.preprocessing))

        def generate_counterfactual(self, pixels, rng):
            return composite_pixels(pixels, self.overlay)

    context = LearningContext.from_correction(
        learned, chess_model, chess_directory / "images", "cpu", 0
    )
    positive_mask = context.score_concepts(learned)[learned.suspects[0].id].positive_mask
    positives = Positives(context.samples, positive_mask.nonzero()[:, 0])
    target = Target(positives, positive_mask, WatermarkGenerator())
    result = context.create_fitter(learned, None, "auto", force=False).fit_targets([target])
    correction = replace(learned, operators=result.operators)
    assert result.evaluation.pairs == ("custom",)
    assert compute_recovery(compare_with_overlay(correction, chess_model, chess_directory)) > 0.85
