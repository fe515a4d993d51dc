"""A model's directory in a Triton repository."""

import json
from pathlib import Path

import onnx_ir as ir

from iid_correct.data.classes import Classes
from iid_correct.onnx_graph.io import get_inputs, get_scores_output, read_model
from iid_correct.utils.text import escape_control_characters

MODEL_PATH = Path("1", "model.onnx")
MAX_BATCH_SIZE = 32
_TRITON_DTYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}
_TENSORRT_CONFIG = """optimization { execution_accelerators {
  gpu_execution_accelerator [ { name: "tensorrt" } ]
} }"""


def write_model_config(model_directory: Path, classes: Classes, tensorrt: bool) -> None:
    """Write `config.pbtxt` and `labels.txt` for the ONNX file in `model_directory`."""
    model = read_model(model_directory / MODEL_PATH)
    inputs, outputs, scores = get_inputs(model.graph), model.graph.outputs, get_scores_output(model)
    # Triton batches along the first axis of every tensor, or not at all.
    is_batched = all(_get_dimensions(value)[:1] == [-1] for value in (*inputs, *outputs))

    def format_tensor(section: str, value: ir.Value) -> str:
        assert value.dtype is not None
        dimensions = _get_dimensions(value)[is_batched:]
        fields = [
            f"name: {json.dumps(value.name, ensure_ascii=False)}",
            f"data_type: TYPE_{_TRITON_DTYPES.get(value.dtype.name, value.dtype.name)}",
            f"dims: {dimensions}" if dimensions else "dims: [1], reshape { shape: [] }",
        ]
        if value is scores and classes.count in _get_dimensions(scores):
            fields.append('label_filename: "labels.txt"')
        return f"{section} [ {{ {', '.join(fields)} }} ]"

    config_lines = [
        f'name: "{model_directory.name}"',
        'backend: "onnxruntime"',
        f"max_batch_size: {MAX_BATCH_SIZE if is_batched else 0}",
        *(format_tensor("input", value) for value in inputs),
        *(format_tensor("output", value) for value in outputs),
        *(["dynamic_batching { }"] if is_batched else []),
        *([_TENSORRT_CONFIG] if tensorrt else []),
    ]
    labels = [escape_control_characters(classes.get_name(index)) for index in range(classes.count)]
    for name, lines in (("config.pbtxt", config_lines), ("labels.txt", labels)):
        (model_directory / name).write_text("\n".join(lines) + "\n", "utf-8", newline="\n")


def _get_dimensions(value: ir.Value) -> list[int]:
    return [size if isinstance(size, int) and size > 0 else -1 for size in value.shape or ()]
