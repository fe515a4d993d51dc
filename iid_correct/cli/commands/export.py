"""`iid-correct export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from iid_correct.cli import options
from iid_correct.cli.options import create_option
from iid_correct.errors import ParameterError


def run_command(
    context: Context,
    path: Annotated[Path | None, Argument(metavar="[OUT.onnx]")] = None,
    original: Annotated[bool, Option("--original", help="Write the uncorrected model.")] = False,
    into: Annotated[Path | None, create_option("FILE", "Patch a copy of this ONNX file.")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Compute in float16.")] = False,
    opset: Annotated[int | None, create_option("N", "The ONNX opset. Default: 18.")] = None,
    monitor: Annotated[bool, Option("--monitor", help="Add the output concept_scores.")] = False,
    triton: Annotated[
        Path | None, create_option("DIR", "Add both models to this repository.")
    ] = None,
    name: Annotated[str | None, Option(help="With --triton: the prefix of both names.")] = None,
    tensorrt: Annotated[bool, Option("--tensorrt", help="With --triton: use TensorRT.")] = False,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write the corrected model as ONNX, and verify it."""
    if (destination := path or triton) is None or (path and triton):
        raise ParameterError("Pass exactly one destination: OUT.onnx, or --triton DIR.")
    if original if triton else name or tensorrt:
        raise ParameterError(
            "--name and --tensorrt require --triton, and --original requires OUT.onnx."
        )
    with options.open_project(context, project_directory) as project:
        from iid_correct.cli.formatting.corrections import print_export_results
        from iid_correct.project.exporting import run_export

        results = run_export(
            project,
            destination,
            {"into": into, "fp16": fp16, "opset": opset, "monitor": monitor, "device": device},
            original=original,
            is_repository=triton is not None,
            name=name,
            tensorrt=tensorrt,
        )
    print_export_results(results, options.is_json_requested(context, as_json))
