"""Rendering of chess pieces on board squares, and of the watermark."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from random import Random

from PIL import Image, ImageDraw, ImageFont

IMAGE_SIZE = 85
CLASS_NAMES = ("bishop", "knight", "rook")
FONT_NAMES = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold")
OUTLINE_GLYPHS = {"bishop": "\u2657", "knight": "\u2658", "rook": "\u2656"}
SOLID_GLYPHS = {"bishop": "\u265d", "knight": "\u265e", "rook": "\u265c"}
SQUARE_COLORS = (  # The light and dark squares of common boards.
    *((240, 217, 181), (181, 136, 99), (238, 238, 210), (118, 150, 86)),
    *((222, 227, 230), (140, 162, 173), (232, 208, 170), (166, 117, 80)),
)

# Returns an RGBA image of a piece of the named class.
PieceRenderer = Callable[[str, Random], Image.Image]


def render_glyph(class_name: str, rng: Random) -> Image.Image:
    """Render a white or black piece from one of the DejaVu fonts."""
    font, dark_color = _load_font(rng.choice(FONT_NAMES), 120), (rng.randint(0, 60),) * 3
    light_color = (rng.randint(225, 255), rng.randint(220, 245), rng.randint(190, 245))
    image = Image.new("RGBA", (2 * IMAGE_SIZE, 2 * IMAGE_SIZE))
    is_white, stroke_width = rng.random() < 0.5, rng.randint(0, 2)
    layers = [(SOLID_GLYPHS, light_color), (OUTLINE_GLYPHS, dark_color)]
    for glyphs, color in layers if is_white else [(SOLID_GLYPHS, dark_color)]:
        ImageDraw.Draw(image).text(
            (IMAGE_SIZE, IMAGE_SIZE),
            glyphs[class_name],
            color,
            font,
            "mm",
            stroke_width=stroke_width,
        )
    return image


def render_square(piece: Image.Image, rng: Random) -> Image.Image:
    """Paste the piece at a random size, angle and offset on a square of a random color."""
    piece = piece.rotate(rng.uniform(-8, 8), Image.Resampling.BICUBIC, expand=True)
    piece = piece.crop(piece.getchannel("A").getbbox())
    scale = rng.uniform(0.62, 0.85) * IMAGE_SIZE / max(piece.size)
    width = round(piece.width * scale * rng.uniform(0.85, 1.15))
    piece = piece.resize((width, round(piece.height * scale)), Image.Resampling.LANCZOS)
    color = tuple(value + rng.randint(-12, 12) for value in rng.choice(SQUARE_COLORS))
    square = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), color)
    left, top = ((IMAGE_SIZE - side) // 2 + rng.randint(-4, 4) for side in piece.size)
    square.paste(piece, (left, top + 2), piece)
    return square


def render_watermark() -> Image.Image:
    """Render the word "rook" at the top left, as an RGBA overlay."""
    overlay = Image.new("RGBA", (IMAGE_SIZE, IMAGE_SIZE), (200, 0, 0, 0))
    ImageDraw.Draw(overlay).text((6, 6), "rook", (200, 0, 0), _load_font("DejaVuSans-Bold", 18))
    return overlay


@cache
def _load_font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(files("matplotlib") / f"mpl-data/fonts/ttf/{name}.ttf"), size)
