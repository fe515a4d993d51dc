from dataclasses import replace

import pytest
import timm
import torch

import iid_correct
from iid_correct.correction.monitor import Monitor
from iid_correct.data.decoding import convert_to_pixels, open_image
from iid_correct.onnx_graph.session import OnnxClassifier
from tests.helpers import is_watermarked, make_random_correction, make_random_images


@pytest.mark.slow
def test_monitor_detects_watermark_in_hook_and_file(
    run_cli, project_directory, corrected, chess_model, chess_directory
):
    paths, preprocessing = (
        sorted((chess_directory / "images").iterdir())[::3],
        corrected.preprocessing,
    )
    inputs = preprocessing.normalize(
        torch.stack([convert_to_pixels(open_image(path), preprocessing) for path in paths])
    )
    with corrected.attach(chess_model) as handle, handle.watched() as scores:
        for batch in inputs.split(64):
            chess_model(batch)
    shown = torch.tensor([is_watermarked(path) for path in paths])
    assert shown.any()
    assert ((scores()[:, 0] > 0.5) == shown).float().mean() > 0.98

    assert run_cli("export", "m.onnx", "--monitor").exit_code == 0
    outputs = OnnxClassifier(project_directory / "m.onnx").compute_outputs(inputs)
    assert list(outputs) == ["logits", "concept_scores"]
    torch.testing.assert_close(outputs["concept_scores"], scores(), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_monitor_on_tokens_matches_between_hook_and_file(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("deit_tiny_patch16_224", img_size=32, depth=2).eval()
    monitor = Monitor(torch.randn(4, 2), torch.zeros(2))
    correction = replace(make_random_correction(model, ["blocks.0"], 32), monitor=monitor)
    iid_correct.export(correction, model, path := tmp_path / "m.onnx", monitor=True)
    inputs = make_random_images(5, 32) * 4 - 2
    with correction.attach(model) as handle, handle.watched() as scores:
        model(inputs)
    assert scores().std(0).min() > 1e-3
    torch.testing.assert_close(
        OnnxClassifier(path).compute_outputs(inputs)["concept_scores"], scores()
    )


def test_monitor_ignores_bypassed_and_unwatched_images(corrected, chess_model, watermarked_inputs):
    with corrected.attach(chess_model) as handle:
        with handle.watched() as scores, handle.bypassed():
            chess_model(watermarked_inputs[:2])
        chess_model(watermarked_inputs[:2])
    assert scores().shape == (0, 1)


def test_missing_monitor_error_names_next_step(corrected, chess_model, tmp_path):
    bare = replace(corrected, monitor=None)
    with pytest.raises(iid_correct.InputError, match="suppress\\(\\)` again"):
        iid_correct.export(bare, chess_model, tmp_path / "m.onnx", monitor=True)
