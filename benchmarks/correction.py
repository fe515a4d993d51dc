"""How much accuracy a correction recovers, beside the published ones.

    python -m benchmarks.correction --data DATA
    python -m benchmarks.correction --model MODEL --images DIR --overlay PNG

DATA holds photos/, flowers/ and overlays/. DIR holds learn/ and test/, each with a directory per
class. Results are kept under --work, and a run that was stopped goes on from there.
"""

import argparse
import hashlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import artifacts, tables
from benchmarks.cases import RESNET18, Case, build_standard_cases
from benchmarks.runs import CaseRunner
from iid_correct.data.compositing import open_overlay

EVIDENCE_TASKS = ("none", "examples", "overlay")
COMPARISON_TASKS = ("peers", "ablation")
# Case, number of seeds, tasks. The longest come first, so that the workers finish together.
STANDARD_SCHEDULE = (
    ("watermark-resnet50", 1, EVIDENCE_TASKS),
    ("watermark", 3, (*EVIDENCE_TASKS, *COMPARISON_TASKS)),
    ("sticker", 3, ("none", "examples", *COMPARISON_TASKS)),
    *((name, 1, ("none", "examples", "peers")) for name in artifacts.DEGRADATIONS),
    ("dark-corners", 1, ("examples",)),
    ("watermark-deit", 1, EVIDENCE_TASKS),
    ("watermark-mobilenet", 1, EVIDENCE_TASKS),
    ("moving-sticker", 1, ("none", "examples")),
    ("changing-watermark", 1, ("examples",)),
    ("color-cast", 1, ("examples",)),
    ("sticker-labeled", 1, ("labels", "mismatched", "common")),
    ("two-sticker", 1, ("both",)),
    ("date-stamp", 1, ("none", "examples")),
    ("border", 1, ("none", "examples")),
    ("watermark-rare", 1, ("ranking",)),
    ("watermark-jpeg", 1, ("ranking",)),
    ("clean-photos", 3, ("harmless",)),
    ("clean-flowers", 3, ("harmless",)),
)


def build_schedule(options):
    if options.data:
        cases = build_standard_cases(options.data)
        return [row for row in STANDARD_SCHEDULE if row[0] in (options.only or cases)], cases
    # Named after its inputs, so that other inputs never resume from its results.
    inputs = (options.model, options.images.resolve(), options.overlay.read_bytes(), options.tied)
    name = f"{options.overlay.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:6]}"
    add_artifact = artifacts.create_fixed_artifact(open_overlay(options.overlay))
    fraction = 0.9 if options.tied else 0.15
    case = Case(
        name, options.images, add_artifact, options.model, options.overlay, fraction, options.tied
    )
    return [(name, options.seeds, (*EVIDENCE_TASKS, *COMPARISON_TASKS))], {name: case}


def run_tasks(options, name, seed, tasks):
    torch.set_num_threads(options.threads)
    case_runner = CaseRunner(build_schedule(options)[1][name], seed, options.work)
    results = {}
    for task in (task for task in tasks if not (options.product_only and task in COMPARISON_TASKS)):
        results |= case_runner.get_result(task)
        print(f"{name}, seed {seed}: {task} is done", file=sys.stderr, flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=[row[0] for row in STANDARD_SCHEDULE], metavar="CASE"
    )
    parser.add_argument("--product-only", action="store_true", help="skip peers and ablations")
    parser.add_argument("--model", default=RESNET18)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--overlay", type=Path)
    parser.add_argument("--tied", metavar="CLASS", help="teach a timm model the mark on this class")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--work", type=Path, default=Path("runs"))
    parser.add_argument("--jobs", type=int, default=2, help="cases at a time")
    options = parser.parse_args()
    if not options.data and not (options.images and options.overlay):
        parser.error("pass --data, or --images and --overlay")
    options.threads = max(1, torch.get_num_threads() // options.jobs)

    rows, _ = build_schedule(options)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as workers:
        futures = {
            name: [workers.submit(run_tasks, options, name, seed, tasks) for seed in range(seeds)]
            for name, seeds, tasks in rows
        }
    print(
        tables.format_results(
            {name: [future.result() for future in seeds] for name, seeds in futures.items()}
        )
    )


if __name__ == "__main__":
    main()
