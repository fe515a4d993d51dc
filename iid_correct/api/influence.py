"""`influence`: RCAV for learned concepts, and TCAV for directories of examples."""

from collections.abc import Sequence

from torch import Tensor, nn

from iid_correct.activations.collection import collect_activations
from iid_correct.activations.config import CacheConfig
from iid_correct.activations.layer import Layer
from iid_correct.activations.layer_selection import (
    find_block_layers,
    select_layers_by_depth,
    select_layers_by_name,
)
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.context import LearningContext
from iid_correct.api.model import copy_uncorrected_model, create_runner
from iid_correct.concepts.config import DEFAULT_CONCEPT_CONFIG
from iid_correct.correction.correction import Correction
from iid_correct.data.classes import Classes
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, ImageSource, open_images
from iid_correct.errors import DataError, ParameterError
from iid_correct.interpretability.class_samples import (
    ClassSamples,
    select_frequent_classes,
    select_named_classes,
)
from iid_correct.interpretability.config import DEFAULT_INTERPRETABILITY_CONFIG as CONFIG
from iid_correct.interpretability.rcav import RcavTest
from iid_correct.interpretability.significance import Influence
from iid_correct.interpretability.tcav import CAV_ESTIMATORS, run_tcav
from iid_correct.models.device import DeviceInput, select_device
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.models.metadata import ImageSize, resolve_classes, resolve_preprocessing


@isolate_torch_state
def rcav(
    correction: Correction,
    model: nn.Module,
    images: ImagesInput,
    ids: Sequence[int | str] = (),
    *,
    targets: Sequence[str] = (),
    device: DeviceInput = None,
    seed: int = 0,
) -> Influence:
    """Test how each class responds when a concept's signal vector is added at every position.

    Args:
        correction: The result of `learn`.
        model: The model that it was learned on.
        images: Images of the classes to test. Unlabeled ones count as their predicted class.
        ids: Concepts by id or name. By default, the top suspect at its last layer.
        targets: The classes to test. By default, the 10 most frequent.
        device: Where the model runs. By default CUDA, if it is available.
        seed: Selects the images and the null directions.

    Returns:
        A response per concept and class, with the paper's SDC and SCDP.

    Raises:
        ParameterError: If a concept does not exist.
        DataError: If no class has enough images, or a target matches no class.
        ModelError: If `model` has other weights.
        DeviceError: If `device` is unavailable.
    """
    runner = create_runner(correction, model, device)

    def get_layer(concept_id: int) -> Layer:
        return runner.layers[correction.get_concept(concept_id).layer]

    if not (concept_ids := sorted({*map(correction.resolve_concept_id, ids)})):
        # A mark that is added at every position of an early layer resembles no real image.
        top = correction.suspects[0]
        concept_ids = [max((top.id, *top.members), key=lambda key: get_layer(key).call_index)]
    loader = ImageLoader(open_images(images), runner.preprocessing)
    context = LearningContext.from_layers(runner, loader, [*map(get_layer, concept_ids)], seed)
    class_samples = _select_class_samples(context, correction.classes, targets)
    concepts = {concept_id: correction.get_concept(concept_id) for concept_id in concept_ids}
    test = RcavTest(runner, context.samples, class_samples, CONFIG)
    return test.test_concepts(concepts, correction.classes, seed)


@isolate_torch_state
def tcav(
    model: nn.Module,
    images: ImagesInput,
    examples: ImagesInput,
    *,
    layer: str | None = None,
    cav: str = "pattern",
    targets: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    size: ImageSize | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: DeviceInput = None,
    seed: int = 0,
) -> Influence:
    """Test whether each class's gradient points along concepts that are given by examples.

    Args:
        model: The classifier. It is copied, and not modified.
        images: Images of the classes to test. They also supply the control sets.
        examples: A directory per concept, with at least 5 images each.
        layer: The layer of the test. By default, the one at about 70% of the model's depth.
        cav: The estimator: `pattern`, `filter` or `multi`.
        targets: The classes to test. By default, the 10 most frequent.
        classes: The names of the model's outputs, in order.
        size: The input size, as a side or (height, width). It disables the model's own crop.
        mean: The normalization mean per channel, on a 0 to 1 scale.
        std: The normalization standard deviation per channel.
        device: Where the model runs. By default CUDA, if it is available.
        seed: Selects the images and the control sets.

    Returns:
        A response per concept and class.

    Raises:
        ParameterError: If an argument is invalid, or the preprocessing is unknown.
        DataError: If a concept or every class has too few images.
        ModelError: If the model does not run, or has no gradients.
        DeviceError: If `device` is unavailable.
    """
    if cav not in CAV_ESTIMATORS:
        raise ParameterError(f"`cav` must be one of {', '.join(CAV_ESTIMATORS)}, got '{cav}'.")
    example_source, model = open_images(examples), copy_uncorrected_model(model)
    preprocessing = resolve_preprocessing(model, size=size, mean=mean, std=std)
    runner = ModelRunner(model, preprocessing, select_device(device, model))
    model_classes = resolve_classes(model, runner.class_count, classes)
    if layer:
        [test_layer] = select_layers_by_name(runner, [layer])
    else:  # Not the last layer, at which the gradient is the same for every image.
        layers = select_layers_by_depth(
            find_block_layers(runner), DEFAULT_CONCEPT_CONFIG.layer_depths
        )
        test_layer = layers[-2:][0]
    example_sets = _collect_example_sets(runner, example_source, test_layer)
    loader = ImageLoader(open_images(images), preprocessing)
    context = LearningContext.from_layers(runner, loader, [test_layer], seed)
    return run_tcav(
        runner,
        context.samples,
        _select_class_samples(context, model_classes, targets),
        test_layer,
        example_sets,
        CAV_ESTIMATORS[cav],
        model_classes,
        context.create_rng(),
        CONFIG,
    )


def _collect_example_sets(
    runner: ModelRunner, source: ImageSource, layer: Layer
) -> dict[str, Tensor]:
    """Return the pooled activations of each label's images."""
    config = CacheConfig(min_image_count=1, max_image_count=len(source))
    samples = collect_activations(
        runner, ImageLoader(source, runner.preprocessing), [layer], config
    )
    features, labels = (
        samples.compute_pooled_activations(layer),
        [s.label for s in samples.metadata],
    )
    example_sets = {
        name or "examples": features[[label == name for label in labels]]
        for name in sorted({*labels})
    }
    for name, example_set in example_sets.items():
        if len(example_set) < CONFIG.min_tcav_example_count:
            raise DataError(
                f"'{name}' in {source.origin} has too few images. Give each concept a directory "
                f"of {CONFIG.min_tcav_example_count} or more."
            )
    return example_sets


def _select_class_samples(
    context: LearningContext, classes: Classes, targets: Sequence[str]
) -> ClassSamples:
    samples = context.samples
    if targets:
        names = [targets] if isinstance(targets, str) else targets
        return select_named_classes(classes.match_labels(names, "`targets`"), len(samples), CONFIG)
    labels = context.match_labels(classes, log_failure=True)
    return select_frequent_classes(samples.logits.argmax(1) if labels is None else labels, CONFIG)
