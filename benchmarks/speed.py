"""Each step's time against one plain forward pass, through Python and the command line.

    python -m benchmarks.speed --data DATA [--case NAME ...] [--images N ...] [--steps STEP ...]

By default it times a CNN and a ViT on 500 and 5,000 images. Run it on an idle machine.
"""

import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch

import iid_correct
from benchmarks.cases import PreparedCase, build_standard_cases, create_case_parser
from benchmarks.tables import format_markdown_table
from benchmarks.timing import describe_hardware, measure_seconds
from iid_correct.api.model import create_runner
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from iid_correct.models.device import select_device
from iid_correct.models.metadata import resolve_preprocessing

STEPS = (
    "learn",
    "suppress",
    "export",
    "compare",
    "find",
    "explain",
    "report",
    "influence",
    "label",
)
# A process starts with its parent's peak memory as its own, so a small one has to come between.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@torch.inference_mode()
def run_forward_pass(model, directory, size):
    """Decoding included, at the batch size and memory format that are fastest."""
    loader = ImageLoader(open_images(directory), resolve_preprocessing(model, size=size))
    device = next(model.parameters()).device
    image_count = max(2, (8 if device.type == "cpu" else 32) * 224**2 // size**2)
    for batch in loader.iter_batches(range(len(loader.source)), image_count):
        inputs = loader.preprocessing.normalize(
            stack_pixels(image.pixels for image in batch).to(device)
        )
        model(inputs.contiguous(memory_format=torch.channels_last)).cpu()


@torch.no_grad()
def measure_shared_seconds(correction, model, directory):
    """Decoding and the layers below the correction, which `compare` needs only once."""
    runner = create_runner(correction, model, None)
    first_layer = min(
        (runner.layers[op.layer] for op in correction.operators), key=lambda layer: layer.call_index
    )
    loader = ImageLoader(open_images(directory), correction.preprocessing)

    def run_shared_layers():
        for batch in loader.iter_batches(range(len(loader.source)), runner.batch_size):
            runner.run_forward(
                stack_pixels(image.pixels for image in batch),
                captured_layers=[first_layer],
                stop_early=True,
            )

    return measure_seconds(run_shared_layers)


def link_resampled_images(source, image_count, target):
    """Link images into class directories, cycling through `source` if it has fewer."""
    files = sorted(source.glob("*/*"))
    for index in range(image_count):
        file = files[index * 7 % len(files)]
        (target / file.parent.name).mkdir(parents=True, exist_ok=True)
        (target / file.parent.name / f"{index}{file.suffix}").symlink_to(file.absolute())
    return target


def measure_command(directory, *arguments):
    """Its seconds, and its peak memory in GB."""
    command_line = [*map(str, [sys.executable, "-m", "iid_correct", "-C", directory, *arguments])]
    duration, peak = subprocess.check_output(
        [sys.executable, "-c", LAUNCHER, *command_line]
    ).split()
    return float(duration), int(peak) * 1024 / 1e9


def iter_steps(case, model, images, labeled, directory, size):
    """Each step's Python call and its command. Later ones start from the files of earlier ones."""
    weights = ["--weights", case.get_weights_path()] if case.get_weights_path() else []
    page, path, image = directory / "page.html", directory / "model.onnx", next(images.iterdir())
    yield (
        lambda: iid_correct.learn(model, images, size=size, report=page),
        ["learn", case.case.model, images, "--size", size, *weights],
    )
    correction = iid_correct.load(directory / "directions.safetensors")
    top = correction.suspects[0].id
    yield (
        lambda: iid_correct.suppress(correction, model, images, [top], report=page),
        ["suppress", top],
    )
    correction = iid_correct.load(directory / "directions.safetensors")
    yield lambda: iid_correct.export(correction, model, path, images), ["export", path]
    yield lambda: iid_correct.compare(correction, model, labeled), ["compare", labeled]
    yield lambda: iid_correct.find(correction, model, top, images), ["find", top, images]
    output_arguments = ["--out", directory / "explanation.png"]
    yield (
        lambda: iid_correct.explain(correction, model, image),
        ["explain", image, *output_arguments],
    )
    yield lambda: iid_correct.report(correction, model, images, page), ["report"]
    yield lambda: iid_correct.rcav(correction, model, labeled), ["influence", labeled]
    yield lambda: iid_correct.label(correction, model, labeled), ["label", labeled]


def measure_case(case, image_count, directory, options):
    model, labeled = (
        case.load_model(),
        link_resampled_images(case.get_labeled_directory(), image_count, directory / "labeled"),
    )
    (images := directory / "images").mkdir()
    for file in labeled.glob("*/*"):
        (images / file.name).symlink_to(file.readlink())
    plain_model = case.load_model().to(select_device(None), memory_format=torch.channels_last)

    def select_fastest(measure_once):
        return min(measure_once() for _ in range(options.repeat))

    baseline_seconds = select_fastest(
        partial(measure_seconds, lambda: run_forward_pass(plain_model, images, options.size))
    )

    def format_time(duration):
        return f"{duration:.1f} s ({duration / baseline_seconds:.2f} P)"

    yield "one forward pass", format_time(baseline_seconds), "", ""
    calls = iter_steps(case, model, images, labeled, directory, options.size)
    for name, (call, arguments) in zip(STEPS, calls, strict=True):
        if name not in options.steps:
            continue
        duration, peak = select_fastest(partial(measure_command, directory, *arguments))
        python = (
            "" if options.no_python else format_time(select_fastest(partial(measure_seconds, call)))
        )
        yield name, python, format_time(duration), f"{peak:.2f} GB"
        if name == "compare":
            correction = iid_correct.load(directory / "directions.safetensors")
            yield (
                "shared layers",
                format_time(measure_shared_seconds(correction, model, images)),
                "",
                "",
            )


def main():
    parser = create_case_parser(__doc__)
    parser.add_argument("--case", nargs="+", default=["watermark-resnet50", "watermark-deit"])
    parser.add_argument("--images", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--repeat", type=int, default=1, help="report the best of this many runs")
    parser.add_argument("--no-python", action="store_true", help="time the commands only")
    options = parser.parse_args()
    options.steps = {"learn", *options.steps}
    if options.steps & {"export", "compare"}:
        options.steps.add("suppress")
    print(
        format_markdown_table([["case", "images", "step", "Python", "command line", "peak memory"]])
    )
    for name, image_count in product(options.case, options.images):
        case = PreparedCase(build_standard_cases(options.data)[name], 0, options.work)
        with tempfile.TemporaryDirectory() as directory:
            for row in measure_case(case, image_count, Path(directory), options):
                print(f"| {' | '.join([name, str(image_count), *row])} |", flush=True)
    print(f"\n{describe_hardware()}")


if __name__ == "__main__":
    main()
