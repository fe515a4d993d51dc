"""Perturbations, their identification, and the verdict on a fit."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import ImageOps
from safetensors.torch import save_file
from torchvision.transforms.functional import to_tensor

import iid_correct
from iid_correct import InputError
from iid_correct.counterfactuals.estimation.degradation import identify_degradation, perturb_images
from iid_correct.counterfactuals.perturbation import STEP_NAMES, open_perturbations
from iid_correct.data.decoding import convert_to_rgb, open_image
from iid_correct.fitting.calibration import estimate_change_risks
from tests import shapes
from tests.helpers import compute_clean_loss, make_random_images


@pytest.fixture(scope="module")
def noisy_images():
    return shapes.draw_images(400, seed=0, noise_agreement=0.8)


@pytest.fixture(scope="module")
def noise_model(noisy_images):
    return shapes.train_model(noisy_images[0], noisy_images[1])


@pytest.fixture(scope="module")
def noisy_directory(noisy_images, tmp_path_factory):
    return shapes.write_images(tmp_path_factory.mktemp("noisy"), noisy_images[0])


@pytest.fixture(scope="module")
def clean_directory(tmp_path_factory):
    return shapes.write_images(tmp_path_factory.mktemp("clean"), *shapes.draw_images(300, 1)[:2])


@pytest.fixture
def noise_project(noise_model, noisy_directory, tmp_path):
    """The arguments of `learn` for the noise model."""
    save_file(noise_model.state_dict(), tmp_path / "weights.safetensors")
    (tmp_path / "classes.txt").write_text("\n".join(shapes.CLASSES))
    model_arguments = ("--weights", "weights.safetensors", "--classes", "classes.txt")
    return (
        "learn",
        f"{shapes.__file__}:build_model",
        noisy_directory,
        *model_arguments,
        *shapes.ARGUMENTS,
    )


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", STEP_NAMES)
def test_builtin_perturbation_changes_pixels_within_range(name, channel_count):
    pixels = make_random_images(2, 33)[:, :channel_count, :, :20]
    [generator] = open_perturbations(f"{name}:1,0.5" if name in ("shading", "spectrum") else name)
    result = perturb_images(generator, pixels)
    assert result.shape == pixels.shape
    assert 0 <= result.min() <= result.max() <= 1
    assert ((result - pixels).abs().max() > 0.01) == (name != "grayscale" or channel_count == 3)


@pytest.mark.parametrize(
    ("perturbation", "message"),
    [
        ("fog", "one of"),
        ("blur:-1", r"blur must be in \[0.1, 50\]"),
        ("noise:nan", "noise must be in"),
        ("shading", "shading must be in"),
        ("missing.py:f", "does not exist"),
        (["blur", "blur"], "same name"),
        (lambda image: None, "must take a PIL image and return one"),
    ],
)
def test_invalid_perturbation_names_cause(perturbation, message):
    with pytest.raises(InputError, match=message):
        perturb_images(*open_perturbations(perturbation), make_random_images(1, 16))


@pytest.mark.parametrize(
    "specification", ["blur:2", "jpeg:10", "grayscale:1", "grayscale:1+noise:20", None]
)
def test_identification_recovers_perturbation(data_directory, specification):
    paths = sorted((data_directory / "photos/learn").glob("*/*"))[::7]
    pixels = torch.stack([to_tensor(convert_to_rgb(open_image(path))) for path in paths])
    examples = (
        perturb_images(*open_perturbations(specification), pixels[:20])
        if specification
        else pixels[:20]
    )
    generator = identify_degradation(examples, pixels[20:])
    assert (generator and generator.kind) == specification


@pytest.mark.slow
@pytest.mark.parametrize("evidence", ["perturbation", "examples", "none"])
def test_noise_is_corrected_and_clean_images_are_kept(
    evidence, noise_model, noisy_images, noisy_directory, clean_directory, tmp_path
):
    examples = shapes.write_images(
        tmp_path / "examples", noisy_images[0][noisy_images[2] == 1][:20]
    )
    options = {"perturbation": {"perturbation": "noise:30"}, "examples": {"examples": examples}}
    correction = iid_correct.learn(
        noise_model, noisy_directory, **options.get(evidence, {}), **shapes.OPTIONS
    )
    if evidence == "none":
        correction = iid_correct.suppress(correction, noise_model, noisy_directory, ["degradation"])
    suspect = correction.get_suspect(*correction.suppressed)
    assert (suspect.perturbation, suspect.recommended) == ("noise:30", True)
    assert suspect.share == pytest.approx(float(noisy_images[2].float().mean()), abs=0.02)
    result = iid_correct.compare(correction, noise_model, clean_directory, perturbation="noise:30")
    noisy = result.perturbed["noise:30"]
    assert (
        noisy.corrected.accuracy - noisy.original.accuracy
        > (result.original.accuracy - noisy.original.accuracy) / 2
        > 0.05
    )
    assert compute_clean_loss(result) <= 0.01
    exported = iid_correct.export(correction, noise_model, tmp_path / "model.onnx", noisy_directory)
    assert exported.max_difference < 1e-3


@pytest.mark.slow
def test_saved_perturbation_never_imports_code(noise_model, noisy_directory, tmp_path):
    correction = iid_correct.learn(
        noise_model, noisy_directory, perturbation=ImageOps.invert, force=True, **shapes.OPTIONS
    )
    (tmp_path / "code.py").write_text("raise SystemExit")
    suspect = correction.suspects[0].replace_fields(perturbation=f"{tmp_path}/code.py:f")
    with pytest.raises(InputError, match="Pass the same `perturbation`"):
        iid_correct.suppress(
            replace(correction, suspects=(suspect,)), noise_model, noisy_directory, [suspect.id]
        )


@pytest.mark.slow
def test_useless_fit_is_saved_only_with_force(run_cli, noise_project, tmp_path):
    (tmp_path / "edits.py").write_text("def erase(image):\n    return image.point(lambda _: 128)\n")
    result = run_cli(*noise_project, "--perturbation", "edits.py:erase", "--json")
    assert result.exit_code == 4
    assert "rejected. It removes" in result.stderr
    assert "--force" in result.stderr
    output = json.loads(result.stdout)
    assert (output["suppressed"], output["suspects"][0]["recommended"]) == ([], False)
    saved, concept_id = (
        (tmp_path / "directions.safetensors").read_bytes(),
        output["suspects"][0]["id"],
    )
    assert run_cli("suppress", concept_id).exit_code == 4
    assert (tmp_path / "directions.safetensors").read_bytes() == saved
    assert "rejected" in run_cli("export", "model.onnx").stderr
    forced = run_cli("suppress", concept_id, "--force")
    assert (forced.exit_code, "kept only by force" in forced.stdout) == (0, True)
    assert iid_correct.load(tmp_path / "directions.safetensors").rejection is None


@pytest.mark.slow
def test_compare_command_adds_perturbed_pass_and_group_limit(
    run_cli, noise_project, clean_directory
):
    assert "generated pairs" in run_cli(*noise_project, "--perturbation", "noise:30").stdout
    arguments = ("compare", clean_directory, "--perturbation", "noise:30", "--max-group-drop")
    result = run_cli(*arguments, 0)
    assert "with noise:30" in result.stdout
    assert (result.exit_code, "on 'red" in result.stderr) == (3, True)
    assert run_cli(*arguments, 0.9).exit_code == 0


def test_guard_counts_logit_changes_that_flip_no_prediction():
    original = torch.tensor([[8.0, 0.0]]).repeat(100, 1)
    rows, shift = torch.arange(100), torch.tensor([1.0, 0.0])
    assert estimate_change_risks(original, rows, original - 2 * shift).mean() > 0.05
    assert estimate_change_risks(original, rows, original - 0.1 * shift).mean() < 0.01
    assert estimate_change_risks(original, rows, original + 5).max() == 0
