"""Simulated outcomes and run directories, for `compare`'s error rate and speed."""

import dataclasses
import json

import numpy as np

from rpt_jax.config.validation import freeze_config

# The standard deviations, in logits, of a config's effect by seed and by document. Neither has an effect on average.
SCENARIOS = {"noise only": (0, 0), "seeds differ": (0.5, 0), "documents differ": (0, 1), "both differ": (0.3, 0.7)}


def simulate_pair(rng, seed_counts, document_count, seed_std, document_std, effect=0.0):
    """Returns each position's document, and the `[seed, position]` outcomes of two configs."""
    documents = np.repeat(np.arange(document_count), rng.geometric(1 / 8, document_count))
    logits = rng.normal(-1, 0.7, document_count)[documents] + rng.normal(0, 1.5, len(documents))

    def simulate_config(seed_count, offset):
        config_logits = logits + offset + rng.normal(0, document_std, document_count)[documents]
        seed_logits = config_logits + rng.normal(0, seed_std, (seed_count, 1))
        return (rng.logistic(size=seed_logits.shape) < seed_logits).astype(float)

    return documents, *map(simulate_config, seed_counts, (0.0, effect))


def write_run(directory, options, documents, outcomes_by_step, step_metrics=None, **evaluation_fields):
    """Writes what `compare` reads. `outcomes_by_step` has the reasoning accuracies; direct prediction gets step 0's."""
    (directory / "eval").mkdir(parents=True)
    config = freeze_config({"model.name": "model", "train.steps": max(outcomes_by_step)} | options)
    record = {"format_version": 2, "config": dataclasses.asdict(config), "fingerprints": {"data.path": "corpus"}}
    (directory / "config.json").write_text(json.dumps(record))
    metrics = ({"step": step + 1, "flops": 1e9} | (step_metrics or {}) for step in range(config.train.steps))
    (directory / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    rng, count = np.random.default_rng(0), len(documents)
    columns = {"document": documents, "position": np.arange(count), "entropy": rng.uniform(0.6, 2.5, count)}
    columns |= {"source": documents % 2, "direct": outcomes_by_step[0], "empty_thought": outcomes_by_step[0]}
    columns |= {
        f"{mode}_log_likelihood": -rng.exponential(3, count) for mode in ("reasoning", "direct", "empty_thought")
    }
    for step, values in outcomes_by_step.items():
        outcomes = {name: column.tolist() for name, column in (columns | {"reasoning": values}).items()}
        evaluation = {"step": step, "settings": "0" * 32, "outcomes": outcomes} | evaluation_fields
        (directory / f"eval/step_{step:06d}.json").write_text(json.dumps(evaluation, indent=1))
    return directory
