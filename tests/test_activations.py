import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from iid_correct.activations.cache import ActivationCache
from iid_correct.activations.collection import collect_activations
from iid_correct.activations.config import CacheConfig
from iid_correct.activations.layer_selection import (
    find_block_layers,
    select_layers_by_depth,
    select_layers_by_name,
)
from iid_correct.activations.layout import Layout
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.config import ConceptConfig
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import open_images
from iid_correct.errors import InputError
from tests.helpers import (
    build_small_cnn,
    create_test_runner,
    make_random_images,
    write_noise_images,
)

SHAPES = {
    Layout.NCHW: (5, 3, 4),
    Layout.NHWC: (3, 4, 5),
    Layout.TOKENS: (12, 5),
    Layout.VECTORS: (5,),
}
ARCHITECTURES = {
    "resnet18": ({}, Layout.NCHW, True),
    "convnext_atto": ({}, Layout.NCHW, False),
    "deit_tiny_patch16_224": ({"img_size": 64}, Layout.TOKENS, False),
    "swin_tiny_patch4_window7_224": ({"img_size": 64, "window_size": 2}, Layout.NHWC, False),
}


@given(st.sampled_from(list(Layout)), st.integers(1, 4))
def test_flatten_positions_round_trips_in_every_layout(layout, images):
    output = torch.randn(images, *SHAPES[layout])
    flat = layout.flatten_positions(output)
    assert flat.shape == (images, 1 if layout is Layout.VECTORS else 12, 5)
    assert layout.restore_shape(flat, SHAPES[layout]).equal(output)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_resumed_pass_equals_full_pass_at_block_layers(name):
    options, layout, rectified = ARCHITECTURES[name]
    torch.manual_seed(0)
    runner, pixels = (
        create_test_runner(timm.create_model(name, **options), 64),
        make_random_images(3, 64),
    )
    layers = select_layers_by_depth(find_block_layers(runner), ConceptConfig().layer_depths)
    assert len(layers) >= 3
    assert (layers[1].layout, layers[1].is_nonnegative) == (layout, rectified)
    for layer in layers:
        interventions = {layer.name: lambda x: x.roll(1, -1)}
        whole = runner.run_forward(pixels, interventions=interventions, captured_layers=[layer])
        above = runner.run_forward(
            whole.activations[layer.name], resume_layer=layer, interventions=interventions
        )
        torch.testing.assert_close(above.logits, whole.logits, atol=1e-4, rtol=1e-3)
        assert not whole.logits.allclose(runner.predict_pixels(pixels), atol=1e-4)


def test_resumed_pass_skips_preceding_modules():
    runner, calls = create_test_runner(build_small_cnn(), 24), []
    layer = runner.layers["4"]
    start = runner.run_forward(make_random_images(2, 24), captured_layers=[layer]).activations["4"]
    runner.model[0].forward = lambda x: calls.append(x)
    assert runner.run_forward(start, resume_layer=layer).logits.shape == (2, 3)
    assert not calls


def test_can_resume_from_rejects_residual_branch():
    runner = create_test_runner(timm.create_model("resnet18", zero_init_last=False), 64)
    assert runner.can_resume_from(runner.layers["layer2.0"])
    assert not runner.can_resume_from(runner.layers["layer2.1.conv1"])


def test_trace_marks_output_before_inplace_relu_as_signed():
    layers = create_test_runner(build_small_cnn(), 24).layers
    assert (layers["1"].is_nonnegative, layers["2"].is_nonnegative) == (False, True)


def test_unknown_layer_error_lists_valid_names():
    with pytest.raises(InputError, match=r"no layer 'top'.*0, 1, 2, 3, 4"):
        select_layers_by_name(create_test_runner(build_small_cnn(), 24), ["top"])


def test_collect_activations_respects_memory_budget(tmp_path):
    runner = create_test_runner(build_small_cnn(), 24)
    loader = ImageLoader(open_images(write_noise_images(tmp_path, 60)), runner.preprocessing)
    config = CacheConfig(min_image_count=4, max_image_count=50, max_bytes=200_000)
    samples = collect_activations(runner, loader, [runner.layers["2"]], config)
    assert 100_000 < samples.pixels.nbytes + samples.cache.byte_count <= 200_000


def test_cache_stores_on_configured_device_and_reads_on_compute_device():
    layer = create_test_runner(build_small_cnn(), 24).layers["4"]
    cache = ActivationCache([layer], 3, CacheConfig(dtype=torch.float16), torch.device("meta"))
    cache.write_batch(1, {"4": torch.ones(2, layer.position_count, layer.channel_count)})
    batch = cache.read_batch(layer, torch.tensor([2, 1]))
    assert (batch.device.type, batch.dtype, batch.shape) == ("meta", torch.float32, (2, 121, 10))


def test_selected_samples_keep_metadata(tmp_path):
    runner = create_test_runner(build_small_cnn(), 24)
    loader = ImageLoader(open_images(write_noise_images(tmp_path, 20)), runner.preprocessing)
    samples = collect_activations(runner, loader, [runner.layers["2"]])
    selection = samples.select_samples(torch.tensor([7, 3]))
    assert selection.metadata == [samples.metadata[7], samples.metadata[3]]
    assert selection.pixels.equal(samples.pixels[[7, 3]])


@pytest.mark.parametrize("probe", [ModelRunner.can_resume_from, ModelRunner.has_gradients])
def test_out_of_memory_is_not_cached_as_model_property(probe):
    def fail_allocation(*_):
        raise torch.OutOfMemoryError

    runner = create_test_runner(build_small_cnn(), 24)
    with runner.model.register_forward_hook(fail_allocation), pytest.raises(torch.OutOfMemoryError):
        probe(runner, runner.layers["2"])
    assert probe(runner, runner.layers["2"])
