"""Sweeps: their entries, resuming, and the programs that they share."""

import json
from pathlib import Path

import jax
import pytest
import runs
import tiny

import rpt_jax
from rpt_jax.config.sweep import expand_sweep
from rpt_jax.main import main


def test_entries_combine_variations_grid_and_seeds_and_follow_references(config):
    config.eval.every = config.train.get_ref("steps") * 2
    config.sweep.variations = {"base": {}, "../long": {"rollout": {"max_tokens": 6}}}
    config.sweep.grid = {"train.steps": [1, 2]}
    config.sweep.seeds = (4, 5)
    entries = expand_sweep(config)
    assert [entry.name for entry in entries[:2]] == ["base+train.steps=1/seed_4", "base+train.steps=2/seed_4"]
    assert all(entry.name.count("/") == 1 and entry.name[0] != "." for entry in entries)
    actual = [(o.seed, o.rollout.max_tokens, o.eval.every) for _, o in entries]
    assert actual == [(seed, length, every) for seed in (4, 5) for length in (4, 6) for every in (2, 4)]
    assert config.train.steps == 3


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "lists no sweep"),
        ({"seeds": (1, 1)}, "two entries"),
        ({"grid": {"train.step": [1]}}, "Did you mean 'train.steps'"),
        ({"grid": {"train.steps": 3}}, "non-empty list"),
        ({"grid": {"seed": [1, 2]}}, "sweep.seeds"),
        ({"variations": {"a": {}, "b": {"task.reward": "dens"}}}, "entry b/seed_0: task.reward"),
        ({"variations": {"a": 1}}, "dictionary"),
        ({"variations": {"a": {"train.steps": 1}}, "grid": {"train.steps": [2]}}, "Both"),
    ],
)
def test_invalid_sweep_fails_before_any_run(config, options, expected_message, tmp_path):
    for name, value in options.items():
        config.sweep[name] = value
    with pytest.raises(rpt_jax.UserError, match=expected_message):
        rpt_jax.sweep(config, tmp_path)
    assert not list(tmp_path.iterdir())


def test_sweep_runs_by_index_resumes_shares_programs_and_compares(config, tmp_path, monkeypatch, capsys):
    config.train.steps = 2
    rpt_jax.train(config, tmp_path / "alone")
    config.sweep.grid, config.sweep.seeds = {"optim.learning_rate": [1e-3, 1e-2]}, (0, 1)
    flags = [*tiny.format_flags(config), f"--workdir={tmp_path}/sweep"]
    assert main(["train", *flags]) == main(["sweep", *flags, "--index=4"]) == 1
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert main(["sweep", *flags]) == 0
    assert [path.name for path in tmp_path.glob("sweep/*/*")] == ["seed_1"]

    capsys.readouterr()
    compiled = []

    def record_compilation(event, _, **metadata):
        compiled.extend([metadata.get("fun_name")] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    paths = rpt_jax.sweep(config, tmp_path / "sweep")
    jax.monitoring.unregister_event_duration_listener(record_compilation)
    output = capsys.readouterr().out
    assert compiled == [] and output.count("is finished") == 1 and output.count("Using the cached index") == 3
    assert runs.read_exported_weights(Path(paths[0])) == runs.read_exported_weights(tmp_path / "alone")
    comparison = json.loads((tmp_path / "sweep/comparison/compare.json").read_text())
    assert [(row["options"], row["seed_count"]) for row in comparison["rows"]] == [
        ({"optim.learning_rate": rate}, 2) for rate in (1e-3, 1e-2)
    ]
    assert rpt_jax.compare(tmp_path / "sweep", tmp_path / "again") == comparison

    config.optim.clip_norm = 9.0
    with pytest.raises(rpt_jax.UserError, match=r"4 of the sweep's runs failed.*holds another run"):
        rpt_jax.sweep(config, tmp_path / "sweep")
