"""Timing two or more things fairly on a noisy machine."""

import platform
import random
import time

import numpy as np
import torch
from scipy.stats import ttest_1samp

LOAD_COUNT = 10


def measure_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_interleaved(calls, rounds):
    """Times as (calls, rounds), with the calls in a new order every round."""
    times, rng = np.empty((len(calls), rounds + 1)), random.Random(0)
    for round_index in range(rounds + 1):
        for call in rng.sample(range(len(calls)), len(calls)):
            times[call, round_index] = measure_seconds(calls[call])
    return times[:, 1:]


def measure_overheads(load_calls, rounds):
    """The first call's time, and what each other call adds to it with a 95% interval, as text.

    Two loads of one file differ by up to half a percent, depending on where its weights land in
    memory. So `load()` makes the calls anew several times, and the intervals are across those.
    """
    times = np.array([measure_interleaved(load_calls(), rounds) for _ in range(LOAD_COUNT)])
    relative_overheads = np.median(times[:, 1:] / times[:, :1], 2).T - 1
    return [f"{1000 * np.median(times[:, 0]):.4g} ms"] + [
        "{:+.1%} [{:+.1%}, {:+.1%}]".format(
            overheads.mean(), *ttest_1samp(overheads, 0).confidence_interval()
        )
        for overheads in relative_overheads
    ]


def describe_hardware():
    return f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
