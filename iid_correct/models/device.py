"""Device selection. There is no later fallback, so the selected device is the one that runs."""

import torch
from torch import nn

from iid_correct.errors import DeviceError
from iid_correct.utils.text import summarize_exception

DeviceInput = str | torch.device | None


def select_device(
    device: DeviceInput, model: nn.Module | None = None, needs_onnx_runtime: bool = False
) -> torch.device:
    """Return `device`, or by default CUDA if it works. Raises DeviceError if `device` does not."""
    needs_onnx_runtime = needs_onnx_runtime or getattr(model, "runs_in_onnx_runtime", False)
    if device is None or device == "auto":
        gpu = torch.cuda.is_available() and torch.device("cuda", torch.cuda.current_device())
        if gpu and (not needs_onnx_runtime or _supports_onnx_runtime(gpu)):
            return gpu
        return torch.device("cpu")
    try:
        selected = torch.zeros(1, device=device).cpu().to(device).device
        if needs_onnx_runtime and not _supports_onnx_runtime(selected):
            raise RuntimeError("ONNX Runtime does not run on it")
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeviceError(
            f"Cannot use the device '{device}': {summarize_exception(error)}. Set `device` to "
            "cpu, or omit it."
        ) from error
    return selected


def _supports_onnx_runtime(device: torch.device) -> bool:
    from iid_correct.onnx_graph.session import is_device_supported

    return is_device_supported(device)
