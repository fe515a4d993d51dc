"""`learn`: concepts, suspects, and a correction for those that the evidence identifies."""

from collections.abc import Sequence

from torch import nn

from iid_correct.activations.runner import ModelRunner
from iid_correct.api.context import validate_fit_options
from iid_correct.api.evidence import open_evidence
from iid_correct.api.learning_run import LearningRun
from iid_correct.api.model import copy_uncorrected_model
from iid_correct.api.report import ReportOutput
from iid_correct.concepts.learners.registry import get_learner
from iid_correct.concepts.scoring import (
    score_source,
)
from iid_correct.correction.correction import Correction
from iid_correct.counterfactuals.perturbation import PerturbationInput
from iid_correct.data.compositing import OverlayInput
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, open_images
from iid_correct.distributed import run_on_main_rank
from iid_correct.errors import ParameterError
from iid_correct.models.device import DeviceInput, select_device
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.models.metadata import ImageSize, resolve_classes, resolve_preprocessing

MAX_CONCEPT_COUNT = 4096


@isolate_torch_state
def learn(
    model: nn.Module,
    images: ImagesInput,
    *,
    examples: ImagesInput | None = None,
    overlay: OverlayInput | None = None,
    perturbation: PerturbationInput | None = None,
    counterexamples: ImagesInput | None = None,
    layers: Sequence[str] = (),
    concepts: int | None = None,
    classes: Sequence[str] | None = None,
    size: ImageSize | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    method: str = "iid",
    fit: str = "auto",
    force: bool = False,
    device: DeviceInput = None,
    seed: int = 0,
    report: ReportOutput | None = None,
) -> Correction:
    """Learn concepts without labels, rank the suspects, and suppress what the evidence identifies.

    The evidence is `examples`, `overlay`, `perturbation`, or else the class labels of `images`.
    With none, or if the fit is rejected, nothing is suppressed. `Correction.rejection` says why.

    Args:
        model: The classifier. It is copied, and not modified.
        images: A directory, a CSV manifest or a map-style dataset of at least 16 images.
        examples: At least 10 images that contain the artifact.
        overlay: The artifact as an RGBA image, or its path.
        perturbation: Adds the shortcut to an image: a specification such as `blur:2`, a function
            of a PIL image, or several of those.
        counterexamples: At least 10 images of the subjects of `examples`, without the artifact.
        layers: The only layers to learn and correct at. By default, several block outputs.
        concepts: The number of concepts per layer, 64 by default.
        classes: The names of the model's outputs, in order.
        size: The input size, as a side or (height, width). It disables the model's own crop.
        mean: The normalization mean per channel, on a 0 to 1 scale.
        std: The normalization standard deviation per channel.
        method: The name of the concept learner.
        fit: `auto`, or `paper` for the single-unit operator.
        force: Whether to disable the 1% limit, and keep a correction that would be rejected.
        device: Where the model runs. By default CUDA, if it is available.
        seed: The same seed gives the same result on the same machine.
        report: A path for the HTML report.

    Returns:
        The concepts, the suspects and any operators.

    Raises:
        ParameterError: If an argument is invalid, or the preprocessing is unknown.
        DataError: If the images or the evidence are unreadable or too few.
        ModelError: If the model does not run, or its activations are constant.
        DeviceError: If `device` is unavailable.
        WriteError: If `report` cannot be written.
    """
    validate_fit_options(fit, seed)
    learner = get_learner(method)
    if concepts is not None and not 2 <= concepts <= MAX_CONCEPT_COUNT:
        raise ParameterError(f"`concepts` must be in [2, {MAX_CONCEPT_COUNT}], got {concepts}.")
    source, evidence = (
        open_images(images),
        open_evidence(examples, overlay, perturbation, counterexamples),
    )
    model = copy_uncorrected_model(model)
    preprocessing = resolve_preprocessing(model, size=size, mean=mean, std=std)
    runner = ModelRunner(model, preprocessing, select_device(device, model))
    loader = ImageLoader(source, preprocessing)
    run = LearningRun(runner, loader, evidence, resolve_classes(model, runner.class_count, classes))
    layer_names = [layers] if isinstance(layers, str) else layers
    request = run_on_main_rank(lambda: run.find_suspects(layer_names, learner, concepts, seed))
    image_names, image_scores = score_source(runner, loader, request)
    return run_on_main_rank(
        lambda: run.build_correction(image_names, image_scores, fit, force, report)
    )
