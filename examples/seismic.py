"""Weakly supervised seismic labeling with orthogonal sparse NMF: image labels to pixel maps.

    python examples/seismic.py PATCHES [OUT.png]

PATCHES has a directory of gray patches for each facies. They are put together into mosaics of four,
and each mosaic is labeled with its commonest facies only. Each facies starts some of the parts
from its mosaics, and a pixel gets the facies whose parts rebuild most of it. The lecture factorizes
raw amplitudes; here the columns are the spectra of small windows, as reflectors come at any phase.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d, interpolate, one_hot, pad

from iid_correct.concepts.learners.nmf import Factorization
from iid_correct.numerics.kmeans import fit_spherical_kmeans

WINDOW, STRIDE, COMPONENTS_PER_FACIES, MOSAIC_COUNT = 24, 8, 4, 60
PRIOR = 0.5  # how much more a mosaic's own facies counts
VARIANTS = {
    "with the orthogonality term": Factorization(),
    "without it": Factorization(orthogonality=0),
    "plain NMF": Factorization(sparsity=None, orthogonality=0, ridge=0),
}


def build_mosaics(directory, rng):
    """Images (mosaics, height, width), each one's label, and each pixel's true facies."""
    facies = [
        torch.tensor(
            np.stack(
                [Image.open(path).convert("L") for path in sorted(facies_directory.glob("*.png"))]
            )
        )
        for facies_directory in sorted(path for path in Path(directory).iterdir() if path.is_dir())
    ]
    labels, side = torch.arange(MOSAIC_COUNT) % len(facies), facies[0].shape[1]
    tiles = labels[:, None].repeat(1, 4)
    outlier_indices = torch.randint(4, (MOSAIC_COUNT,), generator=rng)
    tiles[torch.arange(MOSAIC_COUNT), outlier_indices] += torch.randint(
        1, len(facies), (MOSAIC_COUNT,), generator=rng
    )
    tiles %= len(facies)
    patches = [facies[k][torch.randint(len(facies[k]), (), generator=rng)] for k in tiles.flatten()]

    def assemble_tiles(values):
        return (
            values.reshape(MOSAIC_COUNT, 2, 2, side, side)
            .transpose(2, 3)
            .reshape(MOSAIC_COUNT, 2 * side, -1)
        )

    return (
        assemble_tiles(torch.stack(patches)) / 255,
        labels,
        assemble_tiles(tiles[..., None].expand(-1, -1, side**2)),
    )


def compute_spectra(images):
    """(mosaics, rows, columns, frequencies)."""
    padded = pad(images[:, None], (WINDOW // 2,) * 4, mode="reflect")[:, 0]
    windows = padded.unfold(1, WINDOW, STRIDE).unfold(2, WINDOW, STRIDE)
    taper = torch.hann_window(WINDOW)[:, None] * torch.hann_window(WINDOW)
    return torch.fft.rfft2((windows - windows.mean((3, 4), keepdim=True)) * taper).abs().flatten(3)


def predict_pixel_maps(images, labels, factorize, rng):
    data, initial_bases = compute_spectra(images), []
    for facies in labels.unique():
        facies_data = data[labels == facies].flatten(0, 2)
        _, clusters = fit_spherical_kmeans(facies_data, COMPONENTS_PER_FACIES, rng)
        initial_bases.append(facies_data.T @ one_hot(clusters, COMPONENTS_PER_FACIES).float())
    basis, weights = factorize(data.flatten(0, 2).T, torch.cat(initial_bases, 1), rng)
    fractions = (basis.sum(0)[:, None] * weights).unflatten(0, (-1, COMPONENTS_PER_FACIES)).sum(1)
    fractions = (
        (fractions / fractions.mean(1, keepdim=True)).T.reshape(*data.shape[:3], -1).movedim(3, 1)
    )
    fractions = fractions * (1 + PRIOR * one_hot(labels))[..., None, None]
    smooth = avg_pool2d(fractions, 5, 1, 2, count_include_pad=False)
    return interpolate(smooth, images.shape[1:], mode="bilinear", align_corners=True).argmax(1)


if __name__ == "__main__":
    images, labels, pixel_labels = build_mosaics(sys.argv[1], torch.Generator().manual_seed(0))
    maps = {
        name: predict_pixel_maps(images, labels, factorize, torch.Generator().manual_seed(0))
        for name, factorize in VARIANTS.items()
    }
    for name, prediction in (
        maps | {"the mosaic's label everywhere": labels[:, None, None]}
    ).items():
        print(f"{name}: {(prediction == pixel_labels).float().mean():.1%} of the pixels")
    if sys.argv[2:]:
        rows = [
            images,
            *(pixel_map / pixel_labels.max() for pixel_map in (pixel_labels, *maps.values())),
        ]
        sheet = torch.cat([torch.cat([*row[:8]], 1) for row in rows])
        Image.fromarray((255 * sheet).byte().numpy()).save(sys.argv[2])
