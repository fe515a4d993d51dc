"""Preprocessing and class names from a model's own config."""

import math
from collections.abc import Sequence
from typing import Any

from PIL import Image
from pydantic import ValidationError
from torch import nn

from iid_correct.data.classes import Classes
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.errors import ParameterError
from iid_correct.utils.records import summarize_validation_error

ImageSize = int | tuple[int, int]

MAX_UNIT_SCALE_MEAN = 1.5  # A larger mean is on the 0 to 255 scale.
IMAGENET_CLASS_COUNT = 1000
# Libraries spell ImageNet's names differently, so this fraction of matching prefixes suffices.
MIN_IMAGENET_NAME_FRACTION = 0.9
# Hugging Face's ConvNeXt processor, which its ResNets share, crops only below this size.
CONVNEXT_CROP_LIMIT = 384


def resolve_preprocessing(
    model: nn.Module | Preprocessing | None,
    *,
    size: ImageSize | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Preprocessing:
    """Apply the overrides to a model's preprocessing. Raises ParameterError if any is missing."""
    if isinstance(model, nn.Module):
        fields = _read_timm_preprocessing(model) or _read_hugging_face_preprocessing(model)
    else:
        fields = model.model_dump() if model else {}
    if size is not None:
        fields |= {"size": (size, size) if isinstance(size, int) else size, "resize": None}
    fields |= {key: value for key, value in (("mean", mean), ("std", std)) if value is not None}
    if missing := [f"`{key}`" for key in ("size", "mean", "std") if key not in fields]:
        raise ParameterError(
            f"The model does not define its preprocessing. Pass {', '.join(missing)} with the "
            "values used in training."
        )
    try:
        preprocessing = Preprocessing(**fields)
    except ValidationError as error:
        raise ParameterError(
            f"Invalid preprocessing, {summarize_validation_error(error)}. Correct it."
        ) from error
    if mean is not None and max(mean) > MAX_UNIT_SCALE_MEAN:
        raise ParameterError(
            f"`mean` {','.join(map(str, mean))} is on a 0..255 scale. Divide it and `std` by 255."
        )
    return preprocessing


def resolve_classes(
    model: nn.Module | None, class_count: int, names: Sequence[str] | None = None
) -> Classes:
    """Name the model's outputs from `names`, or else from its config if that has names."""
    if names is not None:
        if len(names) != class_count:
            raise ParameterError(
                f"`classes` has {len(names)} names, but the model has {class_count} classes. List "
                "every output, in order."
            )
        return Classes(count=class_count, names=tuple(names))
    config = getattr(model, "pretrained_cfg", {})
    config_names = config.get("label_names") or _read_hugging_face_names(model)
    names = tuple(config_names) if config_names and len(config_names) == class_count else None
    if class_count == IMAGENET_CLASS_COUNT and (names or config.get("num_classes") == class_count):
        from timm.data.imagenet_info import ImageNetInfo

        imagenet = ImageNetInfo()
        lemmas = tuple(map(imagenet.index_to_description, range(class_count)))
        name_pairs = zip(names or lemmas, lemmas, strict=True)
        match_count = sum(name[:4] == lemma[:4] for name, lemma in name_pairs)
        if match_count > MIN_IMAGENET_NAME_FRACTION * class_count:
            wordnet_ids = imagenet.label_names()
            return Classes(count=class_count, names=names or lemmas, wordnet_ids=wordnet_ids)
    return Classes(count=class_count, names=names)


def _read_timm_preprocessing(model: nn.Module) -> dict[str, Any]:
    config = getattr(model, "pretrained_cfg", None)
    if not config:
        return {}
    size = tuple(config["input_size"][1:])
    scaled_size = tuple(math.floor(side / (config.get("crop_pct") or 1)) for side in size)
    keeps_aspect_ratio = config.get("crop_mode") != "squash" and size[0] == size[1]
    resize = config.get("resize", scaled_size[0] if keeps_aspect_ratio else scaled_size)
    fields = {key: config[key] for key in ("interpolation", "mean", "std")}
    return {"size": size, "resize": resize, **fields}


def _read_hugging_face_preprocessing(model: nn.Module) -> dict[str, Any]:
    name = getattr(getattr(model, "config", None), "name_or_path", None)
    if not name:
        return {}
    from transformers import AutoImageProcessor

    try:
        config = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    except OSError, ValueError:
        return {}
    edge = config["size"].get("shortest_edge")
    resize = edge or (config["size"]["height"], config["size"]["width"])
    size = (edge, edge) if edge else resize
    if config.get("do_center_crop"):
        size = (config["crop_size"]["height"], config["crop_size"]["width"])
    elif edge and config.get("crop_pct"):
        resize = int(edge / config["crop_pct"]) if edge < CONVNEXT_CROP_LIMIT else None
    scale = 255 * config["rescale_factor"] if config.get("do_rescale") else 255
    mean, std = [0.0] * 3, [1.0] * 3
    if config.get("do_normalize"):
        mean, std = config["image_mean"], config["image_std"]
    if any(config.get(key) for key in ("do_flip_channel_order", "rescale_offset", "include_top")):
        return {}  # A mean and a std cannot express these steps.
    return {
        "size": size,
        "resize": resize,
        "interpolation": Image.Resampling(config["resample"]).name.lower(),
        "mean": [value / scale for value in mean],
        "std": [value / scale for value in std],
    }


def _read_hugging_face_names(model: nn.Module | None) -> list[str] | None:
    labels = getattr(getattr(model, "config", None), "id2label", None) or {}
    names = [str(labels[key]) for key in sorted(labels, key=int)]
    return None if names[:1] == ["LABEL_0"] else names
