"""Selection of layers by name or by depth."""

from collections.abc import Sequence
from itertools import groupby

from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.errors import ModelError, ParameterError


def select_layers_by_name(runner: ModelRunner, names: Sequence[str]) -> list[Layer]:
    """Return the named layers in call order."""
    if unknown_names := [name for name in names if name not in runner.layers]:
        raise ParameterError(
            f"The model has no layer '{unknown_names[0]}' that runs once and returns activations. "
            f"Choose from: {', '.join(runner.layers)}"
        )
    return sorted({runner.layers[name] for name in names}, key=lambda layer: layer.call_index)


def find_block_layers(runner: ModelRunner) -> list[Layer]:
    """Return the resumable spatial layers at which the model's blocks end, in call order."""
    layers = [layer for layer in runner.layers.values() if layer.channel_count > 1]
    spatial_layers = [layer for layer in layers if layer.position_count > 1] or layers[:-1]
    if not spatial_layers:
        raise ModelError(
            "The model has no hidden layer that runs once and returns activations. Build it from "
            "torch.nn modules, so that it can take a forward hook."
        )
    layers_by_depth = groupby(spatial_layers, key=lambda layer: layer.depth)
    candidates = [min(group, key=_get_preference_key) for _, group in layers_by_depth]
    # A residual block has many inner layers and none is resumable, so they are not probed.
    candidates = [layer for layer in candidates if not _is_inside_block(layer, candidates, runner)]
    return [layer for layer in candidates if runner.can_resume_from(layer)] or candidates


def select_layers_by_depth(layers: Sequence[Layer], depths: Sequence[float]) -> list[Layer]:
    """Return the layer nearest to each relative depth, or the last ones if there are few."""
    if len(layers) <= len(depths) + 1:
        return list(layers[-len(depths) :])
    max_depth = layers[-1].depth
    nearest = {min(layers, key=lambda layer: abs(layer.depth - max_depth * d)) for d in depths}
    return sorted(nearest, key=lambda layer: layer.call_index)


def _get_preference_key(layer: Layer) -> tuple[int, bool, int, int]:
    """Among layers of equal depth, prefer the smallest, rectified, outermost, then last."""
    return layer.position_count, not layer.is_nonnegative, layer.name.count("."), -layer.call_index


def _is_inside_block(layer: Layer, candidates: Sequence[Layer], runner: ModelRunner) -> bool:
    """Return whether the first candidate with the same parent module is not resumable."""
    parent_name = layer.name.rpartition(".")[0]
    first = next(other for other in candidates if other.name.rpartition(".")[0] == parent_name)
    return bool(parent_name) and not runner.can_resume_from(first)
