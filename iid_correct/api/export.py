"""`export`: an ONNX file that is verified against the hooked model."""

from contextlib import nullcontext
from pathlib import Path
from typing import TypedDict

import onnx_ir as ir
from torch import nn

from iid_correct.api.evidence import open_evidence
from iid_correct.api.model import copy_uncorrected_model, create_runner
from iid_correct.correction.correction import Correction
from iid_correct.correction.monitor import require_monitor
from iid_correct.data.compositing import OverlayInput
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, open_images
from iid_correct.errors import ParameterError, WriteError
from iid_correct.exporters.config import VERIFICATION_CONFIGS
from iid_correct.exporters.insertion import insert_correction
from iid_correct.exporters.layer_matching import match_layers
from iid_correct.exporters.tracing import (
    DEFAULT_OPSET,
    MAX_OPSET,
    MIN_OPSET,
    LogitsWrapper,
    trace_model,
)
from iid_correct.exporters.verification import (
    ExportVerifier,
    generate_verification_inputs,
    load_candidate_pixels,
)
from iid_correct.models.device import DeviceInput, select_device
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.models.outputs import infer_output_type
from iid_correct.onnx_graph import io as onnx_io
from iid_correct.onnx_graph.module import OnnxModel, read_uncorrected_model
from iid_correct.onnx_graph.session import OnnxClassifier
from iid_correct.utils.filesystem import StrPath, write_atomically
from iid_correct.utils.records import Record


class ExportResult(Record):
    """The result of verification.

    Attributes:
        max_difference: The largest logit difference between the file and the hooked model.
        precision: The lower of their precisions.
        device: Where ONNX Runtime ran the file.
    """

    max_difference: float
    precision: onnx_io.Precision
    device: str


class ExportOptions(TypedDict, total=False):
    """The keywords of `export` that `export_triton` accepts too."""

    into: StrPath | None
    fp16: bool
    opset: int | None
    monitor: bool
    examples: ImagesInput | None
    overlay: OverlayInput | None
    device: DeviceInput


@isolate_torch_state
def export(
    correction: Correction,
    model: nn.Module,
    path: StrPath,
    images: ImagesInput | None = None,
    *,
    original: bool = False,
    into: StrPath | None = None,
    fp16: bool = False,
    opset: int | None = None,
    monitor: bool = False,
    examples: ImagesInput | None = None,
    overlay: OverlayInput | None = None,
    device: DeviceInput = None,
) -> ExportResult:
    """Write the corrected model as ONNX. The file is saved only if it matches the hooked model.

    Args:
        correction: The correction to insert.
        model: The model that it was learned on. For an ONNX model, a copy of its file is patched.
        path: The destination, ending in `.onnx`.
        images: Images for verification. Without any, it starts from noise.
        original: Whether to write the uncorrected model.
        into: An existing export of the model, of which a copy is patched.
        fp16: Whether to compute in float16. The input and output stay float32.
        opset: The ONNX opset, 18 by default.
        monitor: Whether to add the output `concept_scores`.
        examples: More images for verification, which contain the artifact.
        overlay: An RGBA image that is added to the verification images.
        device: Where ONNX Runtime verifies the file.

    Returns:
        The largest logit difference, the precision and the device.

    Raises:
        ParameterError: If the options are invalid or conflict.
        CorrectionError: If nothing is suppressed, or `monitor` is unavailable.
        ModelError: If `model` has other weights, or `into` is unreadable or already corrected.
        ExportError: If the model cannot be traced or patched, or verification fails.
        WriteError: If `path` cannot be written, or is an input file.
        DeviceError: If `device` is unavailable.
    """
    path, device = Path(path), select_device(device, needs_onnx_runtime=True)
    if path.suffix.lower() != ".onnx":
        raise ParameterError(f"{path} does not end in .onnx. Use a name such as model.onnx.")
    if not original:
        correction.require_operators()
    operators = () if original else correction.operators
    exported_monitor = require_monitor(correction.monitor) if monitor and not original else None

    input_paths = [Path(into)] if into else []
    precisions: list[onnx_io.Precision] = ["float16" if fp16 else "float32"]
    if isinstance(model, OnnxModel):
        input_paths.append(model.path)
        precisions.append(model.precision)
    if source_path := next(iter(input_paths), None):
        if fp16 or opset:
            raise ParameterError(
                f"A patched copy keeps the precision and opset of {source_path}. Omit `fp16` and "
                "`opset`."
            )
        onnx_model = read_uncorrected_model(source_path)
        _protect_input_files(input_paths, path, onnx_model)
        precisions.append(onnx_io.infer_precision(onnx_model))
    elif opset is not None and not MIN_OPSET <= opset <= MAX_OPSET:
        raise ParameterError(f"`opset` must be in [{MIN_OPSET}, {MAX_OPSET}], got {opset}.")
    config = max((VERIFICATION_CONFIGS[key] for key in precisions), key=lambda c: c.max_logit_error)

    runner, evidence = create_runner(correction, model, "cpu"), open_evidence(examples, overlay)
    preprocessing, image_count = correction.preprocessing, max(config.batch_sizes)
    sources = filter(None, (None if images is None else open_images(images), evidence.examples))
    loaders = [ImageLoader(source, preprocessing, evidence.overlay) for source in sources]
    pixels = load_candidate_pixels(correction, loaders, config)
    if operators:
        output_type = runner.output_type
        if source_path:
            scores = OnnxClassifier(source_path)(preprocessing.normalize(pixels[:image_count]))
            output_type = infer_output_type(scores)
        pixels = generate_verification_inputs(runner, operators, pixels, output_type, config)
    inputs = preprocessing.normalize(pixels[:image_count]).contiguous()
    reference_model = copy_uncorrected_model(model).cpu()  # The runner's copy is channels_last.
    wrapper, corrected_scores, monitor_scores = LogitsWrapper(reference_model), None, None
    if operators:
        with (
            correction.attach(reference_model) as handle,
            handle.watched() if exported_monitor else nullcontext() as get_monitor_scores,
        ):
            corrected_scores = wrapper(inputs)
            monitor_scores = get_monitor_scores() if get_monitor_scores else None
    verifier = ExportVerifier(
        inputs, wrapper(inputs), corrected_scores, monitor_scores, device, config
    )

    source_scores = verifier.verify_source_model(source_path) if source_path else None
    if not source_path:
        layer_names, example = [operator.layer for operator in operators], inputs[:2].clone()
        onnx_model, values = trace_model(
            reference_model, layer_names, example, fp16, opset or DEFAULT_OPSET
        )
        insert_correction(onnx_model, values, operators, exported_monitor)
    elif operators:
        values, matched = match_layers(
            onnx_model, source_path, runner, operators, pixels[:2], config
        )
        insert_correction(onnx_model, values, matched, exported_monitor)
    with write_atomically(path) as staging_path:
        onnx_io.save_model(onnx_model, staging_path)
        max_difference = verifier.verify_exported_model(staging_path, source_scores)
    return ExportResult(
        max_difference=max_difference, precision=config.precision, device=str(device)
    )


def _protect_input_files(input_paths: list[Path], path: Path, onnx_model: ir.Model) -> None:
    """Raise WriteError if an output is an input file or its external data, under any name."""
    output_paths = [path]
    if onnx_io.needs_external_data(onnx_model):
        output_paths.append(onnx_io.get_external_data_path(path))
    for input_path in input_paths:
        external_tensors = onnx_io.get_external_tensors(onnx_io.read_model(input_path))
        for file in {input_path, *(Path(tensor.path) for tensor in external_tensors)}:
            if any(output.exists() and output.samefile(file) for output in output_paths):
                raise WriteError(
                    f"Writing {path} would change {file}, which is an input of the export. Pass "
                    f"another name, such as {path.with_stem(f'{path.stem}-corrected')}."
                )
