import pytest

from benchmarks.cases import Case
from benchmarks.runs import CaseRunner
from benchmarks.scoring import compute_recovery_metrics


def make_outcomes(correct_count):
    return "1" * correct_count + "0" * (100 - correct_count)


def test_recovery_metrics_match_definitions():
    result = compute_recovery_metrics([[*map(make_outcomes, (80, 60, 79, 75))]])
    assert (result.recovered, result.clean_loss) == pytest.approx((0.75, 1.0))
    assert result.recovered_interval[0] < 0.75 < result.recovered_interval[1]


def test_finished_task_is_not_rerun(tmp_path):
    calls = []

    class CountingRunner(CaseRunner):
        def run_none(self):
            calls.append(self)
            return {"none": len(calls)}

    case = Case("any", tmp_path, add_artifact=None)
    results = [CountingRunner(case, 0, tmp_path).get_result("none") for _ in range(2)]
    assert results == [{"none": 1}] * 2
