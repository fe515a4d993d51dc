"""Published corrections. Each is told which learning images are marked.

Each also gets the layer or strength that does best on the test images, which flatters it.
"""

import copy
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.cases import fit_logistic
from iid_correct.concepts.vectors import estimate_pattern_vectors

with patch.object(
    torch.jit, "script", lambda function: function, create=True
):  # torch has dropped it
    from concept_erasure import LeaceEraser


def run_training_free_peers(scorer):
    """Return (layer, outcomes) of P-ClArC, its reactive form and LEACE, on mean-pooled features."""
    samples = scorer.collect_samples(scorer.prepared.get_learning_directory(), scorer.layers)
    trials = [
        trial for layer in scorer.layers for trial in _iter_layer_trials(scorer, samples, layer)
    ]
    trials.sort(key=lambda trial: _count_correct_marked(trial[2]))
    return {name: (layer, outcomes) for name, layer, outcomes in trials}


def _iter_layer_trials(scorer, samples, layer):
    def compute_features(images):
        return images.compute_pooled_activations(layer).to(scorer.runner.device)

    def predict_test_sets(intervention):
        return {
            id(images): scorer.predict_cached(images, {layer.name: intervention})
            for images in scorer.test_sets
        }

    features = compute_features(samples)
    is_marked = scorer.get_marked_mask(samples).to(features.device)
    projected = predict_test_sets(create_pclarc_intervention(features, is_marked))
    yield "P-ClArC", layer.name, scorer.compute_outcomes(lambda images: projected[id(images)])

    mean, std = features.mean(0), features.std(0) + 1e-6
    classifier = nn.Linear(layer.channel_count, 2, device=features.device)
    fit_logistic(classifier, (features - mean) / std, is_marked.long())

    def predict_reactively(images):
        logits = classifier((compute_features(images) - mean) / std)
        return torch.where(
            logits.argmax(1, keepdim=True).bool().cpu(), projected[id(images)], images.logits
        )

    yield "reactive P-ClArC", layer.name, scorer.compute_outcomes(predict_reactively)

    erased = predict_test_sets(create_leace_intervention(features, is_marked))
    yield "LEACE", layer.name, scorer.compute_outcomes(lambda images: erased[id(images)])


def retrain_last_layer(scorer):
    """Refit the last linear layer on every labeled image, with and without the artifact."""
    head = [module for module in scorer.runner.model.modules() if isinstance(module, nn.Linear)][-1]
    test_sets, head_inputs, test_features = scorer.test_sets, [], {}
    with head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
        directories = [
            scorer.prepared.get_labeled_directory(f, is_correlated=False) for f in (0, 1)
        ]
        labels = torch.cat(
            [scorer.get_labels(scorer.collect_samples(path)) for path in directories]
        )
        features = torch.cat(head_inputs)
        for samples in test_sets:
            head_inputs.clear()
            scorer.predict_cached(
                samples, {scorer.layers[-1].name: lambda activations: activations}
            )
            test_features[id(samples)] = torch.cat(head_inputs)
    trials = []
    for penalty in (1.0, 10.0, 100.0):
        new_head = copy.deepcopy(head)
        new_head.weight.requires_grad_()
        fit_logistic(new_head, features, labels.to(features.device), penalty, head.weight)
        outcomes = scorer.compute_outcomes(
            lambda s, head=new_head: head(test_features[id(s)]).cpu()
        )
        trials.append((f"penalty {penalty:g}", outcomes))
    return {"last-layer retraining": max(trials, key=lambda trial: _count_correct_marked(trial[1]))}


def _count_correct_marked(outcomes):
    return outcomes[3].count("1")


def create_pclarc_intervention(features, is_marked):
    """Move each image's mean along the Pattern-CAV, to the unmarked images' value."""
    direction = estimate_pattern_vectors(features, is_marked[:, None])[0]
    baseline = (features[~is_marked] @ direction).mean()
    return _shift_positions(lambda mean: direction * (baseline - mean @ direction[:, None]))


def create_leace_intervention(features, is_marked):
    eraser = LeaceEraser.fit(features, is_marked.float())
    return _shift_positions(lambda mean: eraser(mean) - mean)


def _shift_positions(compute_shift):
    def apply_shift(activations):
        flat = activations.flatten(1, -2)
        return (flat + compute_shift(flat.mean(1))[:, None]).view_as(activations)

    return apply_shift
