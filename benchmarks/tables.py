"""The correction benchmark's results as Markdown. `results[case][seed][method]` is a dict."""

from statistics import mean

from benchmarks.scoring import compute_recovery_metrics

MIN_MARKED_COUNT = 8  # of a suspect's top 10 images, those that have to be marked


def format_results(results):
    rows = [
        (case, method, [seed[method] for seed in seeds])
        for case, seeds in results.items()
        for method in seeds[0]
    ]
    tables = (_build_recovery_table(rows), _build_concept_table(rows), _build_check_table(rows))
    return "\n\n".join(format_markdown_table(table) for table in tables if len(table) > 1)


def format_markdown_table(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _build_recovery_table(rows):
    table = [["case", "method", "clean, marked", "recovered", "clean loss", "guard", "where"]]
    for case, method, runs in rows:
        if "outcomes" in runs[0]:
            metrics = compute_recovery_metrics([run["outcomes"] for run in runs])
            table.append(
                [
                    case,
                    method,
                    f"{metrics.clean:.1%}, {metrics.marked:.1%}",
                    "{:.0%} [{:.0%}, {:.0%}]".format(
                        metrics.recovered, *metrics.recovered_interval
                    ),
                    "{:.1f} [{:.1f}, {:.1f}]".format(
                        metrics.clean_loss, *metrics.clean_loss_interval
                    ),
                    f"{max(run['changed'] for run in runs):.1%}" if "changed" in runs[0] else "",
                    "; ".join(dict.fromkeys(run["where"] for run in runs)),
                ]
            )
    return table


def _build_concept_table(rows):
    return [["case", "learner", "top suspect's AUROC", "its influence"]] + [
        [case, method, *(f"{mean(run[key] for run in runs):.3f}" for key in ("auroc", "influence"))]
        for case, method, runs in rows
        if "auroc" in runs[0]
    ]


def _build_check_table(rows):
    checks = {
        "top": ("the top suspect is the artifact", lambda top: top >= MIN_MARKED_COUNT),
        "shown": (
            "one of the top two suspects is this artifact",
            lambda counts: max(counts) >= MIN_MARKED_COUNT,
        ),
        "suppressed": ("nothing is suppressed or recommended", lambda count: count == 0),
    }
    return [["case", "check", "runs"]] + [
        [f"{case} ({method})", text, f"{sum(predicate(run[key]) for run in runs)} of {len(runs)}"]
        for key, (text, predicate) in checks.items()
        for case, method, runs in rows
        if key in runs[0]
    ]
