"""`iid-correct influence`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from iid_correct.cli import options
from iid_correct.cli.options import create_option
from iid_correct.errors import ParameterError


def run_command(
    context: Context,
    images: Annotated[Path, Argument(help="Images of the classes to test, labeled or not.")],
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="Default: the top suspect.")
    ] = None,
    examples: Annotated[
        Path | None, create_option("DIR", "Run TCAV on a directory per concept.")
    ] = None,
    layer: Annotated[str | None, create_option("NAME", "The layer for TCAV.")] = None,
    cav: Annotated[str | None, create_option("pattern|filter|multi", "TCAV's estimator.")] = None,
    target: Annotated[
        list[str] | None, create_option("CLASS", "Test this class. Repeatable.")
    ] = None,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Test which classes respond to concepts, by RCAV or TCAV."""
    if (examples and ids) or (not examples and (layer or cav)):
        raise ParameterError(
            "Pass concept ids for RCAV, or --examples with any --layer and --cav for TCAV."
        )
    with options.open_project(context, project_directory) as project:
        from iid_correct.api.influence import rcav, tcav
        from iid_correct.cli.formatting.concepts import print_influence

        settings, correction = project.load_run()
        model, device, seed = settings.load_model(), device or settings.device, settings.seed
        if examples:
            result = tcav(
                model,
                images,
                examples,
                layer=layer,
                cav=cav or "pattern",
                targets=target or (),
                classes=settings.read_class_names(),
                size=settings.size,
                mean=settings.mean,
                std=settings.std,
                device=device,
                seed=seed,
            )
        else:
            result = rcav(
                correction, model, images, ids or (), targets=target or (), device=device, seed=seed
            )
    print_influence(result, options.is_json_requested(context, as_json))
