"""The hook under what serving stacks do to a model."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import distributed, nn
from torch._subclasses import FakeTensorMode

from iid_correct import InputError
from tests.helpers import make_random_correction, make_random_images

INPUTS = make_random_images(3, 24) * 4 - 2


@pytest.fixture
def eager_logits(cnn_model, correction):
    """The original's logits and the corrected model's, in plain eager mode."""
    original = cnn_model(INPUTS)
    with correction.attach(cnn_model):
        corrected_logits = cnn_model(INPUTS)
    assert not corrected_logits.allclose(original, atol=0.02)
    return original, corrected_logits


@pytest.mark.parametrize(("first", "backend"), [("attach", "inductor"), ("compile", "eager")])
@pytest.mark.slow
def test_compiled_model_follows_hook_state(first, backend, cnn_model, correction, eager_logits):
    compiled = torch.compile(cnn_model, backend=backend)
    if first == "compile":
        torch.testing.assert_close(compiled(INPUTS), eager_logits[0])
    with correction.attach(compiled) as handle:
        for _ in range(2):
            torch.testing.assert_close(compiled(INPUTS), eager_logits[1])
            with handle.bypassed():
                torch.testing.assert_close(compiled(INPUTS), eager_logits[0])
    torch.testing.assert_close(compiled(INPUTS), eager_logits[0])


def test_hook_compiles_without_graph_break(corrected, chess_model, watermarked_inputs):
    original, compiled = (
        chess_model(watermarked_inputs),
        torch.compile(chess_model, backend="eager", fullgraph=True),
    )
    with corrected.attach(chess_model) as handle:
        results = []
        for call in chess_model, compiled, compiled:
            with handle.watched() as scores:
                results.append((call(watermarked_inputs), scores()))
            with handle.bypassed():
                torch.testing.assert_close(call(watermarked_inputs), original)
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_torch_export_includes_correction(cnn_model, correction, eager_logits):
    with correction.attach(cnn_model):
        graph = torch.export.export(cnn_model, (INPUTS,)).module()
    torch.testing.assert_close(graph(INPUTS), eager_logits[1])


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: torch.export.export(model, (INPUTS,)).module(),
        lambda model: torch.jit._trace.trace(model, INPUTS),  # TorchScript has no public maker now
    ],
)
def test_attach_rejects_frozen_graph(freeze, cnn_model):
    correction = make_random_correction(cnn_model, ["3"], 24)
    with pytest.raises(InputError, match="takes no hooks"):
        correction.attach(freeze(cnn_model))


def test_hook_follows_dtype_changes(cnn_model, correction, eager_logits):
    correction.attach(cnn_model)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(cnn_model(INPUTS).float(), eager_logits[1], atol=0.02, rtol=0)
    torch.testing.assert_close(
        cnn_model.half()(INPUTS.half()).float(), eager_logits[1], atol=0.005, rtol=0
    )


def test_hook_attached_in_inference_mode_passes_gradients(cnn_model, correction, eager_logits):
    with torch.inference_mode():
        correction.attach(cnn_model)
        torch.testing.assert_close(cnn_model(INPUTS), eager_logits[1])
    inputs = INPUTS.clone().requires_grad_()
    assert torch.autograd.grad(cnn_model(inputs).sum(), inputs)[0].any()


def test_deep_copy_owns_its_operator_tensors(cnn_model, correction, eager_logits):
    with correction.attach(cnn_model):
        duplicate = copy.deepcopy(cnn_model).double()
    torch.testing.assert_close(duplicate(INPUTS.double()).float(), eager_logits[1])
    torch.testing.assert_close(cnn_model(INPUTS), eager_logits[0])


def test_ddp_model_is_corrected(cnn_model, correction, eager_logits, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(cnn_model.requires_grad_())
        with correction.attach(wrapped):
            torch.testing.assert_close(wrapped(INPUTS), eager_logits[1])
    finally:
        distributed.destroy_process_group()


def test_data_parallel_replica_inherits_bypass(cnn_model, correction):
    x, layer = cnn_model[:3](INPUTS), cnn_model[3]
    original = layer(x)
    with correction.attach(cnn_model) as handle, ThreadPoolExecutor(1) as thread:
        with handle.bypassed():
            bypassing = layer._replicate_for_data_parallel()
        replicas = bypassing, layer._replicate_for_data_parallel()
        for replica in replicas:  # as `replicate` fills them in
            replica.weight, replica.bias = layer.weight, layer.bias
        outputs = list(thread.map(lambda replica: replica(x), replicas))
        assert outputs[0].equal(original)
        assert outputs[1].equal(layer(x))
        assert not outputs[1].allclose(original)


class TupleOutputConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x), "extra"


class SharedLayerModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = TupleOutputConv(3, 6, 3), nn.Conv2d(6, 6, 1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))

    def forward(self, images):
        x, extra = self.first(images)
        assert extra == "extra"
        return self.head(self.shared(self.shared(x).relu()))


@pytest.mark.parametrize("size", [24, 41])
def test_hook_corrects_tuple_outputs_and_repeated_calls(size):
    torch.manual_seed(0)
    model, images = SharedLayerModel().eval(), make_random_images(2, size)
    correction = make_random_correction(model, ["first"], 24)
    [operator] = correction.operators
    correction = replace(correction, operators=(operator, replace(operator, layer="shared")))

    def apply_operator(x):
        return operator(x.movedim(1, -1)).movedim(-1, 1)

    once = apply_operator(model.shared(apply_operator(model.first(images)[0])))
    expected = model.head(apply_operator(model.shared(once.relu())))
    with correction.attach(model):
        torch.testing.assert_close(model(images), expected)


def test_hook_reads_no_tensor_values(cnn_model, correction):
    """Tensors without values raise wherever a device would have to be waited for."""
    with correction.attach(cnn_model), FakeTensorMode(allow_non_fake_inputs=True):
        assert cnn_model(torch.empty(2, 3, 24, 24)).shape == (2, 3)


def test_concurrent_requests_match_sequential_results(cnn_model, correction):
    requests, handle = make_random_images(1000, 12).split(1), correction.attach(cnn_model)

    def serve_requests(thread):
        with torch.inference_mode(), handle.bypassed() if thread % 2 else nullcontext():
            return torch.cat([cnn_model(request) for request in requests[thread::8]])

    expected = [serve_requests(thread) for thread in range(8)]
    with ThreadPoolExecutor(8) as threads:
        for thread, logits in enumerate(threads.map(serve_requests, range(8))):
            torch.testing.assert_close(logits, expected[thread], atol=1e-6, rtol=0)
    assert expected[0].allclose(cnn_model(torch.cat(requests[0::8])), atol=1e-4)
    assert not expected[1].allclose(cnn_model(torch.cat(requests[1::8])), atol=1e-2)
