import json

import pytest
import torch
from torch import nn

import iid_correct
from iid_correct.onnx_graph.session import is_device_supported
from tests.helpers import (
    CHESS_OPTIONS,
    PREPROCESSING_ARGUMENTS,
    compute_clean_loss,
    compute_recovery,
    get_outcomes,
)
from tests.onnx_files import export_onnx

pytestmark = pytest.mark.gpu
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def onnx_cuda():
    if not is_device_supported(torch.device("cuda", 0)):
        pytest.skip("needs ONNX Runtime's CUDA provider")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_unavailable_cuda_device_is_rejected(run_cli, project_directory, chess_directory):
    for command_line in ["learn"], ["export", "m.onnx"], ["compare", chess_directory / "test"]:
        result = run_cli(*command_line, "--device", "cuda")
        assert result.exit_code == 1
        assert "Cannot use the device 'cuda'" in result.stderr
    assert "Ran on cpu" in run_cli("compare", chess_directory / "test").stdout


@cuda
def test_hook_on_gpu_does_not_synchronize(corrected, chess_model, watermarked_inputs):
    handle, inputs = corrected.attach(chess_model), watermarked_inputs.cuda()
    with handle.watched() as expected_scores:
        expected = chess_model(watermarked_inputs)
    chess_model.cuda()(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with handle.watched() as scores, torch.autocast("cuda"):
            logits = chess_model(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(logits.float().cpu(), expected, atol=0.25, rtol=0.02)
    torch.testing.assert_close(scores(), expected_scores(), atol=0.05, rtol=0)


@cuda
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_data_parallel_replicas_inherit_hook_context(corrected, chess_model, watermarked_inputs):
    original, wrapped = chess_model(watermarked_inputs), nn.DataParallel(chess_model.cuda(), [0, 0])
    with corrected.attach(wrapped) as handle:
        with handle.watched() as expected_scores:
            expected = chess_model(watermarked_inputs.cuda())
        with handle.watched() as scores:
            torch.testing.assert_close(wrapped(watermarked_inputs), expected, atol=1e-3, rtol=0)
        with handle.bypassed():
            torch.testing.assert_close(
                wrapped(watermarked_inputs).cpu(), original, atol=1e-3, rtol=0
            )
    torch.testing.assert_close(scores(), expected_scores(), atol=1e-3, rtol=0)


@cuda
def test_gpu_learning_is_deterministic_and_valid_on_cpu(chess_model, chess_directory):
    overlay = chess_directory / "watermark.png"
    first, second = (
        iid_correct.learn(chess_model, chess_directory / "images", overlay=overlay, **CHESS_OPTIONS)
        for _ in range(2)
    )
    assert first.to_bytes() == second.to_bytes()
    gpu, cpu = (
        iid_correct.compare(
            first, chess_model, chess_directory / "test", overlay=overlay, device=device
        )
        for device in (None, "cpu")
    )
    assert (gpu.device, cpu.device) == ("cuda:0", "cpu")
    assert get_outcomes(gpu) == get_outcomes(cpu)
    assert compute_recovery(gpu) > 0.9
    assert compute_clean_loss(gpu) < 0.02


@cuda
def test_onnx_workflow_runs_on_gpu(onnx_cuda, run_cli, chess_model, chess_directory, tmp_path):
    served, overlay = (
        export_onnx(chess_model, tmp_path / "m.onnx", 85),
        ("--overlay", chess_directory / "watermark.png"),
    )
    command_lines = (
        ["learn", served, chess_directory / "images", *PREPROCESSING_ARGUMENTS, *overlay],
        ["export", "out.onnx"],
        ["compare", chess_directory / "test", "--a", served, "--b", "out.onnx", *overlay],
    )
    results = [
        json.loads(run_cli(*command_line, "--json").stdout) for command_line in command_lines
    ]
    assert [result["device"] for result in results] == ["cuda:0"] * 3
    assert results[-1]["overlay"]["corrected"]["accuracy"] > 0.9
