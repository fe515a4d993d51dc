"""Running all or part of a model, with interventions on its activations."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.layout import get_main_tensor, replace_main_tensor
from iid_correct.activations.probing import (
    create_probe_pixels,
    is_out_of_memory,
    run_capability_probe,
)
from iid_correct.activations.tracing import TensorPlaceholder, trace_layers
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.errors import ModelError
from iid_correct.models.outputs import extract_class_scores, infer_output_type
from iid_correct.utils.text import summarize_exception
from iid_correct.utils.torch_compat import map_leaves, override_forward

# A function of channels-last activations (image_count, ..., channel_count).
Intervention = Callable[[Tensor], Tensor]
Interventions = Mapping[str, Intervention]

# A CPU is fastest when one batch's activations fit in its cache.
CPU_BATCH_PIXEL_COUNT = 8 * 224 * 224
MAX_CPU_BATCH_SIZE = 128
GPU_BATCH_SIZE_FACTOR = 4


class ForwardResult(NamedTuple):
    """The outputs of `ModelRunner.run_forward`."""

    logits: Tensor  # (image_count, class_count); empty if the pass stopped early
    activations: dict[str, Tensor]  # before the layer's own intervention


class _StopForward(Exception):  # noqa: N818 (control flow, not an error)
    """All requested activations have been captured."""


class ModelRunner:
    """Runs a model from and up to any of its layers. It takes ownership of `model`.

    To resume from a layer, the modules that return before it are replaced by functions that return
    placeholders, so the model's own `forward` runs unchanged. That is valid only if everything
    downstream depends on the input through that layer alone; see `can_resume_from`.
    """

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, device: torch.device):
        self.model = model.to(device)
        self.preprocessing = preprocessing
        self.device = device
        self._probe_pixels = create_probe_pixels(preprocessing).to(device)
        self._is_resumable: dict[str, bool] = {}
        self._is_differentiable: dict[Layer | None, bool] = {}
        try:
            self._trace = trace_layers(model, preprocessing.normalize(self._probe_pixels))
            scores = extract_class_scores(model(preprocessing.normalize(self._probe_pixels)))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise ModelError(
                f"The model does not run on images of shape {tuple(self._probe_pixels.shape[1:])}: "
                f"{summarize_exception(error)}. Check `size`, and pass one value per channel in "
                "`mean` and `std`."
            ) from error
        self.layers = self._trace.layers
        self.flops = self._trace.flops
        self.class_count = scores.shape[1]
        self.output_type = infer_output_type(scores)
        # Convolutions are faster in channels_last, but a model that calls `view` may reject it.
        if not run_capability_probe(partial(self._try_memory_format, torch.channels_last)):
            self._try_memory_format(torch.contiguous_format)
        batch_size = CPU_BATCH_PIXEL_COUNT // self._probe_pixels.shape[2:].numel()
        self.batch_size = min(MAX_CPU_BATCH_SIZE, max(2, batch_size))
        self.batch_size *= 1 if device.type == "cpu" else GPU_BATCH_SIZE_FACTOR

    def run_forward(
        self,
        inputs: Tensor,
        interventions: Interventions | None = None,
        *,
        resume_layer: Layer | None = None,
        captured_layers: Sequence[Layer] = (),
        stop_early: bool = False,
        placeholder_factory: Callable[..., Tensor] = torch.empty,
    ) -> ForwardResult:
        """Run one batch.

        Args:
            inputs: Pixels, or the activations of `resume_layer`.
            interventions: Functions to apply to the outputs of the named layers.
            resume_layer: The layer to start from.
            captured_layers: Layers whose activations are returned.
            stop_early: Whether to stop after the last captured layer.
            placeholder_factory: Creates the outputs of the skipped modules.
        """
        inputs, interventions = inputs.to(self.device, torch.float32), interventions or {}
        activations: dict[str, Tensor] = {}
        captured_names = {layer.name for layer in captured_layers}

        def process_output(layer: Layer, _module: nn.Module, _args: object, output: Any) -> Any:
            tensor = get_main_tensor(output)
            assert tensor is not None
            if layer.name in captured_names:
                activations[layer.name] = layer.layout.flatten_positions(tensor).clone()
                if stop_early and len(activations) == len(captured_names):
                    raise _StopForward
            if layer.name not in interventions:
                return None
            result = layer.layout.apply_channels_last(interventions[layer.name], tensor)
            # Autograd needs the result unchanged, and the next layer may operate in place.
            return replace_main_tensor(output, result.clone() if result.requires_grad else result)

        with ExitStack() as stack, suppress(_StopForward):
            for name in captured_names | interventions.keys():
                hook = partial(process_output, self.layers[name])
                stack.enter_context(self.model.get_submodule(name).register_forward_hook(hook))
            if resume_layer:
                factory = partial(placeholder_factory, device=self.device)
                stack.enter_context(self._skip_preceding_modules(resume_layer, inputs, factory))
                model_inputs = factory((len(inputs), *self._probe_pixels.shape[1:]))
            else:
                model_inputs = self.preprocessing.normalize(inputs)
                model_inputs = model_inputs.contiguous(memory_format=self._memory_format)
            logits = self.output_type.convert_to_logits(self.model(model_inputs))
            return ForwardResult(logits, activations)
        return ForwardResult(torch.empty(len(inputs), 0), activations)

    def run_cached(
        self,
        samples: CachedSamples,
        sample_indices: Tensor,
        interventions: Interventions,
        *,
        captured_layers: Sequence[Layer] = (),
        stop_early: bool = False,
    ) -> ForwardResult:
        """Run one batch, from the last resumable cached layer that the interventions allow."""
        first_call_index = min(self.layers[name].call_index for name in interventions)
        resume_layer = max(
            (
                layer
                for layer in samples.cache.layers.values()
                if layer.call_index <= first_call_index and self.can_resume_from(layer)
            ),
            key=lambda layer: layer.call_index,
            default=None,
        )
        return self.run_forward(
            samples.cache.read_batch(resume_layer, sample_indices)
            if resume_layer
            else samples.pixels[sample_indices],
            interventions,
            resume_layer=resume_layer,
            captured_layers=captured_layers,
            stop_early=stop_early,
        )

    @torch.no_grad()
    def predict_pixels(self, pixels: Tensor, interventions: Interventions | None = None) -> Tensor:
        """Return the logits of any number of images, on the CPU."""
        batches = pixels.split(self.batch_size)
        return torch.cat([self.run_forward(batch, interventions).logits.cpu() for batch in batches])

    @torch.no_grad()
    def predict_cached(
        self, samples: CachedSamples, sample_indices: Tensor, interventions: Interventions
    ) -> Tensor:
        """Return logits on the CPU, at the precision of the cached activations."""
        batches = samples.split_batches(sample_indices)
        results = (self.run_cached(samples, batch, interventions) for batch in batches)
        return torch.cat([result.logits.cpu() for result in results])

    def can_resume_from(self, layer: Layer) -> bool:
        """Return whether the logits are unchanged when all earlier outputs are NaN."""

        @torch.no_grad()
        def check_resumed_logits() -> bool:
            expected = self.run_forward(self._probe_pixels[:2], captured_layers=[layer])
            resumed = self.run_forward(
                expected.activations[layer.name],
                resume_layer=layer,
                placeholder_factory=partial(torch.full, fill_value=torch.nan),
            )
            return torch.allclose(resumed.logits, expected.logits, rtol=1e-2, atol=1e-3)

        if layer.name not in self._is_resumable:
            self._is_resumable[layer.name] = run_capability_probe(check_resumed_logits)
        return self._is_resumable[layer.name]

    def has_gradients(self, layer: Layer | None) -> bool:
        """Return whether the logits are differentiable at `layer`, or for None at the pixels."""

        @torch.enable_grad()
        def check_gradient() -> bool:
            pixels, gain = self._probe_pixels[:1], self._probe_pixels.new_ones(1).requires_grad_()
            interventions = {layer.name: gain.mul} if layer else {}
            logits = self.run_forward(pixels if layer else gain * pixels, interventions).logits
            (gradient,) = torch.autograd.grad(logits.max(), gain)
            is_equivalent = logits.cpu().allclose(self.predict_pixels(pixels), rtol=0.02, atol=0.02)
            return is_equivalent and bool(gradient.isfinite() and gradient)

        if layer not in self._is_differentiable:
            self._is_differentiable[layer] = run_capability_probe(check_gradient)
        return self._is_differentiable[layer]

    def can_backpropagate_to(self, layer: Layer) -> bool:
        """Return whether a pass that resumes from `layer` is valid and differentiable."""
        return self.can_resume_from(layer) and self.has_gradients(layer)

    def find_resume_layer(self, layer: Layer) -> Layer | None:
        """Return the last resumable layer at or before `layer`, or None for the pixels."""
        earlier = [other for other in self.layers.values() if other.call_index <= layer.call_index]
        return next(filter(self.can_resume_from, reversed(earlier)), None)

    @contextmanager
    def _skip_preceding_modules(
        self, resume_layer: Layer, activations: Tensor, factory: Callable[..., Tensor]
    ) -> Iterator[None]:
        calls = self._trace.calls
        later_names = {call.name for call in calls[resume_layer.call_index + 1 :]}
        skipped_outputs: dict[str, list[Any]] = {}
        for call in calls[: resume_layer.call_index + 1]:
            if call.name not in later_names:
                skipped_outputs.setdefault(call.name, []).append(call.output)

        def return_placeholder(name: str, outputs: Iterator[Any], /, *_: Any, **__: Any) -> Any:
            output = map_leaves(
                TensorPlaceholder,
                lambda placeholder: placeholder.create_tensor(len(activations), factory),
                next(outputs),
            )
            if name != resume_layer.name:
                return output
            tensor = resume_layer.layout.restore_shape(activations, resume_layer.shape).clone()
            if self._memory_format == torch.contiguous_format:
                tensor = tensor.contiguous()
            return replace_main_tensor(output, tensor)

        with ExitStack() as stack:
            for name in _select_outermost(skipped_outputs):
                forward = partial(return_placeholder, name, iter(skipped_outputs[name]))
                stack.enter_context(override_forward(self.model.get_submodule(name), forward))
            yield

    def _try_memory_format(self, memory_format: torch.memory_format) -> bool:
        self._memory_format = memory_format
        self.model.to(memory_format=memory_format)
        self.run_forward(self._probe_pixels[:2])
        return True


def _select_outermost(module_names: Iterable[str]) -> list[str]:
    """Return the modules that are not descendants of another."""
    names = set(module_names)
    return [
        name
        for name in names
        if not any(name.rsplit(".", level)[0] in names for level in range(1, name.count(".") + 1))
    ]
