"""Reading and writing ONNX files. External weights are memory-mapped."""

from pathlib import Path
from typing import Literal

import onnx_ir as ir
from google.protobuf.message import DecodeError

from iid_correct.errors import ModelError
from iid_correct.onnx_graph.signature import InputSignature, parse_signature
from iid_correct.utils.text import summarize_exception

Precision = Literal["float32", "float16", "int8"]
MAX_SINGLE_FILE_BYTES = 2_000_000_000  # A protobuf message is limited to 2 GiB.


def read_model(path: Path) -> ir.Model:
    """Read an ONNX file. Raises ModelError if it or its external data is missing or truncated."""
    try:
        model = ir.load(path.absolute(), "protobuf")
        if not model.graph.outputs:
            raise ValueError("it contains no graph")
    except (OSError, ValueError, DecodeError, ir.serde.SerdeError) as error:
        raise ModelError(
            f"Cannot read {path} as ONNX: {summarize_exception(error)}. Pass a complete .onnx file."
        ) from error
    for tensor in get_external_tensors(model):
        data_path, end_offset = Path(tensor.path), (tensor.offset or 0) + tensor.nbytes
        if not data_path.is_file() or data_path.stat().st_size < end_offset:
            raise ModelError(
                f"{path} stores its weights in {tensor.location}, which is missing or truncated. "
                "Put that file in the same directory."
            )
    return model


def save_model(model: ir.Model, path: Path) -> None:
    """Write to a directory without an external data file, since ONNX appends to an existing one."""
    if needs_external_data(model):
        ir.save(model, path, "protobuf", external_data=get_external_data_path(path).name)
    else:
        ir.save(ir.external_data.load_to_model(model), path, "protobuf")


def get_external_data_path(path: Path) -> Path:
    """Return where `save_model` writes the weights of a large model."""
    return path.with_name(f"{path.name}.data")


def needs_external_data(model: ir.Model) -> bool:
    """Return whether the weights exceed the size limit of a single file."""
    return sum(tensor.nbytes for tensor in get_weights(model).values()) > MAX_SINGLE_FILE_BYTES


def get_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Return the initializers and the values of Constant nodes, by name."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant"]
    tensors = {str(value.name): ir.convenience.get_const_tensor(value) for value in values}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def get_external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    """Return the weights that are stored in other files."""
    tensors = get_weights(model).values()
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def infer_precision(model: ir.Model) -> Precision:
    """Return the lowest precision that the graph computes in."""
    op_types = {node.op_type for node in model.graph.all_nodes()}
    if any("uantizeLinear" in op_type or "Integer" in op_type for op_type in op_types):
        return "int8"
    dtypes = {tensor.dtype for tensor in get_weights(model).values()}
    return "float16" if dtypes & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16} else "float32"


def get_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the graph's inputs without its initializers, which old IR versions list too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def get_signature(model: ir.Model, path: Path) -> InputSignature:
    """Return the model's input signature. Errors name `path`."""
    inputs = [
        (str(value.name), value.dtype and value.dtype.numpy(), getattr(value.shape, "dims", None))
        for value in get_inputs(model.graph)
    ]
    return parse_signature(inputs, str(path))


def get_scores_output(model: ir.Model) -> ir.Value:
    """Return the output named `logits`, or else the first floating-point output."""
    return min(
        model.graph.outputs,
        key=lambda value: (
            value.name != "logits",
            bool(value.dtype and not value.dtype.is_floating_point()),
        ),
    )
