"""`iid-correct find`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from iid_correct.cli import options


def run_command(
    context: Context,
    query: Annotated[
        str, Argument(metavar="ID|PATCHES", help="A concept, or a directory of patches.")
    ],
    images: Annotated[Path, Argument(help="A directory, or a CSV with a path column.")],
    include_negatives: Annotated[bool, Option("--all", help="List the other images too.")] = False,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the images that contain a concept, with scores, as CSV."""
    with options.open_project(context, project_directory, is_sharded=True) as project:
        from iid_correct.api.find import find
        from iid_correct.cli.formatting.concepts import print_matches

        settings, correction = project.load_run()
        is_directory = not query.isdecimal() and Path(query).is_dir()
        concept = query if is_directory else correction.resolve_concept_id(query)
        matches = find(
            correction, settings.load_model(), concept, images, device=device or settings.device
        )
    print_matches(matches, include_negatives, options.is_json_requested(context, as_json))
