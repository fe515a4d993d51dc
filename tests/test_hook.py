import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from iid_correct import InputError
from iid_correct.correction.operator import merge_operators_by_layer
from tests.helpers import make_random_correction, make_random_images

INPUTS = make_random_images(3, 24) * 4 - 2


def test_hook_clamps_only_nonnegative_layers(cnn_model, correction):
    def apply_operator(x, operator):
        gate = (torch.einsum("nchw,cu->nhwu", x, operator.filters) - operator.biases).sigmoid()
        return x - torch.einsum("nhwu,uc->nchw", gate, operator.shifts)

    rectified, signed = correction.operators
    middle = apply_operator(
        cnn_model[3](apply_operator(cnn_model[:3](INPUTS), rectified).relu()), signed
    )
    expected = cnn_model[4:](middle)
    with correction.attach(cnn_model):
        torch.testing.assert_close(cnn_model(INPUTS), expected)
        assert cnn_model[:4](INPUTS).min() < 0 <= cnn_model[:3](INPUTS).min()


def test_merged_operators_sum_their_shifts(correction):
    one = correction.operators[1]
    other, x = replace(one, shifts=one.shifts.flip(0)), torch.randn(5, 10)
    torch.testing.assert_close(
        merge_operators_by_layer([one, other])["3"](x), one(x) + other(x) - x
    )


def test_remove_restores_model_after_repeated_attach(cnn_model, correction):
    original, keys = cnn_model(INPUTS), list(cnn_model.state_dict())
    handle = correction.attach(cnn_model)
    once = cnn_model(INPUTS)
    correction.attach(cnn_model)
    assert cnn_model(INPUTS).equal(once)
    assert not once.allclose(original)
    assert list(cnn_model.state_dict()) == keys
    handle.remove()
    handle.remove()
    assert cnn_model(INPUTS).equal(original)


def test_second_correction_is_rejected(cnn_model, correction):
    other = make_random_correction(cnn_model, ["4"], 24)
    with correction.attach(cnn_model), pytest.raises(InputError, match="Remove it first"):
        other.attach(cnn_model)


def test_bypass_is_thread_local(cnn_model, correction):
    original = cnn_model(INPUTS)
    with correction.attach(cnn_model) as handle, ThreadPoolExecutor(1) as other:
        corrected_logits = cnn_model(INPUTS)
        with handle.bypassed():
            assert cnn_model(INPUTS).equal(original)
            assert other.submit(cnn_model, INPUTS).result().allclose(corrected_logits)
        assert cnn_model(INPUTS).equal(corrected_logits)


def test_bypass_is_task_local(cnn_model, correction):
    original, handle = cnn_model(INPUTS), correction.attach(cnn_model)

    async def predict_bypassed():
        with handle.bypassed():
            await asyncio.sleep(0)
            return cnn_model(INPUTS)

    async def predict_corrected():
        return cnn_model(INPUTS)

    async def predict_concurrently():
        return await asyncio.gather(predict_bypassed(), predict_corrected())

    assert [logits.equal(original) for logits in asyncio.run(predict_concurrently())] == [
        True,
        False,
    ]


def test_copy_of_hooked_model_stays_corrected(cnn_model, correction):
    correction.attach(cnn_model)
    for duplicate in copy.deepcopy(cnn_model), pickle.loads(pickle.dumps(cnn_model)):
        assert duplicate(INPUTS).equal(cnn_model(INPUTS))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: nn.ModuleDict({"backbone": model}),
        lambda model: nn.DataParallel(model).cpu(),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_attach_accepts_casts_and_wrappers(cnn_model, correction, change):
    with correction.attach(cnn_model):
        expected = cnn_model(INPUTS)
    correction.attach(change(cnn_model))
    actual = cnn_model(INPUTS.to(cnn_model[0].weight.dtype)).float()
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", ["0.weight", "1.running_var", "7.weight"])
def test_attach_rejects_changed_weights(cnn_model, correction, name):
    tensor = cnn_model.state_dict()[name]
    tensor.mul_(1 + 0.05 * torch.randn_like(tensor))
    with pytest.raises(InputError, match=f"other weights.*{name} changed"):
        correction.attach(cnn_model)


def test_attach_rejects_scripted_model(cnn_model, correction):
    with pytest.raises(InputError, match="TorchScript"):
        correction.attach(torch.jit._script.script(cnn_model))
