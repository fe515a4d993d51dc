"""What corrections cost to serve in float16 on a GPU, in each runtime that is installed.

    python -m benchmarks.gpu MODEL IMAGES DIRECTIONS...

The inputs stay on the GPU, so that no transfer dilutes the figures.
"""

import copy
import tempfile
from functools import partial

import torch

from benchmarks.serving import create_serving_parser, format_overhead_table, prepare_models
from iid_correct.onnx_graph.session import create_session, import_onnxruntime

GPU = torch.device("cuda", 0)


def create_eager_calls(models, inputs):
    tensor_options = {"device": GPU, "dtype": torch.float16, "memory_format": torch.channels_last}
    return [
        partial(copy.deepcopy(model).to(**tensor_options), inputs.to(**tensor_options))
        for model in models
    ]


def capture_cuda_graph(call):
    """As a CUDA graph, in which launching a kernel costs the host nothing."""
    for _ in range(3):
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return lambda keep=call: graph.replay()


def add_synchronization(call):
    return lambda: (call(), torch.cuda.synchronize())


def create_onnx_calls(files, providers, inputs):
    calls = []
    for session in (create_session(file, GPU, providers) for file in files):
        binding = session.io_binding()
        value = import_onnxruntime().OrtValue.ortvalue_from_numpy(inputs.numpy(), "cuda")
        binding.bind_ortvalue_input("input", value)
        binding.bind_output("logits", "cuda")
        calls.append(partial(session.run_with_iobinding, binding))
    return calls


@torch.no_grad()
def main():
    options = create_serving_parser(__doc__).parse_args()
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    with tempfile.TemporaryDirectory() as directory:
        inputs, models, files = prepare_models(options, directory, fp16=True)
        runtimes = {
            "PyTorch hook": lambda x: [*map(add_synchronization, create_eager_calls(models, x))],
            "PyTorch hook, CUDA graph": lambda x: [
                add_synchronization(capture_cuda_graph(model))
                for model in create_eager_calls(models, x)
            ],
        }
        engines = {"trt_engine_cache_enable": True, "trt_engine_cache_path": directory}
        tensorrt = ("TensorrtExecutionProvider", engines | {"trt_fp16_enable": True})
        for name, providers in ("ONNX Runtime", []), ("TensorRT", [tensorrt]):
            try:
                create_session(files[0], GPU, providers)
                runtimes[name] = partial(create_onnx_calls, files, providers)
            except RuntimeError as error:
                print(f"Skipped {name}: {error}.")
        print(format_overhead_table(options, runtimes, inputs, lambda _: options.rounds))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
