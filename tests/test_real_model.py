"""A pretrained ResNet-18 on real photos. The weights come from the Hugging Face hub."""

import iid_correct
from benchmarks.cases import PreparedCase, build_standard_cases
from tests.helpers import compute_clean_loss, compute_recovery


def test_imagenet_watermark_is_corrected_without_labels(data_directory, tmp_path):
    case = PreparedCase(build_standard_cases(data_directory)["watermark"], 7, tmp_path)
    model, images = case.load_model(), case.get_learning_directory()
    correction = iid_correct.learn(model, images, size=224)
    top = correction.suspects[0].id
    assert all(map(case.is_marked, iid_correct.top_images(correction, images)[top]))

    correction = iid_correct.suppress(correction, model, images, [top])
    result = iid_correct.compare(
        correction, model, data_directory / "photos/test", overlay=case.case.overlay
    )
    assert compute_recovery(result) > 0.65
    assert compute_clean_loss(result) < 0.01
    assert correction.evaluation.cost < 0.01
