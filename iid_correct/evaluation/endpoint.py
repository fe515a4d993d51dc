"""An ONNX file or a served model, as one side of a comparison."""

import re
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from iid_correct.errors import EndpointError
from iid_correct.evaluation.kserve_client import HttpStatusError, KServeClient
from iid_correct.models.outputs import OutputType, extract_class_scores, infer_output_type
from iid_correct.onnx_graph.session import OnnxClassifier
from iid_correct.onnx_graph.signature import convert_to_array, run_with_batch_size


def is_url(reference: str) -> bool:
    """Return whether `reference` starts with a URL scheme."""
    return bool(re.match(r"\w+://", reference))


class InferenceEndpoint:
    """Maps normalized NCHW images to logits, and records each request's latency."""

    def __init__(self, reference: str, device: torch.device, timeout: float):
        self._backend: KServeClient | OnnxClassifier
        if is_url(reference):
            self._backend = KServeClient(reference, timeout)
            self.name, self._max_batch_size = self._backend.url, self._backend.max_batch_size
        else:
            self._backend = OnnxClassifier(Path(reference), device)
            self.name, self._max_batch_size = reference, self._backend.signature.batch_size
        self._latencies: list[float] = []
        self._output_type = OutputType.LOGITS

    def warm_up(self, probe_inputs: Tensor, batch_size: int) -> int:
        """Determine the output type. Return the largest accepted batch size up to `batch_size`."""
        batch_size = min(batch_size, self._max_batch_size or batch_size)
        while True:
            try:
                self._compute_scores(probe_inputs[torch.arange(batch_size) % len(probe_inputs)])
                break
            except HttpStatusError:  # Only Triton publishes its limit.
                if batch_size == 1:
                    raise
                batch_size //= 2
        scores = torch.cat([*map(self._compute_scores, probe_inputs.split(batch_size))])
        self.class_count, self._output_type = scores.shape[1], infer_output_type(scores)
        self._latencies.clear()
        return batch_size

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the logits."""
        scores = self._compute_scores(inputs)
        if scores.shape[1] != self.class_count or scores.isnan().any():
            raise EndpointError(
                f"{self.name} returned NaN or another class count. Check the model."
            )
        return self._output_type.convert_to_logits(scores)

    def compute_latency_metrics(self) -> dict[str, float]:
        """Return the latency fields of `ModelMetrics`."""
        p50, p99 = 1000 * np.quantile(self._latencies, [0.5, 0.99])
        return {"p50_ms": float(p50), "p99_ms": float(p99)}

    def _compute_scores(self, inputs: Tensor) -> Tensor:
        [scores] = run_with_batch_size(
            self._send_request, [inputs], self._backend.signature.batch_size
        )
        return extract_class_scores(scores)

    def _send_request(self, inputs: Tensor) -> list[Tensor]:
        backend, start_time = self._backend, time.perf_counter()
        if isinstance(backend, KServeClient):
            array = convert_to_array(
                backend.signature.convert_layout(inputs), backend.signature.dtype
            )
            response, latency = backend.run_inference(array)
            scores = torch.from_numpy(response)
        else:
            scores, latency = backend(inputs), time.perf_counter() - start_time
        if scores.shape[:1] != (len(inputs),):
            raise EndpointError(
                f"{self.name} returned shape {tuple(scores.shape)} for {len(inputs)} images. Pass "
                "a model that returns one row per image."
            )
        self._latencies.append(latency)
        return [scores]
