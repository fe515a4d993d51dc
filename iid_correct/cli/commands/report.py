"""`iid-correct report`."""

import json

from typer import Context

from iid_correct.cli import options


def run_command(
    context: Context,
    device: options.DeviceOption = None,
    project_directory: options.DirectoryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Regenerate report.html, which learn and suppress also write."""
    with options.open_project(context, project_directory) as project:
        from iid_correct.cli.formatting.console import print_line
        from iid_correct.project.correcting import run_report

        path = run_report(project, device)
    as_json = options.is_json_requested(context, as_json)
    print_line(json.dumps({"path": str(path)}) if as_json else f"Wrote {path}.")
