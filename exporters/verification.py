"""Verification of an exported file against the hooked model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.correction import Correction
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.errors import ExportError
from iid_correct.exporters.config import VerificationConfig
from iid_correct.exporters.insertion import MONITOR_OUTPUT_NAME
from iid_correct.models.outputs import OutputType, extract_class_scores, infer_output_type
from iid_correct.numerics.statistics import create_rng
from iid_correct.onnx_graph.session import OnnxClassifier


def load_candidate_pixels(
    correction: Correction, loaders: Sequence[ImageLoader], config: VerificationConfig
) -> Tensor:
    """Return the suppressed suspects' top images and evenly spaced others, padded with noise."""
    preprocessing, image_count = correction.preprocessing, max(config.batch_sizes)
    suspects = filter(None, map(correction.get_suspect, correction.suppressed))
    top_keys = {key for suspect in suspects for key in suspect.image_keys[:image_count]}
    images: list[Tensor] = []
    for loader in loaders:
        keys = map(loader.source.compute_image_key, loader.source.names)
        indices = {index for index, key in enumerate(keys) if key in top_keys}
        indices.update(range(0, len(loader.source), -(-len(loader.source) // image_count)))
        for [image] in loader.iter_batches(sorted(indices), 1):
            images += stack_pixels([image.pixels, image.overlaid_pixels])
    shape = (image_count, preprocessing.channels, *preprocessing.size)
    return torch.stack([*images, *torch.rand(shape, generator=create_rng(0))[len(images) :]])


def generate_verification_inputs(
    runner: ModelRunner,
    operators: Sequence[Operator],
    pixels: Tensor,
    output_type: OutputType,
    config: VerificationConfig,
) -> Tensor:
    """Return the images that the correction affects most. On others, verification cannot fail.

    If `pixels` leave the gates closed, gradient ascent on the best image opens them.
    """
    interventions, image_count = merge_operators_by_layer(operators), max(config.batch_sizes)
    layers = [runner.layers[name] for name in interventions]
    for _ in range(config.max_ascent_step_count):
        original = runner.predict_pixels(pixels)
        logits = [original, runner.predict_pixels(pixels, interventions)]
        if output_type is OutputType.PROBABILITIES:  # A softmax hides changes to confident logits.
            logits = [_clamp_log_probabilities(tensor, config) for tensor in logits]
        effects = (logits[0] - logits[1]).abs().amax(1)
        pixels = pixels[effects.argsort(descending=True).repeat(image_count)[:image_count]]
        target_effect = config.target_effect * _compute_tolerance_scale(original, config)
        if effects.max() > target_effect or not runner.has_gradients(None):
            break
        with torch.enable_grad():
            image = pixels[:1].clone().requires_grad_()
            _, activations = runner.run_forward(image, captured_layers=layers, stop_early=True)
            gate_logits = [
                (activations[op.layer] @ op.filters - op.biases).flatten() for op in operators
            ]
            gate_logits += [
                (activations[op.layer].mean(1) @ op.context_filters - op.context_biases).flatten()
                for op in operators
                if op.context_filters is not None and op.context_biases is not None
            ]
            peaks = [
                values.topk(1 + len(values) // config.gates_per_ascent_peak).values.mean()
                for values in gate_logits
            ]
            (gradient,) = torch.autograd.grad(torch.stack(peaks).sum(), image)
        pixels[:1] = (pixels[:1] + config.ascent_step_size * gradient.sign()).clamp(0, 1)
    return pixels


@dataclass(frozen=True)
class ExportVerifier:
    """The PyTorch model's outputs on `inputs`, which an exported file must reproduce.

    Attributes:
        inputs: Normalized images.
        original_scores: The output without the hook.
        corrected_scores: The output with the hook, or None for an uncorrected export.
        monitor_scores: The hook's concept scores, if the file has that output.
        device: Where ONNX Runtime runs.
        config: The tolerances.
    """

    inputs: Tensor
    original_scores: Tensor
    corrected_scores: Tensor | None
    monitor_scores: Tensor | None
    device: torch.device
    config: VerificationConfig

    def verify_source_model(self, path: Path) -> Tensor:
        """Return the output of the user's file, which must match the uncorrected model's."""
        scores = OnnxClassifier(path, self.device)(self.inputs)
        if extract_class_scores(scores).shape != extract_class_scores(self.original_scores).shape:
            raise ExportError(
                f"{path} has another class count than the model. Pass an export of it."
            )
        if not self._is_within_tolerance(
            *self._convert_to_common_scale(scores, self.original_scores)
        ):
            raise ExportError(
                f"{path} gives other outputs than the model that the correction was learned on. "
                "Pass an export of the same weights, or learn from that file."
            )
        return scores

    def verify_exported_model(self, path: Path, source_scores: Tensor | None) -> float:
        """Return the largest logit difference. Raises ExportError if any check fails."""
        classifier, config = OnnxClassifier(path, self.device), self.config
        indices = torch.cat([torch.arange(batch_size) for batch_size in config.batch_sizes])
        scores = torch.cat(
            [classifier(self.inputs[:batch_size]) for batch_size in config.batch_sizes]
        )
        if len(scores) != len(indices) or (
            source_scores is None and classifier.signature.batch_size
        ):
            raise _create_rejection(path, "has a fixed batch size")
        references = (self.corrected_scores, self.original_scores, source_scores)
        actual, expected, original, source = self._convert_to_common_scale(
            scores, *((self.original_scores if s is None else s)[indices] for s in references)
        )
        max_difference = float((actual - expected).abs().max())
        if not self._is_within_tolerance(actual, expected):
            reason = f"differs from the hooked model by {max_difference:.2g} in its logits"
            raise _create_rejection(path, reason)
        if self.corrected_scores is not None:
            self._verify_effect(path, actual - source, expected - original)
        if self.monitor_scores is not None:
            monitor_scores = classifier.compute_outputs(self.inputs)[MONITOR_OUTPUT_NAME]
            if not (monitor_scores - self.monitor_scores).abs().mean() <= config.max_monitor_error:
                raise _create_rejection(path, "gives other concept scores than the hooked model")
        return max_difference

    def _verify_effect(self, path: Path, actual: Tensor, expected: Tensor) -> None:
        """Rounding can exceed the effect on single logits, but is uncorrelated with it."""
        config, max_change = self.config, float(expected.abs().max())
        if max_change < (min_change := config.min_effect_fraction * config.target_effect):
            raise ExportError(
                f"Cannot verify {path.name}: the correction changes the logits by at most "
                f"{max_change:.2g}, below the {min_change:.2g} required for {config.precision}. "
                "Provide the images, examples or overlay that contain the artifact."
            )
        ratio = float((actual * expected).sum() / expected.square().sum())
        if not config.effect_ratio_range[0] < ratio < config.effect_ratio_range[1]:
            raise _create_rejection(path, f"has {ratio:.0%} of the hook's effect")

    def _is_within_tolerance(self, actual: Tensor, expected: Tensor) -> bool:
        tolerance = self.config.max_logit_error * _compute_tolerance_scale(expected, self.config)
        return bool((actual - expected).abs().max() <= tolerance)

    def _convert_to_common_scale(self, *outputs: Tensor) -> list[Tensor]:
        """Return logits, or log-probabilities if any output is a probability."""
        output_types = [*map(infer_output_type, outputs)]
        logits = [*map(OutputType.convert_to_logits, output_types, outputs, strict=True)]
        if OutputType.PROBABILITIES not in output_types:
            return logits
        return [_clamp_log_probabilities(tensor, self.config) for tensor in logits]


def _clamp_log_probabilities(logits: Tensor, config: VerificationConfig) -> Tensor:
    return logits.log_softmax(1).clamp(min=config.min_log_probability)


def _compute_tolerance_scale(logits: Tensor, config: VerificationConfig) -> float:
    return max(1.0, float(logits.abs().max()) / config.reference_logit_magnitude)


def _create_rejection(path: Path, reason: str) -> ExportError:
    return ExportError(
        f"{path.name} {reason}, so it was not saved. Export in float32, remove any randomness or "
        "fixed batch size from the model's forward, or serve it with the hook."
    )
