"""How much of the watermark's harm is undone in a user's own ONNX file, from 20 examples.

    python -m benchmarks.formats --data DATA

It starts from the corrections that benchmarks.correction keeps under --work, or makes them.
"""

import torch

import iid_correct
from benchmarks.cases import build_standard_cases, create_case_parser
from benchmarks.runs import CaseRunner
from benchmarks.scoring import compute_recovery_metrics
from benchmarks.tables import format_markdown_table
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from tests.onnx_files import export_float16, export_onnx, list_float_convolutions, quantize_onnx

PRECISIONS = {"watermark": ["float32"], "watermark-resnet50": ["float16", "int8"]}


def export_source_file(case, precision, preprocessing):
    """As a user would export it. An int8 file is calibrated on 32 of the learning images."""
    path, model = case.root / f"{precision}.onnx", case.load_model()
    if precision != "int8":
        return (export_float16 if precision == "float16" else export_onnx)(model, path, 224)
    [batch] = ImageLoader(open_images(case.get_learning_directory()), preprocessing).iter_batches(
        range(0, 480, 15), 32
    )
    inputs = preprocessing.normalize(stack_pixels(image.pixels for image in batch)).contiguous()
    return quantize_onnx(export_source_file(case, "float32", preprocessing), path, inputs)


def iter_rows(case_runner, precisions):
    case = case_runner.prepared
    source = compute_recovery_metrics([case_runner.get_result("examples")["examples"]["outcomes"]])
    yield ["PyTorch", "", f"{source.recovered:.0%}", f"{source.clean_loss:.1f}", ""]
    learned = iid_correct.load(case.root / "examples.safetensors")
    preprocessing, output_path, evidence = (
        learned.preprocessing,
        case.root / "out.onnx",
        case.get_example_directory(),
    )
    for precision in precisions:
        served = export_source_file(case, precision, preprocessing)
        graph = iid_correct.load_model(str(served))
        preprocessing_options = {"size": 224, "mean": preprocessing.mean, "std": preprocessing.std}
        onnx_correction = iid_correct.learn(
            graph, case.get_learning_directory(), examples=evidence, **preprocessing_options
        )
        for route, correction, model in (
            ("--into", learned, case.load_model()),
            ("alone", onnx_correction, graph),
        ):
            iid_correct.export(
                correction,
                model,
                output_path,
                case.get_learning_directory(),
                into=served,
                examples=evidence,
            )
            clean, marked = (
                iid_correct.compare_deployed(
                    served, output_path, case.get_test_directory(is_marked), correction=learned
                )
                for is_marked in (False, True)
            )
            gain = marked.corrected.accuracy - marked.original.accuracy
            float_layers = [
                {
                    names
                    for names in list_float_convolutions(file, case.root / "o.onnx")
                    if "iid_" not in names
                }
                for file in (served, output_path)
                if precision == "int8"
            ]
            yield [
                precision,
                route,
                f"{gain / (clean.original.accuracy - marked.original.accuracy):.0%}",
                f"{100 * (clean.original.accuracy - clean.corrected.accuracy):.1f}",
                " -> ".join(str(len(layer)) for layer in float_layers),
            ]


@torch.no_grad()
def main():
    options = create_case_parser(__doc__).parse_args()
    cases = build_standard_cases(options.data)
    print(
        format_markdown_table(
            [["case", "file", "route", "recovered", "clean loss", "float convolutions"]]
        )
    )
    for name, precisions in PRECISIONS.items():
        for row in iter_rows(CaseRunner(cases[name], 0, options.work), precisions):
            print(f"| {' | '.join([name, *row])} |", flush=True)


if __name__ == "__main__":
    main()
