"""A private, uncorrected copy of the user's model."""

from torch import nn

from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.correction import Correction
from iid_correct.correction.hook import remove_all_hooks
from iid_correct.errors import ModelError
from iid_correct.models.device import DeviceInput, select_device
from iid_correct.models.fingerprint import find_layer_modules
from iid_correct.models.isolation import copy_model


def copy_uncorrected_model(model: nn.Module) -> nn.Module:
    """Return the result of `copy_model`, without any attached correction."""
    model = copy_model(model)
    remove_all_hooks(model)
    return model


def create_runner(correction: Correction, model: nn.Module, device: DeviceInput) -> ModelRunner:
    """Return a runner of a copy of `model`. Raises ModelError if it has other weights."""
    model = copy_uncorrected_model(model)
    names = [*correction.layers, *(concepts.layer for concepts in correction.concepts)]
    modules = dict(model.named_modules())
    if find_layer_modules(model, correction.fingerprint, names) != [*map(modules.get, names)]:
        raise ModelError(
            "The model is wrapped differently from when the correction was learned. Pass it as "
            "it was passed to `learn()`."
        )
    return ModelRunner(model, correction.preprocessing, select_device(device, model))
