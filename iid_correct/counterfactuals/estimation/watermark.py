"""Estimation of a mark from aligned images: `image = (1 - alpha) scene + alpha color`."""

import numpy as np
import torch
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from iid_correct.counterfactuals.estimation.config import EstimationConfig
from iid_correct.numerics.phase_correlation import compute_gradients


def estimate_mark(marked: Tensor, references: Tensor, config: EstimationConfig) -> Tensor | None:
    """Return RGBA (channel_count + 1, height, width), or None if the images share no mark.

    The scenes' gradients cancel in a median and the mark's remain, so the median's integral is
    what the mark adds (Dekel et al., CVPR 2017). Opacity reduces the variance across images.
    """
    marked, references = marked.float(), references.float()
    gradients = compute_gradients(marked)
    median_gradients = gradients.median(1).values
    contrast = median_gradients - compute_gradients(references).median(1).values
    is_edge = gradients.sign().mean(1).abs() > config.min_gradient_z_score / len(marked) ** 0.5
    is_edge &= median_gradients.abs().minimum(contrast.abs()) > config.min_gradient_magnitude
    median_image, std = marked.median(0).values, _compute_pixel_std(marked)
    is_constant = std < config.max_constant_std_ratio * _compute_pixel_std(references)
    support = _find_support(is_edge.any(1), is_constant, config.min_component_size)
    if not 0 < support.float().mean() < config.max_mark_area:
        return None

    solver, noise_floor = _PoissonSolver(support), config.noise_floor
    scene = solver.fill_region(median_image).clamp(noise_floor, 1 - noise_floor)
    scene_std = solver.fill_region(std[None])[0]
    difference = solver.fill_region(torch.zeros_like(median_image), median_gradients)
    noisy_alpha = (1 - std / scene_std.clamp(min=1e-3)) * support * (scene_std > noise_floor)
    is_opaque = noisy_alpha > config.min_opaque_alpha
    # The variance is too noisy per pixel, so it only determines the scale of the difference.
    magnitude = difference.norm(dim=0) * ~is_opaque
    alpha = magnitude * (magnitude * noisy_alpha).sum() / magnitude.square().sum().clamp(min=1e-12)
    min_alpha = torch.maximum(difference / (1 - scene), -difference / scene).amax(0)  # color <= 1
    alpha = alpha.maximum(min_alpha).clamp(0, 1)
    color = (scene + difference / alpha.clamp(min=1e-6)).clamp(0, 1)
    alpha = torch.where(is_opaque, 1, alpha * (alpha > noise_floor))
    return torch.cat([torch.where(is_opaque, median_image, color), alpha[None]])


def _compute_pixel_std(pixels: Tensor) -> Tensor:
    return pixels.var(0).mean(0).sqrt()


def _find_support(is_edge: Tensor, is_constant: Tensor, min_component_size: int) -> Tensor:
    """Return the area around the edges (2, height, width), and constant areas that touch it."""
    edge_mask = (is_edge.any(0) | is_edge[0].roll(1, 1) | is_edge[1].roll(1, 0)).numpy()
    kernel = np.ones((3, 3), bool)
    components, _ = ndimage.label(edge_mask, kernel)
    edge_mask &= np.bincount(components.ravel())[components] >= min_component_size
    support = ndimage.binary_dilation(edge_mask, kernel, iterations=3)
    support = ndimage.binary_erosion(support, kernel, iterations=2, border_value=1)
    return torch.from_numpy(ndimage.binary_propagation(support, mask=support | is_constant.numpy()))


class _PoissonSolver:
    """Solves for the pixels of a region from their gradients and the boundary values."""

    def __init__(self, region: Tensor):
        height, width = region.shape

        def build_difference_matrix(size: int) -> sparse.spmatrix:
            return sparse.diags([np.r_[-np.ones(size - 1), 0], np.ones(size - 1)], [0, 1])

        x_gradient = sparse.kron(sparse.eye(height), build_difference_matrix(width))
        y_gradient = sparse.kron(build_difference_matrix(height), sparse.eye(width))
        self._gradient = sparse.vstack([x_gradient, y_gradient]).tocsc()
        self._region = region.flatten().numpy()
        self._region_gradient = self._gradient[:, self._region]
        self._factors = splu((self._region_gradient.T @ self._region_gradient).tocsc())

    def fill_region(self, image: Tensor, gradients: Tensor | None = None) -> Tensor:
        """Fill (channel_count, height, width) to have `gradients`, or smoothly without them."""
        values = image.flatten(1).T.double().numpy().copy()
        values[self._region] = 0
        expected = 0 if gradients is None else gradients.movedim(1, -1).flatten(0, 2).numpy()
        residual = expected - self._gradient @ values
        values[self._region] = self._factors.solve(self._region_gradient.T @ residual)
        return torch.from_numpy(values.T).float().reshape(image.shape)
