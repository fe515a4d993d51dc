"""ONNX files as users make them, without this package."""

import copy
import warnings

import onnx
import torch
from torch import nn

from iid_correct.onnx_graph.session import import_onnxruntime


def export_onnx(model, path, size, *, dynamo=False, batch=None, channels_last=False, **options):
    example = torch.rand(batch or 2, 3, size, size, dtype=next(model.parameters()).dtype)
    if not batch and dynamo:
        options["dynamic_shapes"] = ({0: "n"},)
    elif not batch:
        options["dynamic_axes"] = {"image": {0: "n"}, "out": {0: "n"}}
    example = example.permute(0, 2, 3, 1) if channels_last else example
    names = {"input_names": ["image"], "output_names": ["out"]}
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        torch.onnx.export(model.eval(), (example,), path, dynamo=dynamo, **names, **options)
    return path


def export_float16(model, path, size):
    return export_onnx(copy.deepcopy(model).half(), path, size)


def quantize_onnx(source, path, inputs):
    """A QDQ graph, calibrated on `inputs`."""
    import_onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter(inputs.split(4))

        def get_next(self):
            batch = next(self.batches, None)
            return None if batch is None else {onnx.load(source).graph.input[0].name: batch.numpy()}

    # At full range, the 8-bit product overflows on a CPU without VNNI instructions.
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(source, path, Reader(), per_channel=True, **options)
    return path


def list_float_convolutions(path, temporary_directory):
    """The names of the convolutions that ONNX Runtime does not run in integers."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(temporary_directory)
    runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    nodes = onnx.load(temporary_directory).graph.node
    return [node.name for node in nodes if node.op_type in ("Conv", "FusedConv")]


class FromChannelsLast(nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2)
