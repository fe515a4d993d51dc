"""Does a pretrained ResNet know a zebra by its texture or by its shape? TCAV, on drawn concepts.

    python examples/texture_or_shape.py PHOTOS

PHOTOS is any directory of 100 or more photos, for the controls and the gradients.
"""

import sys
import tempfile
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

import iid_correct

# Each class with a texture that it has and a shape that it has.
CONCEPTS_BY_CLASS = {"zebra": ("stripes", "four legs"), "golf ball": ("dimples", "round")}


def draw_stripes(draw, rng):
    width = rng.randint(5, 12)
    for x in range(0, 448, 2 * width):
        draw.line([(x + rng.randint(-3, 3), y) for y in range(0, 480, 32)], "black", width)


def draw_dimples(draw, rng):
    step = rng.randint(14, 26)
    for row, y in enumerate(range(0, 448, step)):
        for x in range(row % 2 * step // 2, 448, step):
            draw.circle((x, y), 0.36 * step, (rng.randint(150, 190),) * 3)


def draw_four_legs(draw, rng):
    shade, half_width = (rng.randint(40, 140),) * 3, rng.randint(55, 75)
    draw.ellipse((224 - half_width, 190, 224 + half_width, 250), shade)
    for x in (234 - half_width, 252 - half_width, 196 + half_width, 214 + half_width):
        draw.line((x, 230, x + rng.randint(-10, 10), 305), shade, 9)
    draw.line(
        (210 + half_width, 210, 232 + half_width, 160, 256 + half_width, 180), shade, 20, "curve"
    )


def draw_circle(draw, rng):
    center = (rng.randint(205, 243), rng.randint(205, 243))
    draw.circle(center, rng.randint(50, 85), (rng.randint(40, 200),) * 3)


def draw_concepts(directory, image_count=20):
    rng = Random(0)
    renderers = {
        "stripes": draw_stripes,
        "dimples": draw_dimples,
        "four legs": draw_four_legs,
        "round": draw_circle,
    }
    for name, renderer in renderers.items():
        (directory / name).mkdir()
        for index in range(image_count):
            image = Image.new("RGB", (448, 448), (rng.randint(215, 255),) * 3)
            renderer(ImageDraw.Draw(image), rng)
            image = image.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC)
            image.crop((112, 112, 336, 336)).save(directory / name / f"{index}.png")


if __name__ == "__main__":
    model = iid_correct.load_model("timm:resnet18.a1_in1k")
    with tempfile.TemporaryDirectory() as directory:
        draw_concepts(Path(directory))
        result = iid_correct.tcav(
            model, sys.argv[1], directory, targets=list(CONCEPTS_BY_CLASS), size=224
        )
    responses = {(response.target, response.concept): response for response in result.responses}
    for target, concepts in CONCEPTS_BY_CLASS.items():
        for kind, concept in zip(("texture", "shape"), concepts, strict=True):
            response = responses[target, concept]
            print(
                f"{target}, {kind} ({concept}): TCAV {response.score:.2f}, "
                f"cosine {response.effect:+.3f}, p {response.p_value:.2g}"
            )
