"""`iid-correct label`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from iid_correct.cli import options


def run_command(
    context: Context,
    images: Annotated[Path, Argument(help="Annotated images. Without --masks, labels are tags.")],
    masks: Annotated[
        Path | None, options.create_option("DIR", "Masks, as DIR/NAME/IMAGE.png.")
    ] = None,
    s3: Annotated[bool, Option("--s3", help="Also compare with Pattern-CAVs. Slow.")] = False,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Name the concepts after masks or tags, and score them."""
    with options.open_project(context, project_directory) as project:
        from iid_correct.cli.formatting.concepts import print_label_result
        from iid_correct.project.correcting import run_label

        result = run_label(project, images, masks=masks, s3=s3, device=device)
    print_label_result(result, options.is_json_requested(context, as_json))
