"""The concept learner's time, beside overcomplete's and the paper's schedule.

    python -m benchmarks.discovery --data DATA

All get the same patches of ResNet-18 on the Watermark case. Each is scored by its concept that
best tells the marked images from the others. Run it on an idle machine.
"""

import math
import resource
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from matplotlib import cm, pyplot
from torch.nn.functional import adaptive_avg_pool2d

from benchmarks.cases import PreparedCase, build_standard_cases, create_case_parser
from benchmarks.scoring import Scorer
from benchmarks.tables import format_markdown_table
from benchmarks.timing import describe_hardware, measure_seconds
from iid_correct.concepts.config import ConceptConfig
from iid_correct.concepts.discovery import discover_concepts
from iid_correct.concepts.learners.iid import IidLearner
from iid_correct.concepts.learners.iid_config import IidConfig
from iid_correct.concepts.learners.registry import LEARNERS, create_staged_learner
from iid_correct.concepts.scoring import get_peak_count
from iid_correct.data.compositing import open_overlay
from iid_correct.numerics.lagrangian import LagrangianConfig
from iid_correct.numerics.statistics import compute_auroc, create_rng

with patch.object(cm, "get_cmap", pyplot.get_cmap, create=True):  # matplotlib has dropped it
    from overcomplete.optimization import NMF
    from overcomplete.sae import TopKSAE, train_sae

CONCEPT_COUNT = 64
EPOCHS, PAPER_BATCH = (800, 2000, 2000), 4096  # of steps (a), (b) and (d), from A.9


def run_iid_correct(runner, samples, layer, concept_count=CONCEPT_COUNT, learner=LEARNERS["iid"]):
    concepts = discover_concepts(
        runner, samples, layer, learner, create_rng(0), concept_count=concept_count
    )
    return concepts.compute_logits


def run_overcomplete_nmf(iterations, _runner, samples, layer):
    (model := NMF(CONCEPT_COUNT)).fit(sample_patches(samples, layer), max_iter=iterations)
    return partial(model.encode, max_iter=50)


@torch.enable_grad()
def run_overcomplete_sae(epochs, _runner, samples, layer):
    def compute_squared_error(x, reconstruction, *_):
        return (x - reconstruction).square().mean()

    batches, model = (
        sample_patches(samples, layer).split(1024),
        TopKSAE(layer.channel_count, CONCEPT_COUNT, 4),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    train_sae(model, batches, compute_squared_error, optimizer, nb_epochs=epochs, monitoring=0)
    return lambda patches: model.encode(patches)[1]


METHODS = {
    "iid-correct": run_iid_correct,
    "its clustering alone": partial(run_iid_correct, learner=create_staged_learner()),
    **{f"NMF, {count} iterations": partial(run_overcomplete_nmf, count) for count in (5, 20, 100)},
    **{
        f"TopK autoencoder, {count} epochs": partial(run_overcomplete_sae, count)
        for count in (2, 10, 50)
    },
}


def compute_timed_codes(method, runner, samples, layer):
    """The seconds that it learns for, and its codes as (images, positions, concepts)."""
    torch.manual_seed(0)
    results = []
    duration = measure_seconds(lambda: results.append(method(runner, samples, layer)))
    codes = results[0](samples.cache.read_stored(layer).flatten(0, 1).float())
    return duration, codes.unflatten(0, (len(samples), -1))


def format_time_and_auroc(method, runner, samples, layer, marked):
    duration, codes = compute_timed_codes(method, runner, samples, layer)
    scores = codes.topk(get_peak_count(layer), 1).values.mean(1).T
    auroc = max(compute_auroc(column[marked], column[~marked]) for column in scores)
    return f"{duration:.1f} s, {auroc:.3f}"


def run_paper_schedule(epoch_fraction, runner, samples, layer):
    """Run a fraction of the paper's epochs, with alignment at every step and no early stop."""
    steps_per_epoch = len(samples) * layer.position_count / PAPER_BATCH
    config = IidConfig(
        stages=tuple(
            replace(stage, max_steps=round(epoch_fraction * epochs * steps_per_epoch))
            for stage, epochs in zip(IidConfig().stages, EPOCHS, strict=True)
        ),
        solver=LagrangianConfig(relative_tolerance=-math.inf),
        influence_interval=1,
        batch_size=PAPER_BATCH,
    )
    return run_iid_correct(runner, samples, layer, learner=IidLearner(config))


def compute_best_iou(codes, marked, overlay, layer):
    """The best detector against the cells that the overlay's bounding box covers by half."""
    left, top, right, bottom = overlay.getchannel("A").getbbox()
    box = torch.zeros(1, overlay.height, overlay.width)
    box[:, top:bottom, left:right] = 1
    targets = (marked[:, None] & (adaptive_avg_pool2d(box, layer.grid).flatten() > 0.5))[..., None]
    return float((((codes > 0) & targets).sum((0, 1)) / ((codes > 0) | targets).sum((0, 1))).max())


@torch.no_grad()
def main():
    parser = create_case_parser(__doc__)
    parser.add_argument("--fraction", type=float, default=0.05, help="of the paper's epochs to run")
    options = parser.parse_args()
    case = PreparedCase(build_standard_cases(options.data)["watermark"], 0, options.work)
    scorer = Scorer(case)
    layers = [scorer.runner.layers[name] for name in ("layer3", "layer4")]
    runner, samples = scorer.runner, scorer.collect_samples(case.get_learning_directory(), layers)
    marked = scorer.get_marked_mask(samples)

    duration = measure_seconds(lambda: run_iid_correct(runner, samples, layers[1], 500))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"500 concepts at layer4 take {duration:.1f} s, and the process peaks at {peak:.1f} GB.")
    for name, method, fraction in (
        ("iid-correct", run_iid_correct, 1),
        ("the paper's schedule", partial(run_paper_schedule, options.fraction), options.fraction),
    ):
        duration, codes = compute_timed_codes(method, runner, samples, layers[1])
        iou = compute_best_iou(codes, marked, open_overlay(case.case.overlay), layers[1])
        print(
            f"{name}: {duration / fraction:.1f} s in all, "
            f"and IoU {iou:.3f} after {fraction:.0%} of that."
        )
    rows = [
        [name, *(format_time_and_auroc(image, runner, samples, layer, marked) for layer in layers)]
        for name, image in METHODS.items()
    ]
    print(
        format_markdown_table([["seconds, AUROC", *(layer.name for layer in layers)], *rows]),
        describe_hardware(),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()


def sample_patches(samples, layer):
    return samples.sample_positions(layer, ConceptConfig().max_patch_count, create_rng(0))
