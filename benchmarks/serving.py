"""Whether exported files match the hook, and what corrections cost to serve on a CPU.

    python -m benchmarks.serving MODEL IMAGES DIRECTIONS...

IMAGES should show the artifact. Run it on an idle machine.
"""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import torch

import iid_correct
from benchmarks.tables import format_markdown_table
from benchmarks.timing import describe_hardware, measure_overheads
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from iid_correct.models.outputs import extract_output_tensor
from iid_correct.onnx_graph.session import OnnxClassifier

BATCH_SIZES = (1, 32)


def create_serving_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("directions", nargs="+", type=Path)
    parser.add_argument("--weights")
    parser.add_argument("--rounds", type=int, default=30, help="0 skips the timing")
    return parser


def prepare_models(options, directory, **export):
    """A batch of inputs; the original and each corrected model, hooked and as ONNX files."""
    model = iid_correct.load_model(options.model, options.weights)
    corrections = [*map(iid_correct.load, options.directions)]
    preprocessing, source = corrections[0].preprocessing, open_images(options.images)
    [batch] = ImageLoader(source, preprocessing).iter_batches(
        [index % len(source) for index in range(32)], 32
    )
    models, files = (
        [model],
        [Path(directory, f"{index}.onnx") for index in range(len(corrections) + 1)],
    )
    iid_correct.export(corrections[0], model, files[0], original=True, **export)
    for correction, file in zip(corrections, files[1:], strict=True):
        iid_correct.export(correction, model, file, options.images, **export)
        models.append(copy.deepcopy(model))
        correction.attach(models[-1])
    return (
        preprocessing.normalize(stack_pixels(image.pixels for image in batch)).contiguous(),
        models,
        files,
    )


def format_overhead_table(options, runtimes, inputs, rounds):
    """`runtimes` turn inputs into one call for each model."""
    names = [path.stem for path in options.directions]
    rows = [
        [name, size, *measure_overheads(partial(load, inputs[:size]), rounds(size))]
        for name, load in runtimes.items()
        for size in BATCH_SIZES
    ]
    return format_markdown_table([["runtime", "batch", "original", *names], *rows])


@torch.no_grad()
def main():
    parser = create_serving_parser(__doc__)
    parser.add_argument("--hook", action="store_true", help="time the hook too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        inputs, models, files = prepare_models(options, directory)
        original, *hooked = (extract_output_tensor(model(inputs[:7])) for model in models)
        for path, expected, file in zip(options.directions, hooked, files[1:], strict=True):
            classifier = OnnxClassifier(file)
            differences = [
                (classifier(inputs[:size]) - expected[:size]).abs().max() for size in (1, 7)
            ]
            print(
                f"{path.stem} moves logits by up to {(expected - original).abs().max():.2g}. Its "
                f"file is within {differences[0]:.1e} of the hook at batch 1, "
                f"and {differences[1]:.1e} at 7."
            )
        runtimes = {"ONNX Runtime": lambda x: [partial(OnnxClassifier(path), x) for path in files]}
        if options.hook:
            runtimes["PyTorch hook"] = lambda x: [
                partial(copy.deepcopy(model), x) for model in models
            ]
        if options.rounds:
            print(
                format_overhead_table(
                    options, runtimes, inputs, lambda size: max(2, options.rounds // size)
                )
            )
    print(describe_hardware())


if __name__ == "__main__":
    main()
