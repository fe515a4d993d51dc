import pytest
import torch

from iid_correct import InputError
from iid_correct.counterfactuals.dataset import split_samples
from iid_correct.counterfactuals.estimation.config import EstimationConfig
from iid_correct.counterfactuals.estimation.registration import register_images, roll_images
from iid_correct.counterfactuals.estimation.tint import estimate_tint
from iid_correct.counterfactuals.estimation.watermark import estimate_mark
from iid_correct.counterfactuals.overlay import AugmentationConfig, OverlayTemplate
from iid_correct.numerics.statistics import create_rng
from tests.helpers import make_random_images

MARKED, REFERENCES, TEST_SCENES = make_random_images(90, 64).split(30)


CONFIG = EstimationConfig()


def make_mark(opacity):
    """White blocks, like letters, near the top left."""
    blocks = torch.rand(5, 10, generator=torch.Generator().manual_seed(0)) < 0.5
    rgba = torch.ones(4, 64, 64)
    rgba[3] = 0
    rgba[3, 6:21, 6:36] = opacity * blocks.repeat_interleave(3, 0).repeat_interleave(3, 1)
    return rgba


def apply_mark(pixels, rgba):
    return pixels.lerp(rgba[:-1], rgba[-1:])


def compute_relative_error(estimate, truth):
    """On new scenes, as a share of what the true mark changes."""
    watermarked_inputs = apply_mark(TEST_SCENES, truth)
    return (apply_mark(TEST_SCENES, estimate) - watermarked_inputs).norm() / (
        TEST_SCENES - watermarked_inputs
    ).norm()


@pytest.mark.parametrize("opacity", [0.5, 1.0])
def test_estimate_mark_recovers_fixed_mark(opacity):
    assert (
        compute_relative_error(
            estimate_mark(apply_mark(MARKED, make_mark(opacity)), REFERENCES, CONFIG),
            make_mark(opacity),
        )
        < 0.25
    )


def test_unrelated_images_give_no_estimate():
    assert register_images(MARKED, CONFIG) is None
    assert estimate_mark(MARKED, REFERENCES, CONFIG) is None
    assert estimate_tint(MARKED, REFERENCES, CONFIG) is None


def test_register_images_aligns_moving_mark():
    locations = torch.randint(25, (30, 2), generator=torch.Generator().manual_seed(1))
    marks = roll_images(make_mark(1.0).expand(30, -1, -1, -1), locations)
    indices, shifts = register_images(MARKED.lerp(marks[:, :3], marks[:, 3:]), CONFIG)
    assert len(indices) == 30
    assert len(((locations - shifts) % 64).unique(dim=0)) == 1


def test_estimate_tint_recovers_color_cast():
    tint = torch.tensor([0, 0.8, 0.7, 0.3])[:, None, None]
    assert (
        compute_relative_error(estimate_tint(apply_mark(MARKED, tint), REFERENCES, CONFIG), tint)
        < 0.15
    )


def test_random_location_template_is_sampled_uncropped():
    rng, template = create_rng(0), OverlayTemplate(make_mark(1.0), has_random_location=True)
    masks = torch.stack(
        [template.sample_overlay(rng, AugmentationConfig())[3] > 0 for _ in range(30)]
    )
    assert (masks.sum((1, 2)) == make_mark(1.0)[3].sum()).all()
    assert masks.float().mean(0).max() < 0.5


def test_split_samples_returns_disjoint_negative_sets():
    positive_mask = torch.arange(100) % 5 == 0
    split = split_samples(positive_mask, 192)
    indices = torch.cat([split.positive, split.training, split.validation])
    assert indices.sort().values.equal(torch.arange(100))
    assert not positive_mask[torch.cat([split.training, split.validation])].any()
    with pytest.raises(InputError, match="Add images without it"):
        split_samples(torch.ones(100, dtype=torch.bool), 192)
