"""A Triton repository, and `compare` through real servers."""

import json

import pytest
import urllib3

import iid_correct
from iid_correct import InputError
from iid_correct.evaluation.kserve_client import KServeClient
from tests import servers
from tests.helpers import CHESS_OPTIONS, get_outcomes
from tests.onnx_files import export_onnx

pytestmark = pytest.mark.server


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_live_triton_serves_exported_models_with_file_outcomes(
    run_cli,
    project_directory,
    onnx_pair,
    chess_directory,
    watermarked_inputs,
    chess_model,
    corrected,
    monkeypatch,
):
    (repository := project_directory / "models").mkdir()
    fixed = export_onnx(chess_model, project_directory / "fixed.onnx", 85, batch=4)
    iid_correct.export_triton(corrected, chess_model, repository, name="live", into=fixed)
    before = read_tree(repository)
    options = {
        "images": chess_directory / "test",
        "overlay": chess_directory / "watermark.png",
        **CHESS_OPTIONS,
    }
    expected = get_outcomes(iid_correct.compare_deployed(*onnx_pair, **options))

    with servers.start_triton(repository, project_directory) as triton:
        assert run_cli("export", "--triton", repository, "--monitor").exit_code == 0
        assert before.items() < read_tree(repository).items()
        for name, batch in ("chess_net", 32), ("live", 4):
            urls = [f"{triton.url}/models/{name}_{arm}" for arm in ("original", "corrected")]
            for url in urls:
                servers.wait_until_ready(f"{url}/ready", triton.log)
            result = iid_correct.compare_deployed(*urls, batch_size=100, **options)
            assert (get_outcomes(result), result.batch_size) == (expected, batch)

        image = {"name": "input", "datatype": "FP32", "shape": [1, 3, 85, 85]}
        request = {
            "inputs": [image | {"data": watermarked_inputs[0].flatten().tolist()}],
            "outputs": [{"name": "logits", "parameters": {"classification": 1}}],
        }
        url = f"{triton.url}/models/chess_net_original/infer"
        [top] = urllib3.request("POST", url, json=request).json()["outputs"][0]["data"]
        assert top.endswith(
            f":{CHESS_OPTIONS['classes'][chess_model(watermarked_inputs[:1]).argmax()]}"
        )

        infer, calls = KServeClient.run_inference, iter(range(1000))

        def kill_server_midway(server, inputs):
            if next(calls) == 20:
                triton.kill_group()
            return infer(server, inputs)

        monkeypatch.setattr(KServeClient, "run_inference", kill_server_midway)
        result = run_cli(
            "compare", chess_directory / "test", "--a", urls[0], "--b", urls[1], "--json"
        )
        assert (result.exit_code, result.stdout) == (1, "")
        assert "does not respond" in result.stderr


def test_mlserver_matches_file_outcomes(run_cli, project_directory, onnx_pair, chess_directory):
    command_line = [
        "compare",
        chess_directory / "test",
        "--overlay",
        chess_directory / "watermark.png",
        "--json",
    ]
    with servers.start_mlserver(onnx_pair, project_directory) as mlserver:
        urls = [f"{mlserver.url}/models/{path.stem}" for path in onnx_pair]
        local, served = (
            json.loads(run_cli(*command_line, "--a", a, "--b", b).stdout)
            for a, b in (onnx_pair, urls)
        )
        assert (
            "returned status 404"
            in run_cli(*command_line, "--a", urls[0], "--b", f"{urls[1]}s").stderr
        )
    assert served["overlay"] == local["overlay"]
    assert served["classes"] == local["classes"]
    assert served["corrected"]["p99_ms"] >= served["corrected"]["p50_ms"] > 0


def test_existing_triton_model_is_not_replaced(corrected, chess_model, tmp_path):
    iid_correct.export_triton(corrected, chess_model, tmp_path, tensorrt=True)
    before = read_tree(tmp_path)
    assert 'name: "tensorrt"' in (tmp_path / "model_corrected/config.pbtxt").read_text()
    with pytest.raises(InputError, match="Pass another `name`"):
        iid_correct.export_triton(corrected, chess_model, tmp_path)
    assert read_tree(tmp_path) == before
