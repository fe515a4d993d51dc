import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

import iid_correct
from iid_correct import InputError, load_model
from iid_correct.data.decoding import convert_to_image, convert_to_pixels
from iid_correct.models.metadata import resolve_classes, resolve_preprocessing
from tests.helpers import (
    build_small_cnn,
    create_test_runner,
    make_random_images,
    write_noise_images,
)

TEST_IMAGE = convert_to_image(make_random_images(1, 300)[0, :, :250])


def preprocess_image(model):
    preprocessing = resolve_preprocessing(model)
    return preprocessing.normalize(convert_to_pixels(TEST_IMAGE, preprocessing))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}},
        lambda state: {"model": {f"_orig_mod.{k}": v for k, v in state.items()}},
    ],
)
def test_torchvision_checkpoint_sets_class_count(wrap, tmp_path):
    original = torchvision.models.resnet18(num_classes=4).eval()
    torch.save(wrap(original.state_dict()), tmp_path / "w.pt")
    model = load_model("torchvision:resnet18", tmp_path / "w.pt")
    assert model(make_random_images(2, 32)).equal(original(make_random_images(2, 32)))
    expected = torchvision.models.ResNet18_Weights.DEFAULT.transforms()(TEST_IMAGE)
    torch.testing.assert_close(preprocess_image(model), expected)


def test_timm_config_supplies_preprocessing_and_classes():
    model = timm.create_model("resnet18.a1_in1k")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(preprocess_image(model), transform(TEST_IMAGE))
    assert resolve_classes(model, 1000).match_labels(["carton", "n01440764"], "test") == [478, 0]


@pytest.mark.slow
def test_hugging_face_directory_supplies_preprocessing_and_classes(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label={0: "cat", 1: "dog"})
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875)
    processor.save_pretrained(tmp_path)
    model = load_model(f"hf:{tmp_path}")
    expected = processor(TEST_IMAGE, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(preprocess_image(model), expected, atol=0.03, rtol=0)
    correction = iid_correct.learn(model, write_noise_images(tmp_path / "images", 20), concepts=16)
    assert correction.classes.names == ("cat", "dog")
    assert correction.suspects


def test_factory_file_imports_sibling_modules(tmp_path):
    (tmp_path / "iid_test_parts.py").write_text("from tests.helpers import build_small_cnn")
    (tmp_path / "net.py").write_text("from iid_test_parts import build_small_cnn as build")
    save_file(build_small_cnn(seed=3).state_dict(), tmp_path / "w.safetensors")
    model = load_model(f"{tmp_path}/net.py:build", tmp_path / "w.safetensors")
    assert model[0].weight.equal(build_small_cnn(seed=3)[0].weight)


def test_missing_checkpoint_keys_are_rejected(tmp_path):
    torch.save(build_small_cnn()[:7].state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"lacks 7\.weight"):
        load_model("tests.helpers:build_small_cnn", tmp_path / "w.pt")


def test_pickled_model_checkpoint_is_rejected(tmp_path):
    torch.save(build_small_cnn(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="could run code"):
        load_model("tests.helpers:build_small_cnn", tmp_path / "w.pt")


def test_missing_preprocessing_is_rejected():
    with pytest.raises(InputError, match="Pass `mean`, `std`"):
        resolve_preprocessing(build_small_cnn(), size=24)


@pytest.mark.parametrize(
    "wrap", [lambda logits: {"logits": logits, "aux": -logits}, lambda logits: (logits, -logits)]
)
def test_logits_are_extracted_from_dict_or_tuple(wrap):
    pixels, model = make_random_images(2, 24), build_small_cnn()
    model.register_forward_hook(lambda _module, _inputs, output: wrap(output))
    assert (
        create_test_runner(model, 24)
        .predict_pixels(pixels)
        .equal(create_test_runner(build_small_cnn(), 24).predict_pixels(pixels))
    )


def test_single_logit_and_probabilities_convert_to_logits():
    pixels, binary = make_random_images(2, 24), build_small_cnn().append(nn.Linear(3, 1))
    expected = create_test_runner(binary, 24).predict_pixels(pixels).softmax(1)
    torch.testing.assert_close(expected[:, 1:], binary(pixels * 4 - 2).sigmoid())
    torch.testing.assert_close(
        create_test_runner(binary.append(nn.Sigmoid()), 24).predict_pixels(pixels).softmax(1),
        expected,
    )
