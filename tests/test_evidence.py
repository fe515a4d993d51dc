"""Examples and overlays that could be mistaken for something else."""

import random
import shutil

import pytest
from PIL import Image, ImageDraw

import iid_correct
from iid_correct import InputError
from iid_correct.data.compositing import composite_overlay, open_overlay
from tests import shapes
from tests.helpers import CHESS_OPTIONS, compute_recovery, is_watermarked

pytestmark = pytest.mark.slow


def list_clean_paths(chess_directory, pattern="*"):
    paths = sorted((chess_directory / "images").glob(pattern))
    return [path for path in paths if not is_watermarked(path)]


def write_stamped(paths, directory, overlay_path):
    directory.mkdir(exist_ok=True)
    overlay = open_overlay(overlay_path)
    for path in paths:
        composite_overlay(Image.open(path).convert("RGB"), overlay).save(directory / path.name)
    return directory


def measure_recovery(correction, model, chess_directory):
    overlay = chess_directory / "watermark.png"
    return compute_recovery(
        iid_correct.compare(correction, model, chess_directory / "test", overlay=overlay)
    )


def test_overlay_on_most_images_is_corrected(chess_model, chess_directory, tmp_path):
    paths, overlay = list_clean_paths(chess_directory), chess_directory / "watermark.png"
    images = write_stamped(paths, tmp_path / "images", overlay)
    for path in paths[::10]:
        shutil.copy(path, images)
    correction = iid_correct.learn(chess_model, images, overlay=overlay, **CHESS_OPTIONS)
    assert correction.suspects[0].share == pytest.approx(0.9, abs=0.03)
    assert measure_recovery(correction, chess_model, chess_directory) > 0.8


def test_examples_of_unseen_subject_identify_only_mark(chess_model, chess_directory, tmp_path):
    knights = list_clean_paths(chess_directory, "knight*")
    examples = write_stamped(knights[:20], tmp_path / "examples", chess_directory / "watermark.png")
    (images := tmp_path / "images").mkdir()
    for path in {*list_clean_paths(chess_directory)} - {*knights}:
        shutil.copy(path, images)
    correction = iid_correct.learn(chess_model, images, examples=examples, **CHESS_OPTIONS)
    assert correction.suspects[0].kind == "mark"
    overlay = chess_directory / "watermark.png"
    result = iid_correct.compare(correction, chess_model, chess_directory / "test", overlay=overlay)
    clean, stamped = (
        next(c for c in r.classes if c.name == "knight") for r in (result, result.overlay)
    )
    assert clean.original - clean.corrected <= 0.02
    assert stamped.corrected > stamped.original


@pytest.fixture(scope="module")
def scribble_case(tmp_path_factory):
    """A model that depends on random scribbles, which no template or perturbation explains."""
    directory, rng = tmp_path_factory.mktemp("scribbles"), random.Random(0)

    def write_case(name, count, seed, has_scribble, is_labeled=False, only_class=None):
        pixels, labels, _ = shapes.draw_images(count, seed)
        if only_class is not None:
            pixels, labels = pixels[only_class::2], labels[only_class::2]
        shapes.write_images(directory / name, pixels, labels if is_labeled else None)
        for path in sorted((directory / name).rglob("*.png")):
            if has_scribble(labels[int(path.stem)]):
                image, left = Image.open(path), rng.randrange(20)
                points = [(left + rng.randrange(12), rng.randrange(6)) for _ in range(6)]
                ImageDraw.Draw(image).line(points, "white")
                image.save(path)
        return directory / name

    training = write_case("training", 300, 0, lambda label: label == 1 and rng.random() < 0.9)
    pixels = shapes.read_images(training / f"{index}.png" for index in range(300))
    return shapes.train_model(pixels, shapes.draw_images(300, 0)[1]), write_case


def test_labeled_examples_decide_by_their_accuracy(scribble_case):
    model, write_case = scribble_case
    images = write_case("clean", 200, 1, lambda _: False)
    wrong, right = (write_case(f"class-{k}", 40, 2, lambda _: True, True, k) for k in (0, 1))
    accepted = iid_correct.learn(model, images, examples=wrong, **shapes.OPTIONS)
    measurement = accepted.evaluation.measurements[0]
    assert measurement.metric == "example accuracy"
    assert measurement.after > measurement.before
    rejected = iid_correct.learn(model, images, examples=right, **shapes.OPTIONS)
    assert not rejected.operators
    assert "accuracy on the labeled examples" in rejected.rejection


def test_counterexamples_exclude_subject(scribble_case):
    model, write_case = scribble_case
    images = write_case("red", 400, 1, lambda _: False, only_class=1)
    examples = write_case("marked-orange", 40, 2, lambda _: True, only_class=0)
    counterexamples = write_case("orange", 40, 3, lambda _: False, only_class=0)
    with pytest.raises(InputError, match="Pass both"):
        iid_correct.learn(model, images, counterexamples=counterexamples, **shapes.OPTIONS)
    ambiguous = iid_correct.learn(model, images, examples=examples, **shapes.OPTIONS)
    assert not ambiguous.operators
    assert "several concepts" in ambiguous.rejection
    correction = iid_correct.learn(
        model, images, examples=examples, counterexamples=counterexamples, **shapes.OPTIONS
    )
    for is_marked in (False, True):
        unseen = write_case(
            f"unseen-{is_marked}", 60, 4, lambda _, value=is_marked: value, only_class=0
        )
        matches = iid_correct.find(correction, model, *correction.suppressed, unseen)
        assert sum((match.score > 0) == is_marked for match in matches) >= 0.85 * len(matches)
