"""`iid-correct learn`."""

from typing import Annotated

from typer import Argument, Context

from iid_correct.cli import options
from iid_correct.cli.options import create_option
from iid_correct.errors import RejectionError


def run_command(
    context: Context,
    model: Annotated[
        str | None,
        Argument(
            help="timm:NAME, torchvision:NAME, hf:REPO_OR_DIR, file.py:f, module:f or file.onnx."
        ),
    ] = None,
    images: Annotated[str | None, Argument(help="A directory, or a CSV of path and label.")] = None,
    examples: Annotated[
        str | None, create_option("DIR", "10 or more images with the artifact.")
    ] = None,
    overlay: Annotated[str | None, create_option("PNG", "The artifact as an RGBA image.")] = None,
    perturbation: options.PerturbationOption = None,
    counterexamples: Annotated[
        str | None, create_option("DIR", "The examples' subjects without the artifact.")
    ] = None,
    layer: Annotated[list[str] | None, create_option("NAME", "A layer to use. Repeatable.")] = None,
    concepts: Annotated[int | None, create_option("N", "Concepts per layer.")] = None,
    weights: Annotated[str | None, create_option("FILE", "A checkpoint for the model.")] = None,
    classes: options.ClassesOption = None,
    size: options.SizeOption = None,
    mean: options.StatisticOption = None,
    std: options.StatisticOption = None,
    method: Annotated[
        str | None, create_option("NAME", "iid, iid-baseline, uibe, cbe, cbe-uur, nmf or pca.")
    ] = None,
    fit: options.FitOption = None,
    force: options.ForceOption = False,
    device: options.DeviceOption = None,
    seed: Annotated[int | None, create_option("N", "The same seed gives the same result.")] = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Find the suspects, and suppress what the evidence identifies.

    With no arguments, repeat the run in iid-correct.toml.
    """
    with options.open_project(context, project_directory, is_sharded=True) as project:
        from iid_correct.cli.formatting.corrections import print_command_result
        from iid_correct.project.correcting import run_learn
        from iid_correct.project.settings import SettingsOverrides

        overrides = SettingsOverrides(
            examples=examples,
            overlay=overlay,
            perturbations=perturbation or None,
            counterexamples=counterexamples,
            layers=layer or None,
            concepts=concepts,
            weights=weights,
            classes=classes,
            size=options.parse_size(size),
            mean=options.parse_statistic(mean, "--mean"),
            std=options.parse_statistic(std, "--std"),
            method=method,
            fit=fit,
            device=device,
            seed=seed,
        )
        result = run_learn(project, model, images, overrides, force=force)
    print_command_result(result, options.is_json_requested(context, as_json))
    if result.correction.rejection:
        raise RejectionError(result.correction.rejection)
