"""Conversion of a classifier's output to logits."""

from collections.abc import Mapping
from enum import StrEnum

import torch
from torch import Tensor

from iid_correct.errors import ModelError

PROBABILITY_SUM_TOLERANCE = 0.01


class OutputType(StrEnum):
    """The scale of a model's class scores."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities"

    def convert_to_logits(self, output: object) -> Tensor:
        """Return a model's output as logits (image_count, class_count)."""
        scores = extract_class_scores(output)
        if self is OutputType.LOGITS:
            return scores
        first_column = 1 - scores[:, 1:] if scores.shape[1] == 2 else scores[:, :1]
        return torch.cat([first_column, scores[:, 1:]], 1).clamp(min=1e-30).log()


def infer_output_type(output: object) -> OutputType:
    """Return PROBABILITIES if the output is that of a softmax or of a single sigmoid."""
    scores = extract_class_scores(output)
    if scores.min() < 0 or scores.max() > 1:
        return OutputType.LOGITS
    is_normalized = (scores.sum(1) - 1).abs().max() < PROBABILITY_SUM_TOLERANCE
    return (
        OutputType.PROBABILITIES if is_normalized or not scores[:, 0].any() else OutputType.LOGITS
    )


def extract_output_tensor(output: object) -> Tensor:
    """Return the scores in a tensor, tuple, dict or Hugging Face output, in their own shape."""
    if isinstance(output, Mapping):
        tensors = {key: value for key, value in output.items() if isinstance(value, Tensor)}
        if "logits" not in tensors and len(tensors) != 1:
            raise ModelError(
                f"The model returns {list(output)}, and none is named 'logits'. Wrap it in a "
                "module that returns the logits."
            )
        output = tensors["logits"] if "logits" in tensors else next(iter(tensors.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim == 0 or output.shape[2:].numel() != 1:
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ModelError(
            f"The model returns {shape}, expected (images, classes). Pass an image classifier."
        )
    return output


def extract_class_scores(output: object) -> Tensor:
    """Return (image_count, class_count). One logit `z` becomes (0, z), with equal probabilities."""
    scores = extract_output_tensor(output)
    scores = scores.reshape(len(scores), -1)
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def compute_log_odds(logits: Tensor, class_indices: Tensor) -> Tensor:
    """Return one class's log-odds for each image. Unlike a probability, they do not saturate."""
    indices = class_indices.expand(len(logits))[:, None]
    return logits.gather(1, indices)[:, 0] - logits.scatter(1, indices, -torch.inf).logsumexp(1)
