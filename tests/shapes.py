"""Small images whose class is the color of a central disk, with planted shortcuts."""

import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torchvision.transforms.functional import to_tensor

from iid_correct.counterfactuals.perturbation import parse_builtin_specification
from iid_correct.data.decoding import convert_to_image
from iid_correct.numerics.statistics import create_rng

SIZE = 32
CLASSES = ("orange", "red")
OPTIONS = {"classes": CLASSES, "size": SIZE, "mean": (0.5,) * 3, "std": (0.25,) * 3, "concepts": 12}
ARGUMENTS = ("--size", SIZE, "--mean", "0.5,0.5,0.5", "--std", "0.25,0.25,0.25", "--concepts", 12)


def draw_images(count, seed, agreement=0.5, noise_agreement=None):
    """Return pixels, labels and attributes. The attribute is the setting, or else noise."""
    rng, labels = create_rng(seed), torch.arange(count) % 2

    def draw_attributes(probability):
        return labels ^ (torch.rand(count, generator=rng) > probability)

    attributes = draw_attributes(agreement)
    settings = torch.tensor([[0.15, 0.6, 0.2], [0.15, 0.3, 0.7]])[attributes]
    subjects = torch.tensor([[0.85, 0.45, 0.2], [0.85, 0.3, 0.2]])[labels]
    subjects += 0.04 * torch.randn(count, 3, generator=rng)
    axis, centers = (
        torch.arange(SIZE),
        SIZE / 2 + 4 * (torch.rand(2, count, 1, 1, 1, generator=rng) - 0.5),
    )
    is_subject = torch.hypot(axis[:, None] - centers[0], axis - centers[1]) < SIZE / 4
    pixels = torch.where(is_subject, subjects[..., None, None], settings[..., None, None])
    texture = interpolate(torch.randn(count, 3, 4, 4, generator=rng), SIZE, mode="bilinear")
    pixels = (pixels + 0.03 * texture).clamp(0, 1)
    if noise_agreement:
        attributes = labels * (torch.rand(count, generator=rng) < noise_agreement)
        noise = parse_builtin_specification("noise:30")
        for index in attributes.nonzero()[:, 0]:
            pixels[index] = noise.generate_counterfactual(pixels[index], rng)
    return pixels, labels, attributes


def build_model():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(
            nn.Conv2d(inputs, 24, side, stride, side // 2, padding_mode="replicate"),
            nn.BatchNorm2d(24),
            nn.ReLU(),
        )
        for inputs, side, stride in ((3, 3, 2), (24, 3, 1), (24, 1, 1))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 2))


def train_model(pixels, labels):
    model, rng = build_model(), create_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    with torch.enable_grad():
        for _ in range(120):
            batch = torch.randint(len(pixels), (48,), generator=rng)
            optimizer.zero_grad()
            cross_entropy(model((pixels[batch] - 0.5) / 0.25), labels[batch]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def write_images(directory, pixels, labels=None):
    for index, image in enumerate(pixels):
        path = directory / ("" if labels is None else CLASSES[labels[index]]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        convert_to_image(image).save(path)
    return directory


def compute_worst_group(model, images):
    pixels, labels, attributes = images
    is_correct = (model((pixels - 0.5) / 0.25).argmax(1) == labels).float()
    groups = 2 * labels + attributes
    return float((groups.bincount(is_correct) / groups.bincount()).min())


def read_images(paths):
    return torch.stack([to_tensor(Image.open(path)) for path in paths])
