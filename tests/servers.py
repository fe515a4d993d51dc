"""Real inference servers on loopback, from the venvs that `make servers` sets up."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import urllib3

from tests.conftest import skip_or_fail

VENVS, BACKENDS = Path(__file__).parent.parent / ".venv", Path(__file__).parent / "backends"
HOST = "127.0.0.1"


def get_venv(name):
    if not (VENVS / name / ".installed").exists():
        skip_or_fail(f"{name} is not installed. Run `make servers`.")
    return VENVS / name


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(url, log):
    for _ in range(900):
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", url, retries=False, timeout=5).status == 200:
                return
        time.sleep(0.1)
    pytest.fail(f"{url} never answered.\n{log.read_text()[-3000:]}")


@contextmanager
def run_server(command, port, temporary_directory, **environment):
    """Yields the process once it is ready, with its `url`, its `log` and a `crash()`."""
    with (log := temporary_directory / "server.log").open("w") as stream:
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=temporary_directory,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | environment,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    process.url, process.log = f"http://{HOST}:{port}/v2", log
    process.kill_group = lambda: os.killpg(process.pid, signal.SIGKILL)
    try:
        wait_until_ready(f"{process.url}/health/ready", log)
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill_group()
        process.wait()
        for leftover in Path("/dev/shm").glob(f"*{temporary_directory.name}-{port}*"):
            leftover.unlink()


def start_triton(repository, temporary_directory):
    """It polls the repository. Its wheel has only the Python back end, which runs the files."""
    root, port = get_venv("triton"), find_free_port()
    [install_directory] = root.glob("lib/*/site-packages/pytriton/tritonserver")
    backends = temporary_directory / "backends"
    shutil.copytree(install_directory / "backends", backends)
    script = "import sysconfig as s; print(s.get_python_version(), s.get_config_var('LIBDIR'))"
    output = subprocess.check_output([root / "bin/python", "-c", script], text=True)
    version, libraries = output.strip().split(maxsplit=1)
    stub = install_directory / "python_backend_stubs" / version
    shutil.copy(stub / "triton_python_backend_stub", backends / "python")
    (backends / "onnxruntime").mkdir()
    shutil.copy(BACKENDS / "triton.py", backends / "onnxruntime/model.py")
    options = {
        "model-repository": repository,
        "model-control-mode": "poll",
        "repository-poll-secs": 1,
        "backend-directory": backends,
        "backend-config": f"python,shm-region-prefix-name={temporary_directory.name}-{port}",
        "http-address": HOST,
        "http-port": port,
        "allow-grpc": "false",
        "allow-metrics": "false",
    }
    return run_server(
        [
            install_directory / "bin/tritonserver",
            *(f"--{key}={value}" for key, value in options.items()),
        ],
        port,
        temporary_directory,
        PATH=f"{root / 'bin'}:{os.environ['PATH']}",
        LD_LIBRARY_PATH=f"{libraries}:{install_directory.parents[1] / 'nvidia_pytriton.libs'}",
    )


def start_mlserver(files, temporary_directory):
    """Serves each file under its stem."""
    port = find_free_port()
    settings = {
        "host": HOST,
        "http_port": port,
        "grpc_port": find_free_port(),
        "parallel_workers": 0,
    }
    (temporary_directory / "settings.json").write_text(
        json.dumps(settings | {"metrics_endpoint": None})
    )
    for file in files:
        model = {"implementation": "mlserver_onnx.Onnx", "parameters": {"uri": str(file)}}
        (temporary_directory / file.stem).mkdir()
        (temporary_directory / file.stem / "model-settings.json").write_text(json.dumps(model))
    command = [get_venv("mlserver") / "bin/mlserver", "start", temporary_directory]
    return run_server(command, port, temporary_directory, PYTHONPATH=str(BACKENDS))
