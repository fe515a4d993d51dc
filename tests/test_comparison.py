import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from torchvision.datasets import ImageFolder

import iid_correct
from iid_correct.data.classes import Classes
from iid_correct.data.compositing import composite_overlay, open_overlay
from iid_correct.data.decoding import convert_to_pixels
from iid_correct.errors import ParameterError
from iid_correct.evaluation.results import ModelMetrics, summarize_predictions
from iid_correct.numerics.statistics import compute_auroc


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_summary_statistics_match_scipy(pairs):
    before, after = torch.tensor(pairs).T
    names, targets = [*map(str, range(len(pairs)))], torch.arange(len(pairs)) % 2
    result = summarize_predictions(
        targets ^ ~torch.stack([before, after]), targets, names, Classes(count=2)
    )
    assert (result.fixed, result.broken) == (pairs.count((False, True)), pairs.count((True, False)))
    changed = result.fixed + result.broken
    assert result.p_value == pytest.approx(
        binomtest(result.fixed, changed).pvalue if changed else 1
    )
    interval = binomtest(int(after.sum()), len(pairs)).proportion_ci()
    assert result.corrected.interval == pytest.approx(tuple(interval))
    assert sum(subset.images * subset.corrected for subset in result.classes) == pytest.approx(
        int(after.sum())
    )


def test_compare_matches_plain_loop_over_hooked_model(corrected, chess_model, chess_directory):
    result = iid_correct.compare(
        corrected, chess_model, chess_directory / "test", overlay=chess_directory / "watermark.png"
    )
    overlay, preprocessing = (
        open_overlay(chess_directory / "watermark.png"),
        corrected.preprocessing,
    )
    images, labels = zip(*ImageFolder(chess_directory / "test"), strict=True)
    inputs = preprocessing.normalize(
        torch.stack(
            [
                convert_to_pixels(composite_overlay(image, overlay), preprocessing)
                for image in images
            ]
        )
    )
    before = chess_model(inputs).argmax(1) == torch.tensor(labels)
    with corrected.attach(chess_model):
        after = chess_model(inputs).argmax(1) == torch.tensor(labels)
    assert result.overlay.original.accuracy == pytest.approx(before.float().mean())
    assert result.overlay.corrected.accuracy == pytest.approx(after.float().mean())
    assert result.overlay.fixed == len(result.overlay.fixed_images) == (after & ~before).sum() > 0


def test_compare_gives_same_metrics_for_dataset_as_directory(
    corrected, chess_model, chess_directory
):
    preprocessing = corrected.preprocessing
    tensors = ImageFolder(
        chess_directory / "test",
        lambda image: preprocessing.normalize(convert_to_pixels(image, preprocessing)),
    )
    expected = iid_correct.compare(corrected, chess_model, chess_directory / "test")
    for dataset in ImageFolder(chess_directory / "test"), tensors:
        assert iid_correct.compare(corrected, chess_model, dataset).classes == expected.classes


@given(st.lists(st.integers(0, 5), min_size=2, max_size=40), st.integers(1, 39))
def test_auroc_equals_fraction_of_ordered_pairs(scores, positive_count):
    positives, negatives = (
        torch.tensor(scores).float().tensor_split([min(positive_count, len(scores) - 1)])
    )
    expected = (positives[:, None] - negatives).sign().mean() / 2 + 0.5
    assert compute_auroc(positives, negatives) == pytest.approx(expected)


def test_limits_report_each_violation():
    original, corrected = ModelMetrics(accuracy=0.9), ModelMetrics(accuracy=0.8)
    result = iid_correct.Comparison(
        images=10, agreement=0.9, changed_images=(), original=original, corrected=corrected
    )
    assert iid_correct.Limits(fail_under=0.8, max_drop=0.1).missed(result) == []
    assert iid_correct.Limits(fail_under=0.85, max_drop=0.05).missed(result) == [
        "Accuracy as given is 80.00%, under 85.00%.",
        "Accuracy as given drops by 10.00%, over 5.00%.",
    ]
    with pytest.raises(ParameterError, match=r"`max_drop` must be in \[0, 1\], got 5"):
        iid_correct.Limits(max_drop=5)
