"""`find` and the report on the Watermark case: python -m benchmarks.retrieval --data DATA"""

import random
import tempfile
from pathlib import Path

import torch
from PIL import Image

import iid_correct
from benchmarks.cases import PreparedCase, build_standard_cases, create_case_parser
from benchmarks.timing import describe_hardware, measure_seconds
from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import Evidence
from iid_correct.api.report import write_report
from iid_correct.data.compositing import open_overlay
from iid_correct.interpretability.dissection import compute_detector_metrics


@torch.no_grad()
def main():
    options = create_case_parser(__doc__).parse_args()
    case = PreparedCase(build_standard_cases(options.data)["watermark"], 0, options.work)
    model, images, results = case.load_model(), case.get_learning_directory(), []
    learn_seconds = measure_seconds(
        lambda: results.append(iid_correct.learn(model, images, size=224))
    )
    [correction], page = results, case.root / "report.html"
    context = LearningContext.from_correction(correction, model, images, None, 0)
    report_seconds = measure_seconds(
        lambda: write_report(correction, context, Evidence(None, None), page)
    )
    print(
        f"learn takes {learn_seconds:.1f} s, "
        f"and the report {report_seconds:.1f} s more ({describe_hardware()})."
    )
    print(f"{page} has {page.stat().st_size / 1e6:.1f} MB.")

    clean, marked = (
        sorted(case.get_test_directory(is_marked).glob("*/*")) for is_marked in (False, True)
    )
    selected_files = set(random.Random(0).sample(marked, round(0.15 * len(marked))))
    files = [b if b in selected_files else a for a, b in zip(clean, marked, strict=True)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        (table := Path(temporary_directory, "test.csv")).write_text(
            "\n".join(["path", *(str(path.resolve()) for path in files)])
        )
        (patches := Path(temporary_directory, "patches")).mkdir()
        box = open_overlay(case.case.overlay).getchannel("A").getbbox()
        for file in sorted(path for path in images.iterdir() if case.is_marked(path))[:5]:
            Image.open(file).crop((box[0], box[1] - 10, box[2], box[3] + 10)).save(
                patches / file.name
            )
        marked_paths = {str(path.resolve()) for path in selected_files}
        for name, query in (("the top suspect", correction.suspects[0].id), ("5 patches", patches)):
            paths, values = zip(*iid_correct.find(correction, model, query, table), strict=True)
            metrics = compute_detector_metrics(
                torch.tensor(values), torch.tensor([path in marked_paths for path in paths])
            )
            print(f"find by {name}:", *(f"{key} {value:.3f}" for key, value in metrics))


if __name__ == "__main__":
    main()
