"""Artifacts to plant. Each takes an RGB image and a random generator, and returns it marked."""

import io
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from iid_correct.data.compositing import composite_overlay

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
WORDS = ("stock photo", "PREVIEW", "sample image", "copyright 2024", "do not copy", "PhotoBank")


def create_fixed_artifact(overlay):
    return lambda image, _rng: composite_overlay(image, overlay)


def create_moving_artifact(overlay):
    """The overlay's visible part, anywhere in the image."""
    mark = overlay.crop(overlay.getchannel("A").getbbox())
    return lambda image, rng: composite_overlay(image, _place_randomly(mark, overlay.size, rng))


def _place_randomly(mark, size, rng):
    layer = Image.new("RGBA", size)
    layer.paste(mark, [rng.randint(0, a - b) for a, b in zip(size, mark.size, strict=True)])
    return layer


def create_shuffled_text_artifact(overlay, letter_count=6):
    """A line of text's letters, drawn anew for each image, at another size and place."""
    text_line = overlay.crop(overlay.getchannel("A").getbbox())
    step = text_line.width / letter_count
    glyphs = [
        text_line.crop((round(index * step), 0, round((index + 1) * step), text_line.height))
        for index in range(letter_count)
    ]

    def add_artifact(image, rng):
        selected_glyphs = rng.choices(glyphs, k=rng.randint(letter_count - 2, letter_count))
        text = Image.new("RGBA", (round(step * len(selected_glyphs)), text_line.height))
        for index, glyph in enumerate(selected_glyphs):
            text.paste(glyph, (round(index * step), 0))
        scale = min(rng.uniform(0.75, 1.2), overlay.width / text.width)
        text = text.resize([int(side * scale) for side in text.size], Image.Resampling.BICUBIC)
        return composite_overlay(image, _place_randomly(text, overlay.size, rng))

    return add_artifact


def add_changing_text(image, rng):
    """Translucent white text whose words, size and place differ from image to image."""
    layer = Image.new("RGBA", image.size, (255, 255, 255, 0))
    font = ImageFont.truetype(FONTS / "DejaVuSerif.ttf", rng.randint(22, 36))
    text = rng.choice(WORDS)
    max_x_offset = max(0, image.width - int(font.getlength(text)))
    location = (rng.randint(0, max_x_offset), rng.randint(0, image.height - 44))
    ImageDraw.Draw(layer).text(location, text, (255, 255, 255, 128), font)
    return composite_overlay(image, layer)


def add_color_cast(image, _rng):
    return composite_overlay(image, Image.new("RGBA", image.size, (0, 200, 180, 80)))


def add_date_stamp(image, rng):
    """A camera's orange date in the corner, different each time."""
    image = image.copy()
    text = f"{rng.randint(1995, 2012)} {rng.randint(1, 12):02} {rng.randint(1, 28):02}"
    font = ImageFont.truetype(FONTS / "DejaVuSansMono-Bold.ttf", image.height // 11)
    ImageDraw.Draw(image).text((image.width - 8, image.height - 8), text, "darkorange", font, "rs")
    return image


def add_border(image, _rng):
    image = image.copy()
    box = (0, 0, image.width - 1, image.height - 1)
    ImageDraw.Draw(image).rectangle(box, outline=(200, 30, 160), width=image.width // 28)
    return image


def add_dark_corners(image, _rng):
    """Opacity that rises smoothly from 60% of the way to a corner."""
    rows, columns = (np.linspace(-1, 1, length) for length in (image.height, image.width))
    distances = np.hypot(rows[:, None], columns) / 2**0.5
    fractions = np.clip((distances - 0.6) / 0.35, 0, 1)
    alpha = Image.fromarray((235 * fractions**2 * (3 - 2 * fractions)).astype(np.uint8))
    return Image.composite(Image.new("RGB", image.size), image, alpha)


def compress_jpeg(image, _rng):
    image.save(buffer := io.BytesIO(), "jpeg", quality=10)
    return Image.open(buffer).convert("RGB")


def add_noise(image, rng):
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 20, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8))


def imitate_scanner(image, _rng):
    """A horizontal motion blur and darker scan lines. Neither is a built-in perturbation."""
    pixels = np.array(image.filter(ImageFilter.BoxBlur((3, 0))), dtype=float)
    pixels[::4] *= 0.9
    return Image.fromarray(pixels.round().astype(np.uint8))


DEGRADATIONS = {
    "blur": lambda image, _rng: image.filter(ImageFilter.GaussianBlur(2)),
    "jpeg": compress_jpeg,
    "grayscale": lambda image, _rng: image.convert("L").convert("RGB"),
    "noise": add_noise,
    "scanner": imitate_scanner,
}
