"""The only module that imports ONNX Runtime, and the translation of its errors."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import onnx.parser
import onnx_ir as ir
import torch
from torch import Tensor

from iid_correct.errors import DeviceError, InputError, ModelError
from iid_correct.onnx_graph.io import (
    get_external_tensors,
    get_inputs,
    get_scores_output,
    get_signature,
    read_model,
)
from iid_correct.onnx_graph.signature import convert_to_array, run_with_batch_size
from iid_correct.utils.text import summarize_exception

CPU = torch.device("cpu")
_FATAL_SEVERITY = 4
_PROBE_MODEL = """<ir_version: 8, opset_import: ["": 13]>
conv (float[1,1,1,1] x) => (float[1,1,1,1] y) { y = Conv(x, x) }"""


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry disabled, unless the environment configures it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def create_session(
    model: Path | ir.Model, device: torch.device, preferred_providers: Sequence[Any] = ()
) -> Any:
    """Create a session on `device`. Raises DeviceError where ONNX Runtime would fall back."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_SEVERITY
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin, and compete with the next computation.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source: Path | bytes
    if isinstance(model, ir.Model):
        source = ir.to_proto(model).SerializeToString()
        for tensor in get_external_tensors(model)[:1]:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(tensor.base_dir))
    else:
        source = model
    providers: list[Any] = [*preferred_providers, ("CPUExecutionProvider", {})]
    with redirect_stdout(io.StringIO()):  # It prints the libraries that it fails to load.
        if device.type == "cuda":
            onnxruntime.preload_dlls()
            cuda_options = {"device_id": device.index or 0, "use_tf32": 0}
            providers.insert(-1, ("CUDAExecutionProvider", cuda_options))
        session = onnxruntime.InferenceSession(source, options, providers)
    session.disable_fallback()
    if session.get_providers()[0] != providers[0][0]:
        raise DeviceError(f"ONNX Runtime cannot load its {providers[0][0]}. Set `device` to cpu.")
    return session


@cache
def is_device_supported(device: torch.device) -> bool:
    """Run a convolution on `device`: ONNX Runtime lists CUDA even where it cannot load it."""
    if device.type != "cuda":
        return device.type == "cpu"
    onnxruntime = import_onnxruntime()
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return False
    onnxruntime.set_default_logger_severity(_FATAL_SEVERITY)
    model = ir.from_proto(onnx.parser.parse_model(_PROBE_MODEL))
    try:
        GraphSession(model, device, "a convolution")(torch.ones(1, 1, 1, 1))
    except InputError:
        return False
    return True


class GraphSession:
    """A graph as a function from all of its inputs to all of its outputs.

    Errors name `model_name`. With `path`, ONNX Runtime loads that file and not `model`.
    """

    def __init__(
        self, model: ir.Model, device: torch.device, model_name: str, path: Path | None = None
    ):
        self._model_name = model_name
        with self._translate_errors():
            self._session = create_session(path or model, device)
        inputs = get_inputs(model.graph)
        self._dtypes = {value.name: value.dtype.numpy() for value in inputs if value.dtype}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Return the graph's outputs on the CPU."""
        arrays = map(convert_to_array, inputs, self._dtypes.values(), strict=True)
        with self._translate_errors():
            outputs = self._session.run(None, dict(zip(self._dtypes, arrays, strict=True)))
            return [torch.as_tensor(output) for output in outputs]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        # ONNX Runtime's exception classes derive directly from Exception.
        own_types = [
            member
            for member in vars(import_onnxruntime().capi.onnxruntime_pybind11_state).values()
            if isinstance(member, type) and issubclass(member, Exception)
        ]
        error_types: tuple[type[Exception], ...] = (*own_types, RuntimeError, ValueError, TypeError)
        try:
            yield
        except error_types as error:
            raise ModelError(
                f"ONNX Runtime cannot run {self._model_name}: {summarize_exception(error)}. Check "
                "`size`, and that the file needs no custom operator and accepts the batch sizes "
                "that it declares."
            ) from error


class OnnxClassifier:
    """A classifier's ONNX file, run on any number of normalized NCHW images."""

    def __init__(self, path: Path, device: torch.device = CPU):
        model = read_model(path)
        self.signature = get_signature(model, path)
        self._output_names = [value.name for value in model.graph.outputs]
        self._scores_name = get_scores_output(model).name
        self._session = GraphSession(model, device, path.name, path)

    def compute_outputs(self, inputs: Tensor) -> dict[str | None, Tensor]:
        """Return every output by name."""
        inputs = self.signature.convert_layout(inputs)
        outputs = run_with_batch_size(self._session, [inputs], self.signature.batch_size)
        return dict(zip(self._output_names, outputs, strict=True))

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the class scores as float32."""
        return self.compute_outputs(inputs)[self._scores_name].float()
