import struct

import numpy as np
import pytest
import torch
from PIL import Image

from iid_correct import InputError
from iid_correct.data.classes import Classes
from iid_correct.data.compositing import open_overlay
from iid_correct.data.csv_manifest import read_manifest
from iid_correct.data.decoding import convert_to_rgb, open_image
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import open_images
from tests.helpers import make_preprocessing, write_noise_images

DOGS = Classes(
    count=3, names=("tench, Tinca tinca", "Great Dane", "pug"), wordnet_ids=("n1", "n2", "n3")
)


def load_all_images(directory):
    loader = ImageLoader(open_images(directory), make_preprocessing(24))
    return [item for batch in loader.iter_batches(range(len(loader.source)), 8) for item in batch]


@pytest.mark.parametrize(
    "labels", [["pug", "tench"], ["Pug", "tinca_tinca"], ["n3", "n1"], ["2", "0"], ["2.0", "0.0"]]
)
def test_labels_match_by_name_wordnet_id_or_index(labels):
    assert DOGS.match_labels(labels, "test") == [2, 0]


def test_directory_order_applies_only_without_class_names():
    assert Classes(count=3).match_labels(["z", "x", "y"], "test") == [2, 0, 1]
    with pytest.raises(InputError, match="'x', 'y', 'z'"):
        DOGS.match_labels(["z", "x", "y"], "test")
    with pytest.raises(InputError, match="'x', 'y'"):
        Classes(count=3).match_labels(["x", "y"], "test")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.png,cat\n2.png,dog\n",
        "\ufeffPath ; LABEL\r\na\\1.png;cat\r\n;\r\n2.png; dog\r\n",
        'My images,,\n\nnote,label,path\n"x, y",cat,a/1.png\n,dog,2.png',
    ],
)
def test_manifest_variants_parse_identically(text, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(text.encode())
    rows = [(row.path, row.label) for row in read_manifest(table)]
    assert rows == [(tmp_path / "a/1.png", "cat"), (tmp_path / "2.png", "dog")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,label\n1.png,cat\n", "no 'path' column"),
        (b"path,label\n1.png,cat\n1.png,dog\n", "Line 3 .* again"),
        (b"path,label\n1.png,tabby, cat\n", "Line 2 .* more cells"),
        ("path,label\n1.png,cat\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_ambiguous_manifest_error_names_cause(content, message, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_manifest(table)


def test_system_files_are_ignored(tmp_path):
    for directory in ("cat", "dog/nested", "__MACOSX/cat", ".ipynb_checkpoints"):
        write_noise_images(tmp_path / directory, 1)
    for name in (".DS_Store", "cat/._0.png", "cat/Thumbs.db"):
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    assert open_images(tmp_path).labels == ["cat", "dog"]


def test_unreadable_images_are_skipped_up_to_limit(tmp_path, caplog):
    (write_noise_images(tmp_path, 30) / "cut.png").write_bytes(
        (tmp_path / "0.png").read_bytes()[:99]
    )
    assert len(load_all_images(tmp_path)) == 30
    assert "cut.png" in caplog.text
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(InputError, match="More than 5%"):
        load_all_images(tmp_path)


def test_rotated_and_16_bit_files_match_plain_pixels(tmp_path):
    gray = np.random.default_rng(0).integers(256, size=(24, 24), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(gray).save(tmp_path / "plain.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "deep.PNG")
    Image.fromarray(np.rot90(gray)).save(tmp_path / "turned.png", exif=exif)
    for item in load_all_images(tmp_path):
        torch.testing.assert_close(item.pixels * 255, torch.tensor(gray).float().expand(3, -1, -1))


def build_rotated_exif(tag, kind, count, value):
    """Orientation 6, and one more entry."""
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", tag, kind, count, value)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [
        pytest.param(build_rotated_exif(0x011A, 2, 3, b"72"), (4, 8), id="resolution as text"),
        pytest.param(build_rotated_exif(0x0128, 9, 1, b"\xff" * 4), (4, 8), id="negative unit"),
        pytest.param(
            build_rotated_exif(0x0131, 11, 1, b"\0\0\x80?"), (4, 8), id="software as a float"
        ),
        pytest.param(b"Exif\0\0not a TIFF header", (8, 4), id="garbage"),
        pytest.param(b"Exif\0\0II*\0", (8, 4), id="cut off"),
    ],
)
def test_corrupt_exif_keeps_image_and_rotation(exif, size, suffix, tmp_path):
    Image.new("RGB", (8, 4)).save(tmp_path / f"photo.{suffix}", exif=exif)
    assert [image.size for image in load_all_images(tmp_path)] == [size]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a b.PNG", "P"),
        ("é.png", "RGBA"),
        ("猫.tiff", "CMYK"),
        ("x.webp", "RGB"),
        ("x.GIF", "P"),
        ("x.bmp", "RGB"),
    ],
)
def test_encodings_decode_to_same_pixels(name, mode, tmp_path):
    values = np.random.default_rng(0).integers(6, size=(24, 24, 3), dtype=np.uint8) * 51
    Image.fromarray(values).convert(mode).save(tmp_path / name, lossless=True)
    [item] = load_all_images(tmp_path)
    torch.testing.assert_close(item.pixels * 255, torch.tensor(values).permute(2, 0, 1).float())


def test_real_files_match_reference_encodings(data_directory):
    def seen(name):
        return np.asarray(
            convert_to_rgb(open_image(data_directory / "formats" / name)).resize((16, 16)), float
        )

    assert len([*map(seen, open_images(data_directory.absolute() / "formats").names)]) > 100
    twins = {
        "exif/Landscape_1.jpg": [f"exif/Landscape_{name}.jpg" for name in (3, 6, 7)],
        "pillow/hopper.png": [
            f"pillow/hopper.{name}" for name in ("gif", "webp", "avif", "Lab.tif")
        ],
        "pillow/pil_sample_rgb.jpg": ["pillow/pil_sample_cmyk.jpg"],
        "pngsuite/tbbn0g04.png": ["pngsuite/tbwn0g16.png"],
    }
    gaps = {
        name: np.abs(seen(name) - seen(plain)).mean() for plain in twins for name in twins[plain]
    }
    assert max(gaps.values()) < 12, gaps


def test_float_image_is_skipped_with_reason(tmp_path, caplog):
    Image.new("F", (8, 8), 0.5).save(write_noise_images(tmp_path, 20) / "float.tif")
    assert len(load_all_images(tmp_path)) == 20
    assert "8 or 16 bits" in caplog.text


def test_grayscale_model_gets_one_channel_from_linked_directories(tmp_path):
    for size in 10, 50:
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / f"in/{size}").symlink_to(write_noise_images(tmp_path / str(size), 1, size))
    gray = make_preprocessing(24).model_copy(update={"mean": (0.5,), "std": (0.5,)})
    [batch] = ImageLoader(open_images(tmp_path / "in"), gray).iter_batches(range(2), 2)
    assert [(image.label, image.pixels.shape) for image in batch] == [
        ("10", (1, 24, 24)),
        ("50", (1, 24, 24)),
    ]


def test_opaque_overlay_is_rejected():
    with pytest.raises(InputError, match="fully opaque"):
        open_overlay(Image.new("RGB", (8, 8)))
