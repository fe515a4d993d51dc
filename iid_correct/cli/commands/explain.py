"""`iid-correct explain`."""

from pathlib import Path
from typing import Annotated

from typer import Context

from iid_correct.cli import options
from iid_correct.errors import ParameterError
from iid_correct.utils.filesystem import write_files


def run_command(
    context: Context,
    image: Path,
    output_path: Annotated[
        Path, options.create_option("PNG", "The figure's path.", "--out")
    ] = Path("explanation.png"),
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Draw the concepts that one image's prediction depends on."""
    if output_path.suffix.lower() != ".png" or output_path.resolve() == image.resolve():
        raise ParameterError(
            f"Cannot write the figure to {output_path}. Pass another PNG file to --out."
        )
    with options.open_project(context, project_directory) as project:
        from iid_correct.api.explain import explain
        from iid_correct.cli.formatting.concepts import print_explanation
        from iid_correct.data.decoding import encode_png

        settings, correction = project.load_run()
        result = explain(correction, settings.load_model(), image, device=device or settings.device)
        write_files({output_path: encode_png(result.picture)})
    print_explanation(result, output_path, options.is_json_requested(context, as_json))
