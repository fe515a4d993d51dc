"""Two real processes under torchrun, on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import iid_correct
from iid_correct.activations.config import CacheConfig
from iid_correct.activations.probing import PROBE_IMAGE_COUNT
from iid_correct.demo.net import chess_net
from tests.helpers import PREPROCESSING_ARGUMENTS, compute_recovery
from tests.servers import HOST, find_free_port

ROOT = Path(__file__).parent.parent
# The commands one after another, so that torch is imported once. Each rank logs its batches.
SCRIPT = """
import json, sys
from iid_correct.cli import app
for line in json.loads(sys.argv[1]):
    app(line, standalone_mode=False)
"""


pytestmark = pytest.mark.slow


SHARDED_SCRIPT = """
import json, sys, iid_correct
from tests.helpers import CHESS_OPTIONS
model = iid_correct.load_model("iid_correct.demo.net:chess_net")
with iid_correct.sharded() as is_main_rank:
    try:
        iid_correct.learn(model, sys.argv[1], layers=["missing"], **CHESS_OPTIONS)
    except iid_correct.InputError as error:
        message = str(error)
    correction = iid_correct.learn(model, sys.argv[1], method="pca", concepts=4, **CHESS_OPTIONS)
with open(f"result-{is_main_rank}.json", "w") as file:
    json.dump([message, correction.compute_digest()], file)
"""


def build_logging_model():
    """Each rank logs its batch sizes. With `KILL_RANK_1`, rank 1 kills itself."""

    def log_batch_size(_module, inputs):
        rank = os.environ.get("RANK")
        with Path(f"rank-{rank}.log").open("a") as file:
            print(len(inputs[0]), file=file)
        if rank == "1" and len(inputs[0]) > 5 and os.environ.get("KILL_RANK_1"):
            os.kill(os.getpid(), 9)

    (model := chess_net()).register_forward_pre_hook(log_batch_size)
    return model


@pytest.fixture
def torchrun(project_directory):
    settings = project_directory / "iid-correct.toml"
    _, *others = settings.read_text().splitlines()
    settings.write_text("\n".join([f"model = '{__name__}:build_logging_model'", *others]))

    def run_job(*arguments, **environment):
        command_line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
        command_line += ["--master-addr", HOST, "--master-port", find_free_port(), *arguments]
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        return subprocess.run(
            [*map(str, command_line)],
            cwd=project_directory,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=400,
        )

    return run_job


def run_sharded(torchrun, project_directory, command_lines):
    """Return each command's stdout, and the number of images that rank 1 processed."""
    (project_directory / "job.py").write_text(SCRIPT)
    result = torchrun("job.py", json.dumps(command_lines), OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    batch_sizes = map(int, (project_directory / "rank-1.log").read_text().split())
    # Probes use at most PROBE_IMAGE_COUNT images, and every data batch here is larger.
    image_count = sum(size for size in batch_sizes if size > PROBE_IMAGE_COUNT)
    return result.stdout.splitlines(keepends=True), image_count


def test_killed_rank_fails_job(torchrun, chess_directory):
    result = torchrun(
        "-m", "iid_correct", "compare", chess_directory / "test", "--json", KILL_RANK_1="1"
    )
    assert result.returncode != 0
    assert "SIGKILL" in result.stderr
    assert not result.stdout


@pytest.fixture
def large_directory(chess_directory, project_directory):
    """All 750 images, and an unreadable file in each split."""
    ignore = shutil.ignore_patterns("water*")
    directory = shutil.copytree(chess_directory, project_directory / "many", ignore=ignore)
    for name in "images/0.png", "test/rook/0.png":
        (directory / name).touch()
    return directory


def test_sharded_compare_and_find_match_single_process(
    torchrun, run_cli, project_directory, chess_directory, large_directory, corrected
):
    command_lines = [
        ["compare", "many/test", "--overlay", str(chess_directory / "watermark.png"), "--json"],
        ["find", str(corrected.suppressed[0]), "many", "--all", "--json"],
    ]
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun
    try:
        expected = [run_cli(*command_line).stdout for command_line in command_lines]
    finally:
        torch.set_num_threads(thread_count)
    actual, image_count = run_sharded(torchrun, project_directory, command_lines)
    assert actual == expected
    assert len(json.loads(actual[0])["skipped"]) == 1
    # compare runs 300 images through two models, with and without the overlay; find runs 750.
    assert image_count == pytest.approx((2 * 2 * 300 + 750) / 2, rel=0.2)


def test_sharded_learn_splits_images_outside_sample(
    torchrun, project_directory, chess_directory, large_directory, corrected, chess_model
):
    overlay = str(chess_directory / "watermark.png")
    command_line = ["learn", f"{__name__}:build_logging_model", "many", "--overlay", overlay]
    command_line += [
        "--weights",
        "weights.safetensors",
        *map(str, PREPROCESSING_ARGUMENTS),
        "--json",
    ]
    [stdout], image_count = run_sharded(torchrun, project_directory, [command_line])
    assert len(json.loads(stdout)["suppressed"]) == 1
    assert image_count == pytest.approx((750 - CacheConfig().max_image_count) / 2, rel=0.2)
    actual, expected = (
        iid_correct.compare(correction, chess_model, chess_directory / "test", overlay=overlay)
        for correction in (
            iid_correct.load(project_directory / "directions.safetensors"),
            corrected,
        )
    )
    assert compute_recovery(actual) == pytest.approx(compute_recovery(expected), abs=0.05)


def test_sharded_call_gives_every_rank_the_error_or_result(
    torchrun, project_directory, chess_directory
):
    (project_directory / "job.py").write_text(SHARDED_SCRIPT)
    result = torchrun("job.py", chess_directory / "test")
    assert result.returncode == 0, result.stderr
    first, second = (json.loads(path.read_text()) for path in project_directory.glob("result-*"))
    assert first == second
    assert "no layer 'missing'" in first[0]
