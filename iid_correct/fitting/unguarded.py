"""An operator that acts on every image: for a background, or from class labels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from iid_correct.activations.cache import CachedSamples
from iid_correct.correction.operator import Operator
from iid_correct.correction.schema import Evaluation
from iid_correct.counterfactuals.background import BackgroundSwapper
from iid_correct.fitting.output_fit import OutputFitter, OutputTask, concatenate_tasks
from iid_correct.fitting.target import Target
from iid_correct.fitting.verdict import EMPTY_EVALUATION, Evaluator, evaluate_groups

TEST_FRACTION = 0.25
MAX_LISTED_CLASS_COUNT = 10


def fit_unguarded_operator(
    fitter: OutputFitter, samples: CachedSamples, targets: Sequence[Target], labels: Tensor | None
) -> tuple[Operator, Evaluation]:
    """Fit on class labels if the targets have groups, and else on the model's own predictions."""
    swapper = next((target.swapper for target in targets if target.swapper), None)
    inputs = fitter.read_inputs(samples)
    original = fitter.predict_logits(inputs).argmax(1)
    group_columns = [target.groups for target in targets if target.groups is not None]
    if labels is not None and group_columns:
        groups = torch.stack(group_columns, 1).unique(dim=0, return_inverse=True)[1]
        operator, corrected = _cross_fit_labels(fitter, samples, inputs, labels, groups, swapper)
        evaluation = evaluate_groups(original, corrected, labels, groups, fitter.config)
    else:
        assert swapper
        operator, evaluation = _fit_swaps(fitter, samples, inputs, original, swapper)
        corrected = fitter.predict_logits(inputs, operator).argmax(1)
    is_changed, counts = (original != corrected).float(), original.bincount()
    classes = counts.argsort(descending=True, stable=True)[:MAX_LISTED_CLASS_COUNT].tolist()
    return operator, evaluation.replace_fields(
        flagged_changed=float(is_changed.mean()),
        class_changes={k: float(is_changed[original == k].mean()) for k in classes if counts[k]},
    )


def _fit_swaps(
    fitter: OutputFitter,
    samples: CachedSamples,
    inputs: Tensor,
    predictions: Tensor,
    swapper: BackgroundSwapper,
) -> tuple[Operator, Evaluation]:
    """Teach each subject in a random setting the class that it has in its own."""
    runner, config, rng = fitter.runner, fitter.config, fitter.rng
    test, training = samples.all_indices.tensor_split([int(TEST_FRACTION * len(samples))])
    pairs, _ = swapper.generate_pairs(runner, training, config.output_pair_count, rng)
    probabilities = one_hot(predictions[pairs.reference_indices], runner.class_count).float()
    task = OutputTask(
        fitter.read_inputs(pairs.counterfactual), probabilities, torch.ones(len(pairs))
    )
    # Swapped images differ from real ones, which biases the operator toward some classes.
    operator = fitter.match_class_frequencies(fitter.train_operator(task), inputs[training])
    test_pairs, _ = swapper.generate_pairs(runner, test, 2 * config.validation_pair_count, rng)
    evaluator = Evaluator(runner, samples, [*fitter.upstream, operator], None, config)
    return operator, evaluator.evaluate_pairs(EMPTY_EVALUATION, test_pairs)[0]


def _cross_fit_labels(
    fitter: OutputFitter,
    samples: CachedSamples,
    inputs: Tensor,
    labels: Tensor,
    groups: Tensor,
    swapper: BackgroundSwapper | None,
) -> tuple[Operator, Tensor]:
    """Return the operator of all labels, and each image's prediction from a fit without it."""
    runner, config = fitter.runner, fitter.config
    probabilities = one_hot(labels, runner.class_count).float()

    def create_task(task_inputs: Tensor, indices: Tensor, categories: Tensor) -> OutputTask:
        weights = 1 / categories.bincount().clamp(min=config.min_group_size)[categories[indices]]
        return OutputTask(task_inputs, probabilities[indices], weights / weights.sum())

    task, subjects = create_task(inputs, samples.all_indices, groups), samples.all_indices
    if swapper:
        pairs, _ = swapper.generate_pairs(runner, subjects, config.output_pair_count, fitter.rng)
        swapped = fitter.read_inputs(pairs.counterfactual)
        task = concatenate_tasks(task, create_task(swapped, pairs.reference_indices, labels))
        subjects = torch.cat([subjects, pairs.reference_indices])
    folds = groups.argsort(stable=True).argsort() % config.fold_count  # stratified by group
    predictions = torch.empty_like(labels)
    for fold in range(config.fold_count):
        fold_task = task._replace(weights=task.weights * (folds[subjects] != fold))
        logits = fitter.predict_logits(inputs[folds == fold], fitter.train_operator(fold_task))
        predictions[folds == fold] = logits.argmax(1)
    return fitter.train_operator(task), predictions
