"""The concepts that describe an image's setting, and the regions that they cover."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from iid_correct.activations.cache import CachedSamples
from iid_correct.concepts.concepts import Concepts, enumerate_concept_ids

BORDER_FRACTION = 1 / 7
MAP_SIDE = 28
MIN_GRID_SIDE = 3
# A concept's border ratio is its share of the border, over its share of the whole image.
MIN_MEMBER_RATIO, MAX_RATIO = 0.65, 1.2
FULL_CONTRAST_DEPTH = 0.25


@dataclass(frozen=True)
class ConceptMap:
    """The strongest concept at each position of one layer.

    Attributes:
        concept_ids: The ids of the layer's concepts.
        assignments: Indices into those, (sample_count, row_count, column_count).
        depth: The layer's relative depth.
    """

    concept_ids: range
    assignments: Tensor
    depth: float

    def compute_areas(self) -> Tensor:
        """Return each concept's fraction of each image, (sample_count, concept_count)."""
        cells = self.assignments.flatten(1)
        counts = torch.zeros(len(cells), len(self.concept_ids))
        return counts.scatter_add_(1, cells, torch.ones(cells.shape)) / cells.shape[1]

    def compute_border_ratios(self) -> Tensor:
        """Return a value per concept: about 1 or more for a setting, and near 0 for a subject."""
        rows, columns = (max(1, round(n * BORDER_FRACTION)) for n in self.assignments.shape[1:])
        is_border = torch.ones(self.assignments.shape[1:], dtype=torch.bool)
        is_border[rows:-rows, columns:-columns] = False
        border, whole = (
            cells.flatten().bincount(minlength=len(self.concept_ids)) / cells.numel()
            for cells in (self.assignments[:, is_border], self.assignments)
        )
        return (border / whole.clamp(min=1e-9)).clamp(max=MAX_RATIO)


def compute_concept_maps(samples: CachedSamples, concepts: Sequence[Concepts]) -> list[ConceptMap]:
    """Return a map for each learned layer."""
    maps = []
    for concept_ids, entry in enumerate_concept_ids(concepts):
        if entry.is_learned:
            layer = samples.cache.layers[entry.layer]
            batches = [entry.compute_logits(b).argmax(2) for b in samples.iter_activations(layer)]
            maps.append(
                ConceptMap(
                    concept_ids, layer.reshape_to_grid(torch.cat(batches).cpu()), layer.depth
                )
            )
    return maps


def select_spatial_maps(maps: Sequence[ConceptMap]) -> list[ConceptMap]:
    """Return the maps that have a border and an interior."""
    return [entry for entry in maps if min(entry.assignments.shape[1:]) >= MIN_GRID_SIDE]


def find_background_members(maps: Sequence[ConceptMap]) -> list[int]:
    """Return the concepts that are frequent at the border, deepest layer and largest area first."""
    members = []
    for entry in reversed(select_spatial_maps(maps)):
        order = entry.compute_areas().mean(0).argsort(descending=True, stable=True)
        indices = order[entry.compute_border_ratios()[order] >= MIN_MEMBER_RATIO]
        members += [entry.concept_ids[index] for index in indices.tolist()]
    return members


def compute_background_scores(maps: Sequence[ConceptMap], members: Collection[int]) -> Tensor:
    """Return the layers' mean border ratio per position, (sample_count, 1, MAP_SIDE, MAP_SIDE).

    One layer's concepts can be wrong about a region, so the layers vote, weighted by depth. A
    concept that the user added or removed gets the highest or the lowest ratio.
    """
    maps, weighted_maps = select_spatial_maps(maps), []
    for entry in maps:
        ratios = entry.compute_border_ratios()
        is_member = torch.tensor([key in members for key in entry.concept_ids])
        ratios = ratios.where(is_member == (ratios >= MIN_MEMBER_RATIO), is_member * MAX_RATIO)
        scores = interpolate(ratios[entry.assignments][:, None], MAP_SIDE, mode="bilinear")
        weighted_maps.append(entry.depth * scores)
    mean = torch.stack(weighted_maps).sum(0) / sum(entry.depth for entry in maps)
    return avg_pool2d(mean, 3, 1, 1, count_include_pad=False)


def compute_subject_contrast(scores: Tensor) -> float:
    """Return, in [0, 1], how clearly the typical image has a subject that is not at its border.

    If subjects fill the frame, every concept reaches the border. A swap then replaces the subject
    too, and a changed prediction says nothing about the setting.
    """
    depth = MIN_MEMBER_RATIO - scores.flatten(1).amin(1).median()
    return float((depth / FULL_CONTRAST_DEPTH).clamp(0, 1))
