"""Building a module from a MODEL reference."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from iid_correct.errors import InputError, ModelError, ParameterError
from iid_correct.models.checkpoint import build_from_checkpoint, load_weights, read_checkpoint
from iid_correct.models.user_code import import_reference
from iid_correct.utils.filesystem import StrPath
from iid_correct.utils.text import summarize_exception

REFERENCE_FORMS = (
    "timm:NAME, torchvision:NAME, hf:REPO_OR_DIR, file.py:factory, package.module:factory or "
    "file.onnx"
)


def load_model(reference: str, weights: StrPath | None = None, root: StrPath = ".") -> nn.Module:
    """Build the model that a reference names.

    Args:
        reference: `timm:NAME`, `torchvision:NAME`, `hf:REPO_OR_DIR`, `file.py:factory`,
            `package.module:factory` or `file.onnx`.
        weights: A safetensors file or a saved state dict, in place of the pretrained weights.
        root: The directory that is searched first for a `package.module`.

    Returns:
        The model, in evaluation mode.

    Raises:
        ParameterError: If `reference` has none of these forms, or a file does not exist.
        ModelError: If the model cannot be built, or `weights` do not match it.
    """
    scheme, _, name = reference.partition(":")
    weights = Path(weights) if weights else None
    if weights and not weights.is_file():
        raise ParameterError(f"{weights} does not exist. Pass a checkpoint file as `weights`.")
    if is_onnx_reference(reference):
        if weights:
            raise ParameterError(f"{reference} contains its own weights. Omit `weights`.")
        from iid_correct.onnx_graph.module import OnnxModel

        return OnnxModel(Path(reference)).eval()
    if not name or not scheme:
        raise ParameterError(f"Unknown model '{reference}'. Use {REFERENCE_FORMS}.")
    try:
        if scheme in _LIBRARY_LOADERS:
            return _LIBRARY_LOADERS[scheme](name, weights).eval()
        return _load_from_factory(reference, weights, Path(root)).eval()
    except InputError:
        raise
    except Exception as error:  # The user's factory and the hub clients have no common base class.
        raise ModelError(
            f"Cannot load the model '{reference}': {summarize_exception(error)}. Check the name "
            f"({REFERENCE_FORMS}) and the network, or pass `weights`."
        ) from error


def is_module_reference(reference: str) -> bool:
    """Return whether a reference has the form `package.module:factory`."""
    is_file = ".py:" in reference or is_onnx_reference(reference)
    return reference.partition(":")[0] not in _LIBRARY_LOADERS and not is_file


def is_onnx_reference(reference: str) -> bool:
    """Return whether a reference is the path of an ONNX file."""
    return reference.lower().endswith(".onnx")


def _load_from_timm(name: str, weights: Path | None) -> nn.Module:
    import timm

    build_model: Callable[..., nn.Module] = partial(timm.create_model, name)
    return build_from_checkpoint(build_model, weights) if weights else build_model(pretrained=True)


def _load_from_torchvision(name: str, weights: Path | None) -> nn.Module:
    from torchvision import models

    pretrained = models.get_model_weights(name)["DEFAULT"]
    build_model: Callable[..., nn.Module] = partial(models.get_model, name)
    model = (
        build_from_checkpoint(build_model, weights) if weights else build_model(weights=pretrained)
    )
    # torchvision stores the preprocessing with the weights. Copy it to the model in timm's format.
    transforms = pretrained.transforms()
    vars(model)["pretrained_cfg"] = {
        "input_size": (3, transforms.crop_size[0], transforms.crop_size[0]),
        "resize": transforms.resize_size[0],
        "interpolation": transforms.interpolation.value,
        "mean": transforms.mean,
        "std": transforms.std,
        "num_classes": len(pretrained.meta["categories"]),
    }
    return model


def _load_from_hugging_face(name: str, weights: Path | None) -> nn.Module:
    if not importlib.util.find_spec("transformers"):
        raise ModelError(f"'hf:{name}' needs transformers. Run: pip install transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: nn.Module
    model, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    if weights:
        return load_weights(model, read_checkpoint(weights), weights)
    if missing_keys := [key for key in loading_info["missing_keys"] if "num_batches" not in key]:
        raise ModelError(
            f"'hf:{name}' has no weights for {min(missing_keys)}, so its predictions would be "
            "random. Use a model that was trained for image classification."
        )
    return model


def _load_from_factory(reference: str, weights: Path | None, root: Path) -> nn.Module:
    with import_reference(reference, root) as factory:
        model = factory()
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"'{reference}' returned a {type(model).__name__}. Return a torch.nn.Module."
        )
    return load_weights(model, read_checkpoint(weights), weights) if weights else model


_LIBRARY_LOADERS = {
    "timm": _load_from_timm,
    "torchvision": _load_from_torchvision,
    "hf": _load_from_hugging_face,
}
