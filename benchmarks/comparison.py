"""Prints how often `compare` reports a difference in simulations, and its time on 100 runs of 1,000 steps."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import workload
from commands import time_command
from synthetic_runs import SCENARIOS, simulate_pair, write_run

from rpt_jax.evaluation.intervals import DIFFERENCE_BOUNDS
from rpt_jax.evaluation.seed_intervals import estimate_mean, estimate_unpaired_difference

TRIAL_COUNT = 1000
SEED_COUNTS = (2, 2), (3, 3), (4, 4), (5, 5), (2, 5)


def measure_detection_rate(rng, trial_count, seed_counts, *scenario):
    detection_count = 0
    for _ in range(trial_count):
        documents, first, second = simulate_pair(rng, seed_counts, *scenario)
        if len(first) == len(second):
            estimate = estimate_mean(second - first, documents, DIFFERENCE_BOUNDS)
        else:
            estimate = estimate_unpaired_difference(second, first, documents, DIFFERENCE_BOUNDS)
        detection_count += not estimate["low"] <= 0 <= estimate["high"]
    return detection_count / trial_count


def time_compare():
    rng = np.random.default_rng(0)
    step_metrics = {f"metric_{index}": rng.random() for index in range(40)}
    with tempfile.TemporaryDirectory() as name:
        for rate, seed in itertools.product(range(20), range(5)):
            outcomes = {step: (rng.random(1000) < 0.3).astype(float) for step in range(0, 1001, 100)}
            options = {"seed": seed, "optim.learning_rate": rate * 1e-6}
            fields = {"by_source": {"code": {}, "web": {}}}
            write_run(
                Path(name, f"runs/{rate}_{seed}"), options, np.arange(1000) // 5, outcomes, step_metrics, **fields
            )
        return time_command("compare", *Path(name, "runs").iterdir(), f"--output-directory={name}/comparison")


def main():
    print(f"compare on 100 runs of 1,000 steps, with 11 evaluations of 1,000 positions each: {time_compare():.1f} s")
    rng = np.random.default_rng(2027)
    cases = {f"{name}, {count} documents": (count, *stds) for name, stds in SCENARIOS.items() for count in (20, 200)}
    cases["a true gain of about 8 points, 200 documents"] = 200, 0.05, 0.3, 0.5
    rows = [
        [name, *(f"{measure_detection_rate(rng, TRIAL_COUNT, counts, *case):.1%}" for counts in SEED_COUNTS)]
        for name, case in cases.items()
    ]
    workload.print_table(["differences reported", *(f"{a} and {b} seeds" for a, b in SEED_COUNTS)], *rows)


if __name__ == "__main__":
    main()
