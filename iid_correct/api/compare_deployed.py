"""`compare --a --b`: two ONNX files or served models."""

import os
from collections.abc import Sequence

from torch import Tensor

from iid_correct.activations.probing import create_probe_pixels
from iid_correct.correction.correction import Correction
from iid_correct.counterfactuals.perturbation import PerturbationInput, open_perturbations
from iid_correct.data.compositing import OverlayInput, open_overlay
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, open_images
from iid_correct.errors import ModelError, ParameterError
from iid_correct.evaluation.endpoint import InferenceEndpoint, is_url
from iid_correct.evaluation.results import Comparison
from iid_correct.evaluation.runner import run_comparison
from iid_correct.models.device import DeviceInput, select_device
from iid_correct.models.metadata import ImageSize, resolve_classes, resolve_preprocessing
from iid_correct.utils.filesystem import StrPath

DEFAULT_BATCH_SIZE = 8
DEFAULT_TIMEOUT, MAX_TIMEOUT = 30.0, 1e6


def compare_deployed(
    a: StrPath,
    b: StrPath,
    images: ImagesInput,
    *,
    correction: Correction | None = None,
    overlay: OverlayInput | None = None,
    perturbation: PerturbationInput | None = None,
    classes: Sequence[str] | None = None,
    size: ImageSize | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    timeout: float = DEFAULT_TIMEOUT,
    device: DeviceInput = None,
) -> Comparison:
    """Compare two deployed models.

    Args:
        a: The original model, as an ONNX file or an Open Inference Protocol URL.
        b: The corrected model, likewise.
        images: Test images. Without labels, only the agreement is reported.
        correction: Supplies the preprocessing and classes that are not given.
        overlay: An RGBA image or its path. It adds a pass with that on every image.
        perturbation: As in `learn`. Each adds a pass with it on every image.
        classes: The names of the models' outputs, in order.
        size: The input size, as a side or (height, width).
        mean: The normalization mean per channel, on a 0 to 1 scale.
        std: The normalization standard deviation per channel.
        batch_size: The largest number of images per request.
        timeout: Seconds to wait for a response.
        device: Where ONNX files run. By default CUDA, if ONNX Runtime supports it.

    Returns:
        The result of `compare`, with each model's latency.

    Raises:
        ParameterError: If an argument is invalid, or the preprocessing is unknown.
        DataError: If the images are unreadable, or a label matches no class.
        ModelError: If a file does not run, or the class counts differ.
        EndpointError: If a server fails. No partial result is returned.
        DeviceError: If `device` is unavailable.
    """
    if batch_size < 1:
        raise ParameterError(f"`batch_size` must be at least 1, got {batch_size}.")
    if not 0 < timeout < MAX_TIMEOUT:
        raise ParameterError(f"`timeout` must be in (0, {MAX_TIMEOUT:.0f}), got {timeout:g}.")
    preprocessing = resolve_preprocessing(
        correction.preprocessing if correction else None, size=size, mean=mean, std=std
    )
    overlay = None if overlay is None else open_overlay(overlay)
    loader = ImageLoader(open_images(images), preprocessing, overlay)
    perturbations = open_perturbations(perturbation)
    references, device = (
        [os.fspath(a), os.fspath(b)],
        select_device(device, needs_onnx_runtime=True),
    )
    original, corrected = (
        InferenceEndpoint(reference, device, timeout) for reference in references
    )
    probe_inputs = preprocessing.normalize(create_probe_pixels(preprocessing))
    batch_size = corrected.warm_up(probe_inputs, original.warm_up(probe_inputs, batch_size))
    if original.class_count != corrected.class_count:
        raise ModelError(
            f"{original.name} has {original.class_count} classes and {corrected.name} has "
            f"{corrected.class_count}. Pass two models with the same classes."
        )
    if correction and classes is None and correction.classes.count == original.class_count:
        model_classes = correction.classes
    else:
        model_classes = resolve_classes(None, original.class_count, classes)
    request_order = [original, corrected]

    def predict_both(pixels: Tensor) -> list[Tensor]:
        request_order.reverse()  # The first request competes with the decoding of the next batch.
        logits = {endpoint: endpoint(preprocessing.normalize(pixels)) for endpoint in request_order}
        return [logits[original], logits[corrected]]

    result = run_comparison(predict_both, loader, batch_size, model_classes, perturbations)
    return result.replace_fields(
        original=result.original.replace_fields(**original.compute_latency_metrics()),
        corrected=result.corrected.replace_fields(**corrected.compute_latency_metrics()),
        batch_size=batch_size,
        device=None if all(map(is_url, references)) else str(device),
    )
