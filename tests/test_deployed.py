"""`compare --a --b` on files, and on a mock server that injects failures."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import iid_correct
from iid_correct import InputError
from iid_correct.evaluation import kserve_client
from iid_correct.onnx_graph.session import OnnxClassifier
from tests.helpers import CHESS_OPTIONS, PREPROCESSING_ARGUMENTS, get_outcomes
from tests.onnx_files import export_onnx


@pytest.fixture
def small_test_directory(chess_directory, tmp_path):
    """30 labelled test images."""
    for file in (chess_directory / "test").glob("*/*-00?.png"):
        (tmp_path / "few" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "few" / file.parent.name)
    return tmp_path / "few"


@pytest.fixture
def mock_server(onnx_pair, monkeypatch):
    """The corrected model over JSON.

    `inject_failure(image_count, request_index)` may override it."""
    monkeypatch.setattr(
        kserve_client, "RETRY_POLICY", kserve_client.RETRY_POLICY.new(backoff_factor=0)
    )
    model = OnnxClassifier(onnx_pair[1])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(200, {})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            [entry] = json.loads(body)["inputs"]
            httpd.batch_sizes.append(entry["shape"][0])
            logits = model(torch.tensor(entry["data"]).view(entry["shape"]))
            output = {"name": "y", "datatype": "FP32", "shape": logits.shape}
            success = 200, {"outputs": [output | {"data": logits.flatten().tolist()}]}
            self.send_json(*httpd.inject_failure(len(logits), len(httpd.batch_sizes)) or success)

        def send_json(self, status, content):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.batch_sizes, httpd.inject_failure = [], lambda *_: None
        httpd.url = f"http://127.0.0.1:{httpd.server_port}/v2/models/m"
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield httpd
        httpd.shutdown()


def test_onnx_files_match_hooked_model_outcomes(onnx_pair, corrected, chess_model, chess_directory):
    options = {"images": chess_directory / "test", "overlay": chess_directory / "watermark.png"}
    result = iid_correct.compare_deployed(*onnx_pair, correction=corrected, **options)
    assert get_outcomes(result) == get_outcomes(
        iid_correct.compare(corrected, chess_model, **options)
    )
    assert result.overlay.fixed > 50
    assert 0 < result.corrected.p50_ms <= result.corrected.p99_ms


def test_unlabeled_images_report_only_agreement(
    run_cli, onnx_pair, chess_directory, small_test_directory
):
    for file in [*small_test_directory.glob("*/*")]:
        file.rename(small_test_directory / file.name)
    command_line = [
        "compare",
        small_test_directory,
        "--a",
        onnx_pair[0],
        "--b",
        onnx_pair[1],
        *PREPROCESSING_ARGUMENTS,
    ]
    result = json.loads(
        run_cli(*command_line, "--overlay", chess_directory / "watermark.png", "--json").stdout
    )
    assert result["agreement"] > 0.9 > result["overlay"]["agreement"]
    assert "accuracy" not in result["original"]
    assert "need labels" in run_cli(*command_line, "--fail-under", 0.5).stderr


def test_group_column_reports_worst_group_accuracy(
    onnx_pair, small_test_directory, chess_directory
):
    rows = [
        f"{path},{path.parent.name},{path.parent.name == 'rook'}"
        for path in small_test_directory.glob("*/*")
    ]
    (table := small_test_directory / "t.csv").write_text("\n".join(["path,label,group", *rows]))
    overlay = chess_directory / "watermark.png"
    result = iid_correct.compare_deployed(
        *onnx_pair, table, overlay=overlay, **CHESS_OPTIONS
    ).overlay
    others = [subset.original for subset in result.classes if subset.name != "rook"]
    assert result.original.worst_group == "False"
    assert result.original.worst_group_accuracy == pytest.approx(sum(others) / 2)
    assert result.corrected.worst_group_accuracy > result.original.worst_group_accuracy


@pytest.mark.parametrize(
    ("order", "limit", "code"),
    [
        (1, ("--fail-under", 0.85, "--max-drop", 0.05), 0),
        (-1, ("--fail-under", 0.85), 3),
        (-1, ("--max-drop", 0.05), 3),
        (1, ("--fail-under", 85), 1),
    ],
)
def test_limits_determine_exit_code(
    order, limit, code, run_cli, onnx_pair, small_test_directory, chess_directory
):
    (a, b), overlay = onnx_pair[::order], ("--overlay", chess_directory / "watermark.png")
    result = run_cli(
        "compare",
        small_test_directory,
        "--a",
        a,
        "--b",
        b,
        *PREPROCESSING_ARGUMENTS,
        *overlay,
        *limit,
    )
    assert result.exit_code == code
    assert ("with overlay" in result.stderr) == (code == 3)


def test_different_class_counts_are_rejected(
    onnx_pair, chess_model, small_test_directory, tmp_path
):
    other = export_onnx(chess_model.append(torch.nn.Linear(3, 4)), tmp_path / "other.onnx", 85)
    with pytest.raises(InputError, match=r"has 3 classes and .* has 4"):
        iid_correct.compare_deployed(onnx_pair[0], other, small_test_directory, **CHESS_OPTIONS)


@pytest.mark.parametrize(
    "failure",
    [
        lambda _, index: index % 3 and (503, {}),
        lambda images, _: images > 2 and (400, {"error": "too many"}),
    ],
    ids=["busy", "batch limit"],
)
def test_busy_or_limited_server_matches_file_outcomes(
    failure, mock_server, onnx_pair, small_test_directory
):
    mock_server.inject_failure = failure
    result = iid_correct.compare_deployed(
        onnx_pair[0], mock_server.url, small_test_directory, **CHESS_OPTIONS
    )
    assert get_outcomes(result) == get_outcomes(
        iid_correct.compare_deployed(*onnx_pair, small_test_directory, **CHESS_OPTIONS)
    )
    assert result.batch_size == (2 if failure(8, 3) else 8)


@pytest.mark.parametrize(
    ("response", "message", "attempt_count"),
    [
        ((503, {}), "returned status 503", 4),
        ((500, {"error": "out of memory"}), "out of memory", 1),
        ((307, {}), "returned status 307", 1),
        ((200, {"outputs": []}), "did not respond as an image classifier", 1),
    ],
)
def test_failed_request_aborts_comparison(
    response, message, attempt_count, mock_server, onnx_pair, small_test_directory
):
    mock_server.inject_failure = lambda _, index: index > 4 and response
    with pytest.raises(InputError, match=message):
        iid_correct.compare_deployed(
            onnx_pair[0], mock_server.url, small_test_directory, **CHESS_OPTIONS
        )
    assert len(mock_server.batch_sizes) == 4 + attempt_count


def test_timeout_error_hides_password(mock_server, onnx_pair, small_test_directory):
    is_finished, mock_server.handle_error = (
        threading.Event(),
        lambda *_: None,
    )  # Its late answers find no one.
    mock_server.inject_failure = lambda *_: is_finished.wait() and None
    url = mock_server.url.replace("//", "//me:secret@")
    with pytest.raises(InputError, match="`timeout`") as caught:
        iid_correct.compare_deployed(
            onnx_pair[0], url, small_test_directory, timeout=0.2, **CHESS_OPTIONS
        )
    is_finished.set()
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_onnxruntime_import_disables_telemetry():
    script = (
        "import os, sys, iid_correct.api.compare_deployed, iid_correct.api.export\n"
        "assert 'onnxruntime' not in sys.modules\n"
        "iid_correct.onnx_graph.session.import_onnxruntime()\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    environment = {
        key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"
    }
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n"
