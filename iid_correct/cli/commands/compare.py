"""`iid-correct compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit

from iid_correct.cli import options
from iid_correct.cli.options import create_option
from iid_correct.errors import ParameterError

EXIT_CODE_LIMIT_VIOLATED = 3  # 1 is invalid input, and 2 an invalid command line.


def run_command(
    context: Context,
    images: Annotated[Path, Argument(help="A directory, or a CSV of path, label and group.")],
    overlay: Annotated[
        Path | None, create_option("PNG", "Add a pass with this on every image.")
    ] = None,
    perturbation: options.PerturbationOption = None,
    max_group_drop: Annotated[
        float | None, create_option("FRACTION", "Exit 3 if a class or group drops more.")
    ] = None,
    fail_under: Annotated[
        float | None, create_option("FRACTION", "Exit 3 below this accuracy.")
    ] = None,
    max_drop: Annotated[
        float | None, create_option("FRACTION", "Exit 3 if accuracy drops more.")
    ] = None,
    a: Annotated[str | None, create_option("FILE|URL", "The deployed original model.")] = None,
    b: Annotated[str | None, create_option("FILE|URL", "The deployed corrected model.")] = None,
    classes: options.ClassesOption = None,
    size: options.SizeOption = None,
    mean: options.StatisticOption = None,
    std: options.StatisticOption = None,
    batch_size: Annotated[int | None, create_option("N", "Images per request. Default: 8.")] = None,
    timeout: Annotated[float | None, create_option("SECONDS", "Per request. Default: 30.")] = None,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Compare the original and the corrected model, or two ONNX files or servers."""
    deployed_parameters = ("classes", "batch_size", "timeout", "size", "mean", "std", "a", "b")
    given = [name for name in deployed_parameters if context.params[name] is not None]
    if given and not (a and b):
        raise ParameterError(
            f"--{given[0].replace('_', '-')} is for deployed models. Pass --a and --b."
        )
    with options.open_project(context, project_directory, is_sharded=not given) as project:
        from iid_correct.cli.formatting.comparisons import print_comparison
        from iid_correct.cli.formatting.console import print_error_line
        from iid_correct.evaluation.limits import Limits
        from iid_correct.project.comparing import run_compare, run_compare_deployed

        limits = Limits(fail_under, max_drop, max_group_drop)
        if a and b:
            result = run_compare_deployed(
                project,
                a,
                b,
                images,
                overlay=overlay,
                perturbations=perturbation or (),
                classes=classes,
                size=options.parse_size(size),
                mean=options.parse_statistic(mean, "--mean"),
                std=options.parse_statistic(std, "--std"),
                batch_size=batch_size,
                timeout=timeout,
                device=device,
            )
        else:
            result = run_compare(
                project, images, overlay=overlay, perturbations=perturbation or (), device=device
            )
    violations = limits.missed(result)
    print_comparison(result, options.is_json_requested(context, as_json))
    for line in violations:
        print_error_line(line)
    if violations:
        raise Exit(EXIT_CODE_LIMIT_VIOLATED)
