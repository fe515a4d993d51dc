"""`explain`: the concepts that one prediction depends on."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import nn

from iid_correct.api.model import create_runner
from iid_correct.concepts.concepts import enumerate_concept_ids
from iid_correct.correction.correction import Correction
from iid_correct.data.decoding import DECODE_ERRORS, convert_to_pixels, convert_to_rgb, open_image
from iid_correct.errors import DataError
from iid_correct.interpretability.attribution import ConceptAttribution, compute_attributions
from iid_correct.models.device import DeviceInput
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.reporting.explanation_figure import draw_explanation
from iid_correct.utils.filesystem import StrPath
from iid_correct.utils.text import summarize_exception


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`.

    Attributes:
        prediction: The name of the original model's predicted class.
        probability: Its probability.
        concepts: The concepts in the image, largest absolute effect first.
        picture: A figure of the image and the first seven concepts.
    """

    prediction: str
    probability: float
    concepts: tuple[ConceptAttribution, ...]
    picture: Image.Image


@isolate_torch_state
def explain(
    correction: Correction,
    model: nn.Module,
    image: StrPath | Image.Image,
    *,
    device: DeviceInput = None,
) -> Explanation:
    """Attribute the original model's prediction on one image to concepts.

    Args:
        correction: The result of `learn`.
        model: The model that it was learned on.
        image: A PIL image or its path.
        device: Where the model runs. By default CUDA, if it is available.

    Returns:
        The prediction, and each concept's effect on its log-odds.

    Raises:
        DataError: If `image` is unreadable.
        ModelError: If `model` has other weights.
        DeviceError: If `device` is unavailable.
    """
    try:
        image = image if isinstance(image, Image.Image) else open_image(Path(image))
        pixels = convert_to_pixels(convert_to_rgb(image), correction.preprocessing)
    except DECODE_ERRORS as error:
        raise DataError(
            f"Cannot read {image}: {summarize_exception(error)}. Pass one image."
        ) from error
    runner = create_runner(correction, model, device)
    probability, class_index = runner.predict_pixels(pixels[None])[0].softmax(0).max(0)
    attributions = [
        attribution
        for concept_ids, concepts in enumerate_concept_ids(correction.concepts)
        for attribution in compute_attributions(runner, pixels, concepts, concept_ids)
    ]
    attributions.sort(key=lambda attribution: -abs(attribution.effect))
    class_name = correction.classes.get_name(int(class_index))
    picture = draw_explanation(pixels, f"{class_name}: {probability:.1%}", attributions, correction)
    return Explanation(class_name, float(probability), tuple(attributions), picture)
