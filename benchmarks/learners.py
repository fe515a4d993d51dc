"""The learners and the paper's loss ablation, on images whose masks are known by construction.

    python -m benchmarks.learners --data DATA

Chess pieces and patches of texture are pasted onto the flowers. As in the paper, the concepts are
those of ResNet-18's last layer.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
from PIL import Image, ImageDraw

import iid_correct
from benchmarks.cases import RESNET18
from benchmarks.tables import format_markdown_table
from examples.texture_or_shape import draw_dimples, draw_stripes
from iid_correct.activations.collection import collect_activations
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.model import copy_uncorrected_model
from iid_correct.concepts.discovery import discover_concepts
from iid_correct.concepts.learners.iid_config import STEP_A, STEP_B, STEP_D
from iid_correct.concepts.learners.registry import LEARNERS, create_staged_learner
from iid_correct.data.annotations import read_masks
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import open_images
from iid_correct.interpretability.class_samples import select_frequent_classes
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.interpretability.dissection import dissect_detectors
from iid_correct.interpretability.naming import compute_s3, split_annotated_positions
from iid_correct.interpretability.rcav import RcavTest, compute_paper_significance
from iid_correct.interpretability.significance import compute_p_values
from iid_correct.models.device import select_device
from iid_correct.models.metadata import resolve_preprocessing
from iid_correct.numerics.statistics import SIGNIFICANCE_LEVEL, create_rng

SIDE, TRIAL_COUNT = 88, 200
ABLATION = {
    "uur": create_staged_learner(
        STEP_A, replace(STEP_B, disabled_losses=("sparsity bound", "excess activity"))
    ),
    "uur + sb": create_staged_learner(
        STEP_A, replace(STEP_B, disabled_losses=("excess activity",))
    ),
    "uur + sb + eac": create_staged_learner(STEP_A, STEP_B),
    "cur + sb + eac": create_staged_learner(
        STEP_A, STEP_B, replace(STEP_D, disabled_losses=("orthogonality",))
    ),
}


def create_object_renderers(data_directory):
    """By name, a function from a random generator to an RGBA picture."""

    def create_file_renderer(files):
        return lambda rng: Image.open(rng.choice(files)).convert("RGBA")

    def create_texture_renderer(renderer):
        def draw(rng):
            image = Image.new("RGBA", (SIDE, SIDE), "white")
            renderer(ImageDraw.Draw(image), rng)
            return image

        return draw

    files = {
        name: sorted((data_directory / "chess" / name).glob("*.png"))
        for name in ("bishop", "knight", "rook")
    }
    files["strata"] = sorted((data_directory / "seismic").glob("*/*.png"))
    pasted = {name: create_file_renderer(paths) for name, paths in files.items()}
    return pasted | {
        "stripes": create_texture_renderer(draw_stripes),
        "dimples": create_texture_renderer(draw_dimples),
    }


def write_scenes(data_directory, directory):
    rng, renderers = Random(0), create_object_renderers(data_directory)
    for name in ("images", *(f"masks/{name}" for name in renderers)):
        (directory / name).mkdir(parents=True)
    for index, file in enumerate(open_images(data_directory / "flowers/learn").names):
        image = Image.open(file).convert("RGB")
        corners = rng.sample([(0, 0), (0, 112), (112, 0), (112, 112)], 2)
        for name, corner in zip(rng.sample(sorted(renderers), 2), corners, strict=True):
            pasted_object, mask = (
                renderers[name](rng).resize((SIDE, SIDE)),
                Image.new("L", image.size),
            )
            location = [side + rng.randint(0, 112 - SIDE) for side in corner]
            image.paste(pasted_object, location, pasted_object)
            mask.paste(pasted_object.getchannel("A"), location)
            mask.save(directory / "masks" / name / f"{index}.png")
        image.save(directory / "images" / f"{index}.png", compress_level=1)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    model = copy_uncorrected_model(iid_correct.load_model(RESNET18))
    runner = ModelRunner(model, resolve_preprocessing(model, size=224), select_device(None, model))
    layer, config, rng = runner.layers["layer4"], InterpretabilityConfig(), create_rng(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_scenes(parser.parse_args().data, directory := Path(temporary_directory))
        loader = ImageLoader(open_images(directory / "images"), runner.preprocessing)
        samples = collect_activations(runner, loader, [layer])
        source_indices = [sample.source_index for sample in samples.metadata]
        masks = read_masks(directory / "masks", loader.source, source_indices, runner.preprocessing)
    annotations = torch.stack([*masks.values()], 1)
    test = RcavTest(
        runner, samples, select_frequent_classes(samples.logits.argmax(1), config), config
    )
    null = test.measure_sensitivity(layer, test.sample_null_directions(layer, 100, rng))

    rows = [["learner", "S1", "S2", "SDC", "SCDP", "S3", "mean effect"]]
    for name, learner in (LEARNERS | ABLATION).items():
        concepts = discover_concepts(
            runner, samples, layer, learner, create_rng(0), concept_count=64
        )
        halves = split_annotated_positions(samples, concepts, annotations, 0, config)
        dissection, observed = (
            dissect_detectors(*halves),
            test.measure_sensitivity(layer, concepts.signals),
        )
        is_significant = compute_paper_significance(
            observed.scores, null.scores, observed.scores.numel()
        )
        s1, s2 = dissection.compute_s1(), dissection.compute_s2()
        s3 = compute_s3(runner, samples, concepts, dissection, halves[0], config)
        sdc, scdp, effect = (
            int(is_significant.any(1).sum()),
            int(is_significant.sum()),
            observed.effects.abs().mean(),
        )
        rows.append([name, f"{s1:.2f}", f"{s2:.2f}", sdc, scdp, f"{s3:.2f}", f"{effect:.3f}"])
    print(format_markdown_table(rows))

    null_directions = {
        "permuted labels": test.sample_null_directions(layer, TRIAL_COUNT, rng),
        "isotropic noise": torch.nn.functional.normalize(
            torch.randn(TRIAL_COUNT, layer.channel_count, generator=rng)
        ),
    }
    for name, directions in null_directions.items():
        effects = test.measure_sensitivity(layer, directions).effects
        p_values = [compute_p_values(row, null.effects, 1).min() for row in effects]
        significant_count = sum(bool(p_value <= SIGNIFICANCE_LEVEL) for p_value in p_values)
        print(f"\nOf {TRIAL_COUNT} directions from {name}, {significant_count} are significant.")


if __name__ == "__main__":
    main()
