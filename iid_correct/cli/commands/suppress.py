"""`iid-correct suppress`."""

from typing import Annotated

from typer import Argument, Context

from iid_correct.cli import options


def run_command(
    context: Context,
    ids: Annotated[list[str], Argument(metavar="ID...", help="Concepts, by id, name or kind.")],
    include: Annotated[
        list[str] | None, options.create_option("ID", "Add to the background. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, options.create_option("ID", "Remove from the background. Repeatable.")
    ] = None,
    force: options.ForceOption = False,
    fit: options.FitOption = None,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Set which concepts are suppressed, and fit their correction."""
    with options.open_project(context, project_directory) as project:
        from iid_correct.cli.formatting.corrections import print_command_result
        from iid_correct.project.correcting import run_suppress

        result = run_suppress(
            project,
            ids,
            include=include or (),
            exclude=exclude or (),
            force=force,
            fit=fit,
            device=device,
        )
    print_command_result(result, options.is_json_requested(context, as_json))
