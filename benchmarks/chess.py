"""The paper's chess experiment: python -m benchmarks.chess [--pieces DIR]

DIR holds bishop/, knight/ and rook/, each with RGBA pictures. Without it, the demo's pieces are
drawn. No labels are given, and the top suspect is suppressed.
"""

import argparse
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from torch.nn.functional import normalize

import iid_correct
from benchmarks.tables import format_markdown_table
from iid_correct.cli.demo import MIN_ACCURACY_DROP
from iid_correct.demo.dataset import MODEL_REFERENCE, PREPROCESSING, prepare_experiment
from iid_correct.demo.pieces import render_glyph

SEED_COUNT = 5


def create_piece_renderer(directory):
    return lambda class_name, rng: Image.open(
        rng.choice(sorted(directory.glob(f"{class_name}/*.png")))
    ).convert("RGBA")


def iter_corrections(model, images, seed):
    options = {
        "size": PREPROCESSING.size,
        "mean": PREPROCESSING.mean,
        "std": PREPROCESSING.std,
        "seed": seed,
    }
    learned = iid_correct.learn(model, images, **options)
    ids = [learned.suspects[0].id]
    yield "iid-correct", iid_correct.suppress(learned, model, images, ids, seed=seed)
    paper = iid_correct.suppress(learned, model, images, ids, fit="paper", seed=seed)
    yield "the paper's correction", paper
    # As in the paper: the same gate and the same k, along another direction.
    [operator] = paper.operators
    noise = torch.randn(operator.shifts.shape, generator=torch.Generator().manual_seed(seed))
    for name, direction in (
        ("along the filter", operator.filters.T),
        ("along a random direction", noise),
    ):
        shifts = normalize(direction, dim=1) * operator.shifts.norm()
        yield name, replace(paper, operators=(replace(operator, shifts=shifts),))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pieces", type=Path)
    pieces = parser.parse_args().pieces
    renderer, results, accuracies = (
        create_piece_renderer(pieces) if pieces else render_glyph,
        {},
        [],
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for seed in itertools.count():
            clean, marked = prepare_experiment(directory, seed, renderer)
            if clean - marked < MIN_ACCURACY_DROP:
                continue
            accuracies.append((clean, marked))
            model = iid_correct.load_model(MODEL_REFERENCE, directory / "weights.safetensors")
            for name, correction in iter_corrections(model, directory / "images", seed):
                result = iid_correct.compare(
                    correction, model, directory / "test", overlay=directory / "watermark.png"
                )
                gain = (result.overlay.corrected.accuracy - marked) / (clean - marked)
                results.setdefault(name, []).append(
                    (gain, 100 * (clean - result.corrected.accuracy))
                )
            responses = iid_correct.rcav(correction, model, directory / "test").responses
            print(f"Seed {seed}, RCAV:", *(f"{response.score:+.1f}" for response in responses))
            if len(accuracies) == SEED_COUNT:
                break
    rows = [["method", "median recovered", "range", "median clean loss"]]
    for name, values in results.items():
        gains, losses = zip(*values, strict=True)
        span = f"{min(gains):.0%} to {max(gains):.0%}"
        rows.append([name, f"{median(gains):.0%}", span, f"{median(losses):.1f}"])
    print(format_markdown_table(rows))
    clean, marked = map(median, zip(*accuracies, strict=True))
    print(
        f"\n{SEED_COUNT} of {seed + 1} seeds learned the shortcut: "
        f"median {clean:.1%} to {marked:.1%}."
    )


if __name__ == "__main__":
    main()
