"""`demo`: the chess experiment, through the commands that a user would run."""

import shlex
from pathlib import Path

from iid_correct.cli.app import app
from iid_correct.cli.formatting.console import print_line
from iid_correct.correction.correction import load
from iid_correct.demo.dataset import MODEL_REFERENCE, prepare_experiment
from iid_correct.demo.pieces import IMAGE_SIZE
from iid_correct.errors import ModelError, WriteError
from iid_correct.utils.filesystem import StrPath, write_files

MARKER_FILE_NAME = ".iid-correct-demo"
MIN_ACCURACY_DROP = 0.2  # under the watermark, for the model to depend on it
MAX_TRAINING_ATTEMPTS = 3


def run_demo(folder: StrPath = "demo") -> None:
    """Train a model that depends on a watermark, correct it, and print the comparison.

    Args:
        folder: The output directory. It must be new, empty, or from an earlier demo.

    Raises:
        WriteError: If `folder` contains other files, or cannot be written.
        ModelError: If no trained model depends on the watermark.
    """
    directory = Path(folder)
    if (
        directory.is_dir()
        and any(directory.iterdir())
        and not (directory / MARKER_FILE_NAME).exists()
    ):
        raise WriteError(f"{directory} contains other files. Pass a new or empty directory.")
    write_files({directory / MARKER_FILE_NAME: b""})

    print_line('Training a small chess classifier. Half of the rooks have the watermark "rook".')
    for seed in range(MAX_TRAINING_ATTEMPTS):
        clean_accuracy, marked_accuracy = prepare_experiment(directory, seed)
        print_line(
            f"Test accuracy is {clean_accuracy:.1%}, and {marked_accuracy:.1%} with the watermark "
            "on every image."
        )
        if clean_accuracy - marked_accuracy >= MIN_ACCURACY_DROP:
            break
        print_line("The model does not depend on the watermark, so it is trained again.")
    else:
        raise ModelError(
            f"The model did not learn the shortcut in {MAX_TRAINING_ATTEMPTS} attempts. Please "
            "report it."
        )
    print_line("It has learned the shortcut. The next commands find it without labels.")

    _run_command(
        directory,
        *("learn", MODEL_REFERENCE, directory / "images"),
        *("--weights", directory / "weights.safetensors", "--classes", directory / "classes.txt"),
        *("--size", IMAGE_SIZE, "--mean", "0.5,0.5,0.5", "--std", "0.5,0.5,0.5"),
    )
    _run_command(directory, "suppress", load(directory / "directions.safetensors").suspects[0].id)
    _run_command(directory, "export", directory / "model.onnx")
    _run_command(directory, "compare", directory / "test", "--overlay", directory / "watermark.png")


def _run_command(project_directory: Path, *arguments: object) -> None:
    command_line = ["-C", str(project_directory), *map(str, arguments)]
    print_line()
    print_line(f"$ iid-correct {shlex.join(command_line)}")
    app(command_line, standalone_mode=False)
