"""An image beside the concepts that it contains, as in the paper's Figure 4."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from iid_correct.correction.correction import Correction
from iid_correct.counterfactuals.estimation.cutouts import compute_peak_masks
from iid_correct.data.decoding import convert_to_image
from iid_correct.interpretability.attribution import ConceptAttribution
from iid_correct.reporting.images import outline_regions
from iid_correct.utils.text import escape_control_characters

GRID_SHAPE = (2, 4)
FIGURE_INCHES = (10.4, 6.2)


def draw_explanation(
    pixels: Tensor, title: str, attributions: Sequence[ConceptAttribution], correction: Correction
) -> Image.Image:
    """Draw the image and its first attributions."""
    figure = Figure(FIGURE_INCHES, layout="constrained")
    axes = figure.subplots(*GRID_SHAPE).flatten()
    top_suspect_ids = [
        i for suspect in correction.suspects[:1] for i in (suspect.id, *suspect.members)
    ]
    panels = [(convert_to_image(pixels).convert("RGB"), [title], "black")]
    for attribution in attributions[: len(axes) - 1]:
        heading = f"concept {attribution.id}"
        if name := correction.names.get(attribution.id):
            heading += f", {name.text}"
        if attribution.id in top_suspect_ids:
            heading += " (top suspect)"
        [image] = outline_regions(
            pixels[None], compute_peak_masks(attribution.heatmap[None], pixels.shape[1:])
        )
        lines = [heading, f"{attribution.layer}: {attribution.effect:+.2f} log-odds"]
        panels.append((image, lines, "darkgreen" if attribution.effect >= 0 else "firebrick"))
    for axis in axes:
        axis.set_axis_off()
    for axis, (image, lines, color) in zip(axes, panels, strict=False):
        axis.imshow(image)
        text = "\n".join(map(escape_control_characters, lines))
        axis.set_title(text, color=color, fontsize=11, parse_math=False)
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer).convert("RGB")
