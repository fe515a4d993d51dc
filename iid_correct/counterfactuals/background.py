"""Pairs in which a subject is moved into another image's setting."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.collection import collect_from_pixels
from iid_correct.activations.runner import ModelRunner
from iid_correct.counterfactuals.dataset import MAX_PAIRS_PER_IMAGE, PairDataset
from iid_correct.detection.background import MIN_MEMBER_RATIO

# Stricter than a subject's mask, so that no part of the donor's subject is copied.
MIN_DONOR_RATIO = 0.8
MASK_SLOPE = 15


@dataclass(frozen=True)
class BackgroundSwapper:
    """Swaps settings among cached samples, given the result of `compute_background_scores`."""

    samples: CachedSamples
    scores: Tensor

    def compute_masks(self, indices: Tensor, threshold: float = MIN_MEMBER_RATIO) -> Tensor:
        """Return (image_count, 1, height, width), 1 on the setting and 0 on the subject."""
        scores = interpolate(self.scores[indices], self.samples.pixels.shape[2:], mode="bilinear")
        return torch.clamp((scores - threshold) * MASK_SLOPE + 0.5, 0, 1)

    def swap_pixels(self, indices: Tensor, donor_indices: Tensor) -> Tensor:
        """Return the subjects of `indices` in the settings of `donor_indices`."""
        subjects = self.samples.pixels[indices].float()
        return subjects.lerp(self._fill_settings(donor_indices), self.compute_masks(indices))

    def generate_pairs(
        self, runner: ModelRunner, indices: Tensor, pair_count: int, rng: torch.Generator
    ) -> tuple[PairDataset, Tensor]:
        """Return up to `pair_count` pairs, and their donors, which are random among `indices`."""
        order = torch.arange(min(pair_count, MAX_PAIRS_PER_IMAGE * len(indices)))
        offsets = torch.randint(1, max(2, len(indices)), order.shape, generator=rng)
        subjects, donors = (indices[key % len(indices)] for key in (order, order + offsets))
        batches = map(self.samples.split_batches, (subjects, donors))
        pixels = torch.cat([batch.half() for batch in map(self.swap_pixels, *batches, strict=True)])
        swapped = collect_from_pixels(runner, pixels, self.samples, subjects)
        return PairDataset(self.samples, subjects, swapped), donors

    def _fill_settings(self, indices: Tensor) -> Tensor:
        """Cover each subject with shifted copies of its own setting, then with its mean color."""
        pixels = self.samples.pixels[indices].float()
        masks = self.compute_masks(indices, MIN_DONOR_RATIO)
        areas = masks.sum((2, 3), keepdim=True).clamp(min=1)
        filled = ((pixels * masks).sum((2, 3), keepdim=True) / areas).expand_as(pixels)
        height, width = pixels.shape[2:]
        for shifts in ((height // 2, width // 2), (height // 2, 0), (0, width // 2), (0, 0)):
            filled = filled.lerp(pixels.roll(shifts, (2, 3)), masks.roll(shifts, (2, 3)))
        return filled
