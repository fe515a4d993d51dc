"""The paper's synthetic experiment over ten seeds: python -m benchmarks.synthetic"""

import torch

from benchmarks.tables import format_markdown_table
from examples.synthetic import run_experiment


def main():
    runs = [run_experiment(seed) for seed in range(10)]
    rows = [["measure", "median", "worst"]]
    for name in runs[0]:
        values = torch.stack([metrics[name] for metrics in runs])
        rows.append([name, f"{values.median():.3f}", f"{values.min():.3f}"])
    passed = sum(
        bool(metrics["signal vector"].min() >= 0.99 and metrics["IoU"].min() >= 0.98)
        for metrics in runs
    )
    print(format_markdown_table(rows))
    print(f"\nAll signal cosines reach 0.99 and all IoUs 0.98 on {passed} of 10 seeds.")


if __name__ == "__main__":
    main()
