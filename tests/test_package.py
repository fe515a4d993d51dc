import ast
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import iid_correct
from iid_correct.cli import app
from iid_correct.cli.messages import OPTION_BY_PARAMETER, translate_message
from tests.helpers import write_noise_images

ROOT = Path(__file__).parent.parent


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(result.stdout.split())


@pytest.mark.parametrize("name", [name for name in iid_correct.__all__ if name.islower()])
def test_public_call_documents_parameters_result_and_errors(name):
    function = getattr(iid_correct, name)
    docstring, signature = inspect.getdoc(function), inspect.signature(function)
    assert [key for key in signature.parameters if f"{key}: " not in docstring] == []
    assert "Raises:" in docstring
    assert signature.return_annotation is None or re.search("Returns:|Yields:", docstring)


def test_cli_import_does_not_load_torch():
    assert "torch" not in list_imported_modules("import iid_correct.cli")


@pytest.mark.slow
def test_attach_does_not_import_learning_code(corrected, chess_directory, tmp_path):
    corrected.save(tmp_path / "d.safetensors")
    loaded = list_imported_modules(
        "import iid_correct, safetensors.torch as st\n"
        "from torch import nn\n"
        "from collections import OrderedDict\n"
        "block = lambda n: nn.Sequential(nn.Conv2d(16 if n else 3, 16, 3))\n"
        "head = nn.Sequential(nn.Identity(), nn.Identity(), nn.Linear(16, 3))\n"
        "blocks = nn.Sequential(*map(block, range(5)))\n"
        "model = nn.Sequential(OrderedDict(blocks=blocks, head=head))\n"
        f"model.load_state_dict(st.load_file({str(chess_directory / 'weights.safetensors')!r}))\n"
        f"iid_correct.load({str(tmp_path / 'd.safetensors')!r}).attach(model)"
    )
    heavy = {"scipy", "PIL", "timm", "torchvision", "onnx", "onnxruntime", "typer", "matplotlib"}
    assert not loaded & (heavy | {"iid_correct.concepts.learners", "iid_correct.api"})


def test_every_package_is_listed_for_installation():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        path.parent.relative_to(ROOT).parts for path in ROOT.glob("iid_correct/**/__init__.py")
    ]
    assert set(listed) == {".".join(parts) for parts in found} | {"iid_correct.exporters"}


def test_every_parameter_in_a_message_has_an_option():
    sources = [*ROOT.glob("iid_correct/**/*.py"), *ROOT.glob("exporters/*.py")]
    messages = [
        node.value
        for path in sources
        for statement in ast.walk(ast.parse(path.read_text()))
        if isinstance(statement, ast.Raise)
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert any("`size`" in message for message in messages)
    assert re.findall(r"`[\w()]+`", translate_message("\n".join(messages))) == []
    commands = typer.main.get_command(app).commands.values()
    options = {parameter.opts[0] for command in commands for parameter in command.params}
    assert set(OPTION_BY_PARAMETER.values()) <= options


@pytest.mark.slow
def test_notices_can_be_silenced_through_logging(tmp_path):
    (write_noise_images(tmp_path, 30) / "empty.png").touch()
    script = (
        "import logging, sys, iid_correct, tests.helpers as helpers\n"
        "for level in 'WARNING', 'ERROR':\n"
        "    logging.getLogger('iid_correct').setLevel(level)\n"
        "    iid_correct.learn(helpers.build_small_cnn(), sys.argv[1], method='pca', size=24,"
        " mean=[0] * 3, std=[1] * 3)"
    )
    command_line = [sys.executable, "-c", script, tmp_path]
    stderr = subprocess.run(
        command_line, capture_output=True, text=True, check=True, cwd=ROOT
    ).stderr
    assert stderr.count("Skipped") == 1


def test_version_option_prints_project_version(run_cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_cli("--version") == (0, f"iid-correct {version}\n", "")
