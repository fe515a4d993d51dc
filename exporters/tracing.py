"""Conversion of a PyTorch model to an ONNX graph in which its layers' outputs are known."""

import contextlib
import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx.helper import find_min_ir_version_for, make_opsetid
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from iid_correct.activations.layout import get_main_tensor, replace_main_tensor
from iid_correct.errors import ExportError
from iid_correct.models.outputs import extract_output_tensor
from iid_correct.utils.text import summarize_exception

# The oldest that torch's dynamo exporter writes. Earlier opsets need its TorchScript exporter.
DEFAULT_OPSET = 18
MIN_OPSET, MAX_OPSET = 11, 30
_MARKER_DOMAIN = "iid_correct"


class LogitsWrapper(nn.Module):
    """Gives a model one float32 input and one float32 output."""

    def __init__(self, model: nn.Module, dtype: torch.dtype = torch.float32):
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, images: Tensor) -> Tensor:
        """Return the class scores."""
        return extract_output_tensor(self.model(images.to(self.dtype))).float()


def trace_model(
    model: nn.Module, layer_names: Sequence[str], example: Tensor, fp16: bool, opset: int
) -> tuple[ir.Model, list[ir.Value]]:
    """Return the graph and each layer's value. Marker nodes keep those from being optimized out."""
    model = copy.deepcopy(model).half() if fp16 else model
    with contextlib.ExitStack() as stack:
        for index, name in enumerate(layer_names):
            hook = partial(_insert_marker, index, opset < DEFAULT_OPSET)
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
        wrapper = LogitsWrapper(model, torch.float16 if fp16 else torch.float32).eval()
        exported = _run_exporter(wrapper, example, opset)
    graph = exported.graph
    if (actual_opset := exported.opset_imports[""]) != opset:
        raise ExportError(f"torch wrote opset {actual_opset}, not {opset}. Set `opset` to that.")
    markers = [node for node in graph if node.domain == _MARKER_DOMAIN]
    markers.sort(key=lambda node: node.attributes["index"].as_int())
    for marker in markers:
        assert marker.inputs[0] is not None
        for value in marker.inputs[0], marker.outputs[0]:
            value.dtype = ir.DataType.FLOAT16 if fp16 else ir.DataType.FLOAT
        marker.domain, marker.op_type = "", "Identity"
        marker.attributes.clear()
    exported.opset_imports.pop(_MARKER_DOMAIN, None)
    # The exporter's metadata contains stack traces, and so local paths.
    passes.ClearMetadataAndDocStringPass()(exported)
    node_outputs = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *node_outputs):
        value.metadata_props.clear()
    # The oldest sufficient IR version, since older servers reject the exporter's.
    exported.ir_version = find_min_ir_version_for([make_opsetid("", opset)])
    return exported, [marker.outputs[0] for marker in markers]


class _TorchScriptMarker(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: Tensor, _index: int) -> Tensor:
        return tensor.clone()

    @staticmethod
    def symbolic(graph: Any, tensor: Any, index: int) -> Any:
        return graph.op(f"{_MARKER_DOMAIN}::Marker", tensor, index_i=index).setType(tensor.type())


def _insert_marker(
    index: int, uses_torchscript: bool, _module: nn.Module, _args: object, output: Any
) -> Any:
    tensor = get_main_tensor(output)
    assert tensor is not None
    if uses_torchscript:
        return replace_main_tensor(output, _TorchScriptMarker.apply(tensor, index))
    marked = torch.onnx.ops.symbolic(
        f"{_MARKER_DOMAIN}::Marker",
        (tensor,),
        {"index": index},
        dtype=tensor.dtype,
        shape=tensor.shape,
        version=1,
    )
    return replace_main_tensor(output, marked)


def _run_exporter(model: nn.Module, example: Tensor, opset: int) -> ir.Model:
    names: dict[str, Any] = {"input_names": ["input"], "output_names": ["logits"]}
    export = partial(torch.onnx.export, model, (example,), opset_version=opset, **names)
    try:
        with _silence_exporter():
            if opset >= DEFAULT_OPSET:
                program = export(dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False)
                assert program is not None
                return program.model
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "model.onnx")
                dynamic_axes = {name: {0: "batch"} for [name] in names.values()}
                export(f=path, dynamic_axes=dynamic_axes, dynamo=False)
                return ir.external_data.load_to_model(ir.load(path))
    except (RuntimeError, ValueError) as error:
        raise ExportError(
            f"torch.onnx cannot export this model at opset {opset}: "
            f"{summarize_exception(error.__cause__ or error)}. Make it compatible with "
            "torch.onnx.export, or serve it with the hook."
        ) from error


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter warns about its own internals, and prints whole graphs when it fails."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
