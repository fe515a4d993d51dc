import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

import iid_correct
from iid_correct import cli
from iid_correct.data.compositing import open_overlay
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from iid_correct.demo.dataset import MODEL_REFERENCE, write_dataset
from iid_correct.models.metadata import resolve_preprocessing
from tests.helpers import CHESS_OPTIONS, build_small_cnn, make_random_correction

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real images that docs/development.md describes."""
    directory = Path(os.environ.get("IID_CORRECT_DATA", "data"))
    if not (directory / "photos").is_dir():
        skip_or_fail(f"No real images in {directory}. Set IID_CORRECT_DATA.")
    return directory


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("IID_CORRECT_REQUIRE_DATA") else pytest.skip)(reason)


@pytest.fixture
def cnn_model():
    return build_small_cnn().requires_grad_(False)


@pytest.fixture
def correction(cnn_model):
    return make_random_correction(cnn_model, ["2", "3"], 24)


@pytest.fixture
def browser_page():
    """A page in headless Chromium."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        skip_or_fail("chromium is not on the PATH.")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium).new_page()


@pytest.fixture(scope="session")
def chess_directory(tmp_path_factory):
    """The demo's images, and weights that were trained on them and depend on the watermark.

    The weights are kept in a file, since training gives another model on every kind of CPU.
    """
    directory = tmp_path_factory.mktemp("chess")
    write_dataset(directory, seed=0)
    shutil.copy(Path(__file__).parent / "data/chess.safetensors", directory / "weights.safetensors")
    return directory


@pytest.fixture
def chess_model(chess_directory):
    return iid_correct.load_model(MODEL_REFERENCE, chess_directory / "weights.safetensors")


@pytest.fixture(scope="session")
def learned(chess_directory):
    model = iid_correct.load_model(MODEL_REFERENCE, chess_directory / "weights.safetensors")
    return iid_correct.learn(model, chess_directory / "images", **CHESS_OPTIONS)


@pytest.fixture(scope="session")
def corrected(chess_directory, learned):
    model = iid_correct.load_model(MODEL_REFERENCE, chess_directory / "weights.safetensors")
    return iid_correct.suppress(
        learned, model, chess_directory / "images", [learned.suspects[0].id]
    )


@pytest.fixture(scope="session")
def watermarked_inputs(chess_directory):
    """Every third test image under the watermark, as the model's input."""
    source = open_images(chess_directory / "test")
    preprocessing = resolve_preprocessing(
        None, size=85, mean=CHESS_OPTIONS["mean"], std=CHESS_OPTIONS["std"]
    )
    loader = ImageLoader(source, preprocessing, open_overlay(chess_directory / "watermark.png"))
    [items] = loader.iter_batches(range(0, len(source), 3), len(source))
    return preprocessing.normalize(
        stack_pixels(image.overlaid_pixels for image in items)
    ).contiguous()


@pytest.fixture(scope="session")
def onnx_pair(chess_directory, corrected, tmp_path_factory):
    """The original and the corrected model's files."""
    model = iid_correct.load_model(MODEL_REFERENCE, chess_directory / "weights.safetensors")
    paths = [tmp_path_factory.mktemp("onnx") / name for name in ("original.onnx", "corrected.onnx")]
    for path, original in zip(paths, (True, False), strict=True):
        iid_correct.export(corrected, model, path, chess_directory / "images", original=original)
    return paths


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """The command line, in this process and in an empty directory. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["iid-correct", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        stdout, stderr = capsys.readouterr()
        exit_code = exit_info.value.code
        return (
            CliResult(1, stdout, stderr + exit_code)
            if isinstance(exit_code, str)
            else CliResult(exit_code or 0, stdout, stderr)
        )

    return run_command


@pytest.fixture
def project_directory(chess_directory, corrected, tmp_path):
    """`tmp_path` as `learn` and `suppress` leave it."""
    shutil.copy(chess_directory / "weights.safetensors", tmp_path)
    corrected.save(tmp_path / "directions.safetensors")
    (tmp_path / "iid-correct.toml").write_text(
        f"model = '{MODEL_REFERENCE}'\nimages = '{chess_directory / 'images'}'\n"
        "weights = 'weights.safetensors'\n"
        "size = 85\nmean = [0.5, 0.5, 0.5]\nstd = [0.5, 0.5, 0.5]\n"
    )
    return tmp_path


def pytest_collection_modifyitems(items):
    for item in items:
        for fixture_name, marker in ("data_directory", "real_data"), ("browser_page", "browser"):
            if fixture_name in item.fixturenames:
                item.add_marker(marker)
