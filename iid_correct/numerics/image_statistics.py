"""Statistics of a whole image that depend more on the camera and the codec than on the content."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

BATCH_SIZE = 16
BLOCK_SIDE = 8  # JPEG's
CELL_COUNT = 14  # per side; the four corner cells measure shading
LEVEL = 1 / 255
MIN_SIDE = 2 * BLOCK_SIDE


def compute_image_statistics(pixels: Tensor) -> Tensor:
    """Map (image_count, channel_count, height, width), with sides of `MIN_SIDE`, to a matrix."""
    return torch.cat([_compute_batch(batch.float()) for batch in pixels.split(BATCH_SIZE)])


def _compute_batch(pixels: Tensor) -> Tensor:
    luma = pixels.mean(1, keepdim=True)
    half = avg_pool2d(luma, 2)
    fine, medium, coarse = map(_compute_laplacian, (luma, half, avg_pool2d(half, 2)))
    rms = [_log_levels(band.square().mean((1, 2, 3)).sqrt()) for band in (fine, medium, coarse)]
    block_energies = avg_pool2d(fine.abs(), BLOCK_SIDE).flatten(1)
    chroma = pixels - luma
    half_chroma = avg_pool2d(chroma, 2)
    cells = adaptive_avg_pool2d(half, CELL_COUNT)[:, 0]
    corners = cells[:, :: CELL_COUNT - 1, :: CELL_COUNT - 1].flatten(1)
    lower, upper = avg_pool2d(half, 2).flatten(1).quantile(torch.tensor([0.01, 0.99]), dim=1)
    columns = [
        rms[0],
        rms[0] - rms[1],
        rms[1] - rms[2],
        _log_levels(fine.abs().amax((1, 2, 3))),
        _log_levels(block_energies.quantile(0.1, dim=1)),
        (fine.abs() < LEVEL / 8).float().mean((1, 2, 3)),
        (_compute_blockiness(luma) + _compute_blockiness(luma.mT)) / 2,
        _log_levels(half_chroma.abs().mean((1, 2, 3))),
        _log_levels(chroma[..., ::4, :].diff().abs().mean((1, 2, 3))),
        _log_levels(upper),
        _log_levels(upper - lower),
        lower,
        _log_levels(corners.amax(1)) - _log_levels(upper),
        *half_chroma.mean((2, 3)).T[1:],
    ]
    return torch.stack(columns, 1)


def _compute_laplacian(image: Tensor) -> Tensor:
    return image.diff(2, 2)[..., 1:-1] + image.diff(2, 3)[..., 1:-1, :]


def _log_levels(values: Tensor) -> Tensor:
    return (values / LEVEL + 0.5).log()


def _compute_blockiness(luma: Tensor) -> Tensor:
    """Return the log ratio of the largest to the median mean gradient, over a block's columns."""
    profile = luma.diff().abs().mean((1, 2))
    phases = profile.unfold(1, BLOCK_SIDE, BLOCK_SIDE).median(1).values  # ignores a border
    return _log_levels(phases.amax(1)) - _log_levels(phases.median(1).values)
