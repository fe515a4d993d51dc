"""Backgrounds and class labels, from images to an exported file."""

import csv

import pytest
import torch

import iid_correct
from iid_correct import InputError
from iid_correct.activations.runner import ModelRunner
from iid_correct.detection.label_screening import find_overreliance
from iid_correct.numerics.statistics import create_rng
from tests import shapes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def training_images():
    return shapes.draw_images(300, seed=0, agreement=0.97)


@pytest.fixture(scope="module")
def balanced_images():
    return shapes.draw_images(400, seed=1)


@pytest.fixture(scope="module")
def biased_model(training_images):
    return shapes.train_model(training_images[0], training_images[1])


@pytest.fixture(scope="module")
def unlabeled_directory(training_images, tmp_path_factory):
    return shapes.write_images(tmp_path_factory.mktemp("unlabeled"), training_images[0])


@pytest.fixture(scope="module")
def labeled_directory(tmp_path_factory):
    return shapes.write_images(tmp_path_factory.mktemp("labeled"), *shapes.draw_images(240, 2)[:2])


@pytest.fixture(scope="module")
def background_run(biased_model, unlabeled_directory):
    return iid_correct.learn(biased_model, unlabeled_directory, **shapes.OPTIONS)


@pytest.fixture(scope="module")
def background_correction(background_run, biased_model, unlabeled_directory):
    return iid_correct.suppress(background_run, biased_model, unlabeled_directory, ["background"])


def compute_gain(correction, model, images):
    before = shapes.compute_worst_group(model, images)
    with correction.attach(model):
        return shapes.compute_worst_group(model, images) - before


def test_background_is_recommended_without_labels(background_run):
    suspect = background_run.get_suspect(background_run.resolve_concept_id("background"))
    assert suspect in background_run.suspects[:3]
    assert suspect.recommended
    assert suspect.class_shares[suspect.towards[0]] > 0.8 > 0.2 > min(suspect.class_shares.values())
    assert not background_run.suppressed


def test_suppressing_background_raises_worst_group(
    background_correction, biased_model, balanced_images
):
    assert compute_gain(background_correction, biased_model, balanced_images) > 0.25
    evaluation = background_correction.evaluation
    assert evaluation.restored_interval[0] < evaluation.restored < evaluation.restored_interval[1]
    assert [item.origin for item in evaluation.measurements] == ["generated"]
    assert evaluation.class_changes.keys() == {0, 1}


def test_background_correction_exports(
    background_correction, biased_model, unlabeled_directory, tmp_path
):
    result = iid_correct.export(
        background_correction, biased_model, tmp_path / "model.onnx", unlabeled_directory
    )
    assert result.max_difference < 1e-3


def test_background_members_can_be_edited(
    background_run, background_correction, biased_model, unlabeled_directory
):
    [concept_id] = background_correction.suppressed
    removed, *kept = background_run.get_suspect(concept_id).members
    added = next(key for key in range(concept_id) if key not in (removed, *kept))
    arguments = (background_run, biased_model, unlabeled_directory)
    edited = iid_correct.suppress(
        *arguments, [concept_id], include=[added], exclude=[removed], force=True
    )
    assert edited.get_suspect(concept_id).members == (*kept, added)
    assert edited.compute_digest() != background_correction.compute_digest()
    for ids, options, message in (
        ([0], {"exclude": [removed]}, "edit a background"),
        ([concept_id], {"exclude": [removed, *kept]}, "Keep at least one"),
        ([concept_id], {"include": [concept_id]}, "not learned"),
        ([concept_id], {"fit": "paper"}, "One unit"),
        (["text"], {}, "0 suspects have the kind"),
    ):
        with pytest.raises(InputError, match=message):
            iid_correct.suppress(*arguments, ids, **options)


def test_class_labels_alone_correct_background(biased_model, labeled_directory, balanced_images):
    correction = iid_correct.learn(biased_model, labeled_directory, **shapes.OPTIONS)
    assert compute_gain(correction, biased_model, balanced_images) > 0.25
    assert correction.evaluation.measurements[0].origin == "real"


def test_group_column_defines_weakest_group(
    background_run, biased_model, labeled_directory, tmp_path
):
    paths = sorted(labeled_directory.glob("*/*.png"))
    with (tmp_path / "groups.csv").open("w", newline="") as file:
        rows = [(path, path.parent.name, int(path.stem) < 40) for path in paths]
        csv.writer(file).writerows([("path", "label", "group"), *rows])
    correction = iid_correct.suppress(
        background_run, biased_model, tmp_path / "groups.csv", ["background"], force=True
    )
    weakest = correction.evaluation.measurements[0]
    assert (weakest.metric, weakest.images) in {("weakest group", 20), ("weakest group", 100)}


def test_model_without_shortcut_is_not_fine_tuned(balanced_images, labeled_directory):
    model = shapes.train_model(balanced_images[0], balanced_images[1])
    correction = iid_correct.learn(model, labeled_directory, **shapes.OPTIONS)
    assert not correction.suppressed
    assert not any(suspect.recommended for suspect in correction.suspects)


def test_model_without_gradients_skips_label_fit(biased_model, labeled_directory, monkeypatch):
    monkeypatch.setattr(ModelRunner, "has_gradients", lambda *_: False)
    correction = iid_correct.learn(biased_model, labeled_directory, **shapes.OPTIONS)
    assert "swapped backgrounds" not in (
        correction.evaluation.pairs if correction.evaluation else ()
    )
    with pytest.raises(InputError, match="needs gradients"):
        iid_correct.suppress(correction, biased_model, labeled_directory, ["background"])


def test_screening_separates_shortcut_from_real_feature():
    labels, rng = torch.arange(400) % 2, create_rng(0)
    areas = torch.randn(400, 20, generator=rng)
    areas[:, 3] += labels - 0.5

    def screen(margins):
        return find_overreliance(areas, torch.stack([0 * margins, margins], 1), labels)

    assert screen(3 * areas[:, 3]) is None
    assert screen(areas[:, 3] + areas[:, 7]).z_scores.nonzero().tolist() == [[7]]


def test_compare_warns_if_test_set_shares_shortcut(
    background_correction, biased_model, training_images, labeled_directory, tmp_path
):
    shared_directory = shapes.write_images(tmp_path, *training_images[:2])
    shared = iid_correct.compare(background_correction, biased_model, shared_directory)
    assert shared.shared_concepts == background_correction.suppressed
    assert shared.counterfactual.corrected.accuracy > shared.counterfactual.original.accuracy
    balanced = iid_correct.compare(background_correction, biased_model, labeled_directory)
    assert (balanced.shared_concepts, balanced.counterfactual) == ((), None)
    assert sum(subset.images for subset in balanced.subgroups) == balanced.images
    drop = max(subset.original - subset.corrected for subset in balanced.subgroups)
    assert drop > 0
    assert iid_correct.Limits(max_drop=0, max_group_drop=drop).missed(balanced) == []
    assert "drops by" in iid_correct.Limits(max_group_drop=drop / 2).missed(balanced)[0]


def test_report_builds_background_command(
    browser_page, background_run, biased_model, unlabeled_directory, tmp_path
):
    iid_correct.report(background_run, biased_model, unlabeled_directory, tmp_path / "report.html")
    browser_page.goto((tmp_path / "report.html").as_uri())
    suspect = background_run.get_suspect(background_run.resolve_concept_id("background"))
    for checkbox in browser_page.locator("[name=suspect]").all():
        checkbox.set_checked(checkbox.input_value() == str(suspect.id))
    browser_page.locator("[name=member]").first.uncheck()
    expected = f"iid-correct suppress {suspect.id} --exclude {suspect.members[0]}"
    assert browser_page.locator(".command code").inner_text() == expected
    assert "background" in browser_page.locator("#classes").inner_text()
