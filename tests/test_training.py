"""End-to-end runs of small models through the public API."""

import contextlib
import json
import shutil

import jax
import numpy as np
import pytest
import reference
import tiny
from runs import list_checkpoint_steps, read_exported_weights, read_logs

import rpt_jax
from rpt_jax.algorithms.state import initialize_state
from rpt_jax.batch import TokenSequence
from rpt_jax.training.precompiler import Precompiler

BACKEND_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@pytest.fixture(scope="module")
def finished_run(chat_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    rpt_jax.train(tiny.make_config(chat_directory), directory)
    return directory


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


def read_evaluation(directory, step):
    return json.loads((directory / f"eval/step_{step:06d}.json").read_text())


def assert_same_logs_and_export(actual_directory, expected_directory):
    assert read_logs(actual_directory) == read_logs(expected_directory)
    assert read_exported_weights(actual_directory) == read_exported_weights(expected_directory)


@contextlib.contextmanager
def record_compilations():
    """Yields the set of programs that the block compiles or loads from the persistent cache, by name."""
    names = set()

    def record_event(event, duration, **metadata):
        if event == BACKEND_COMPILE_EVENT:
            names.add(metadata["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def test_run_directory_contains_config_metrics_evaluations_and_checkpoints(finished_run):
    stored = json.loads((finished_run / "config.json").read_text())
    assert stored["config"]["model"]["dtype"] == "float32"
    assert stored["versions"]["jax"] == jax.__version__
    assert set(stored["fingerprints"]) == {"model.name", "proxy.name", "proxy.heldout_name", "data.path", "task.reward"}

    metrics = tiny.read_lines(finished_run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert list(metrics[0])[:5] == ["step", "reward", "mixed_groups", "verifier_accuracy", "grad_norm"]
    assert all(line["grad_norm"] > 0 and line["step_seconds"] > 0 for line in metrics)

    assert sorted(path.name for path in (finished_run / "eval").iterdir()) == [
        f"step_00000{step}.{suffix}" for step in (0, 3) for suffix in ("json", "jsonl")
    ]
    evaluation = read_evaluation(finished_run, 3)
    summary_keys = {"accuracy", "low", "high", "positions", "documents"}
    summary_keys |= {"log_likelihood", "log_likelihood_low", "log_likelihood_high"}
    assert set(evaluation["reasoning"]["hard"]) == set(evaluation["direct"]["easy"]) == summary_keys
    assert {"gain", "mean_reward", "format_failures", "truncated"} <= set(evaluation)
    assert sorted(path.name for path in (finished_run / "checkpoints").iterdir()) == ["0", "3"]


def test_logged_rollouts_can_be_verified_from_their_token_ids(finished_run, config, chat):
    trainer, params = tiny.make_trainer(config)
    lines = tiny.read_lines(finished_run / "rollouts/step_000001.jsonl")
    sequences = [
        TokenSequence.build(line["prompt_ids"], line["response_ids"], line["sampled"], line["logprobs"], line["unfed"])
        for line in lines
    ]
    expected_logprobs = np.asarray(reference.compute_response_logprobs(trainer.model, params, sequences, 0.8))
    assert [line["group"] for line in lines] == [0] * 4 + [1] * 4
    for line, logprobs in zip(lines, expected_logprobs, strict=True):
        np.testing.assert_allclose(line["logprobs"], logprobs[: len(line["sampled"])] * line["sampled"], atol=1e-4)
        document_ids = chat.encode(tiny.TEXTS[line["document"]])
        assert line["target_ids"] == document_ids[line["position"] :][:16]
        assert line["reward"] == tiny.compute_parity_reward(chat.token_bytes(line["response_ids"][-1]), None)
    heldout_documents = read_evaluation(finished_run, 0)["outcomes"]["document"]
    assert not set(heldout_documents) & {line["document"] for line in lines}


@pytest.mark.parametrize("position_count", [6, 5], ids=["on an epoch boundary", "mid-epoch"])
def test_resumed_run_equals_uninterrupted_run(config, tmp_path, position_count):
    config.eval.positions = 0
    config.task.entropy_threshold = 0.0
    config.train.format_steps = 1
    usable_count = len(tiny.make_trainer(config)[0].task.positions.training)
    config.task.top_fraction = (position_count - 0.5) / usable_count
    rpt_jax.train(config, tmp_path / "resumed")
    config.train.steps = 6
    for name in ("resumed", "uninterrupted"):
        rpt_jax.train(config, tmp_path / name)
    assert_same_logs_and_export(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_steps_after_the_last_checkpoint_are_replayed_without_duplicate_lines(finished_run, copied_run, config):
    shutil.rmtree(copied_run / "checkpoints/3")
    with open(copied_run / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "rew')
    rpt_jax.train(config, copied_run)
    assert_same_logs_and_export(copied_run, finished_run)


@pytest.mark.parametrize(
    "options",
    [
        {"rollout.max_tokens": 60, "rollout.slots": 16, "train.max_staleness": 2, "train.dynamic_from": 3},
        {"task.protocol": "thought_prefix", "task.cue_tokens": 8, "grpo.kl_coefficient": 0.1, "model.lora_rank": 2},
    ],
    ids=["partial rollouts", "thought_prefix with KL and LoRA"],
)
def test_nothing_compiles_after_the_first_step(tmp_path, options, monkeypatch):
    # No other test has this architecture, so none can have compiled its programs.
    config = tiny.make_config(tiny.write_model(tmp_path, tiny.write_chatml_tokenizer, intermediate_size=48))
    tiny.write_json(tmp_path / "generation_config.json", {"eos_token_id": list(range(380, 400))})
    config.update_from_flattened_dict(options | {"train.steps": 6, "eval.every": 3, "log.direct_every": 2})
    wait_until_finished, late_names = Precompiler.wait_until_finished, []
    with record_compilations() as names:

        def wait_and_forget_names(precompiler):
            wait_until_finished(precompiler)
            assert {"jit(add_gradient)", "jit(decode_chunk)"} <= names
            names.clear()

        monkeypatch.setattr(Precompiler, "wait_until_finished", wait_and_forget_names)
        rpt_jax.train(config, tmp_path / "run", on_step=lambda _: late_names.append(set(names)))
    assert late_names[1:] == [set()] * 5


def test_restored_state_causes_no_recompilation(tmp_path):
    # The model is a static argument, and no other test has this architecture, so none can have compiled its programs.
    config = tiny.make_config(tiny.write_model(tmp_path, tiny.write_chatml_tokenizer, intermediate_size=56))
    config.eval.positions = 0
    programs = {"jit(add_gradient)", "jit(apply_adamw)", "jit(decode_chunk)"}
    with record_compilations() as compiled_names:
        rpt_jax.train(config, tmp_path / "run")
    assert programs <= compiled_names

    shutil.rmtree(tmp_path / "run/checkpoints/3")
    with record_compilations() as compiled_names:
        rpt_jax.train(config, tmp_path / "run")
    assert list_checkpoint_steps(tmp_path / "run") == [0, 3]
    assert not programs & compiled_names


def test_incompatible_resume_raises_and_preserves_the_run(finished_run, copied_run, config, r1_directory):
    changes = {"optim.learning_rate": 0.1, "seed": 1, "model.name": str(r1_directory), "train.steps": 2}
    for key, value in changes.items():
        changed_config = config.copy_and_resolve_references()
        changed_config.update_from_flattened_dict({key: value})
        with pytest.raises(rpt_jax.UserError, match=key):
            rpt_jax.train(changed_config, copied_run)
    shutil.rmtree(copied_run / "checkpoints")
    with pytest.raises(rpt_jax.UserError, match="no checkpoint to resume"):
        rpt_jax.train(config, copied_run)
    assert_same_logs_and_export(copied_run, finished_run)


def test_generation_config_does_not_affect_sampling(finished_run, config, chat_directory, tmp_path):
    config.model.name = str(shutil.copytree(chat_directory, tmp_path / "model"))
    tiny.update_json(tmp_path / "model/generation_config.json", top_k=1, repetition_penalty=2.0, do_sample=True)
    rpt_jax.train(config, tmp_path / "run")
    assert read_logs(tmp_path / "run") == read_logs(finished_run)


def test_evaluation_interval_checkpoint_retention_and_logged_group_count(config, tmp_path):
    config.train.steps = 5
    config.eval.every = 2
    config.log.rollouts = 1
    config.checkpoint.update(every=2, keep=3)
    rpt_jax.train(config, tmp_path)
    assert sorted(int(path.stem.removeprefix("step_")) for path in tmp_path.glob("eval/*.json")) == [0, 2, 4, 5]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4", "5"]
    assert len(tiny.read_lines(tmp_path / "rollouts/step_000005.jsonl")) == 4


def test_eval_and_export_read_checkpoints(finished_run, copied_run, config, chat_directory, tmp_path):
    stored_evaluation = read_evaluation(finished_run, 3)
    assert rpt_jax.evaluate(config, copied_run) == stored_evaluation
    assert rpt_jax.evaluate(config, tmp_path / "new") == read_evaluation(finished_run, 0)
    config.eval.positions = 7
    assert rpt_jax.evaluate(config, copied_run)["direct"]["easy"]["positions"] == 7
    assert read_evaluation(copied_run, 3) == stored_evaluation

    rpt_jax.export(config, copied_run, step=0)
    initial_export = (chat_directory / "model.safetensors").read_bytes()
    assert read_exported_weights(copied_run) == initial_export != read_exported_weights(finished_run)
    with pytest.raises(rpt_jax.UserError, match=r"only at steps \[0, 3\]"):
        rpt_jax.export(config, copied_run, step=2)
    config.seed = 1
    with pytest.raises(rpt_jax.UserError, match="seed was 0"):
        rpt_jax.evaluate(config, copied_run)


def test_dynamic_sampling_retries_until_the_batch_has_reward_variance(config):
    config.task.reward = "tiny:compute_sparse_reward"
    config.train.update(dynamic_from=2, dynamic_retries=2)
    trainer, params = tiny.make_trainer(config)
    state = initialize_state(trainer.model, params)
    results = []
    for step in range(1, 9):
        state, result = trainer.run_step(state, step)
        results.append(result)
    assert len(results[0].groups) == results[0].metrics["groups_drawn"] == 2
    for result in results[1:]:
        sampled_count = result.metrics["groups_drawn"]
        varying_count = round(result.metrics["mixed_groups"] * sampled_count)  # Of all sampled groups.
        expected = [True] * min(2, varying_count) or [False] * 2
        assert [group.has_reward_variance for group in result.groups] == expected
        assert varying_count >= 2 or sampled_count == 6
    assert max(result.metrics["groups_drawn"] for result in results) == 6


def test_steps_without_reward_variance_log_a_warning_with_remedies(config, tmp_path, capsys):
    config.task.update(protocol="boxed", reward="prefix")
    config.eval.positions = 0
    rpt_jax.train(config, tmp_path)
    warning = capsys.readouterr().err
    assert "No group has been mixed for 3 steps" in warning
    assert "train.format_steps" in warning


def test_the_warm_up_teaches_the_box_and_grpo_then_raises_accuracy(config, tmp_path):
    """60% of the corpus is 7s. The warm-up learns that distribution, and only the reward favors always answering 7."""
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("7#@"), 40, p=[0.6, 0.2, 0.2])) for _ in range(24)]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (model_directory := tmp_path / "model").mkdir()
    config.model.name = str(tiny.write_model(model_directory, tiny.write_r1_tokenizer, scale=0.05))
    config.data.update(path=str(tmp_path / "corpus.jsonl"), max_documents=0, heldout_documents=12, split_seed=0)
    config.task.update(protocol="boxed", reward="prefix", max_context=4)
    config.rollout.update(max_tokens=32, group_size=8, slots=64, temperature=1.0)
    config.train.update(steps=80, positions_per_step=8, format_steps=150, format_learning_rate=1e-2)
    config.eval.positions = 384
    # Adam's first steps at the full learning rate can make so small a model diverge.
    config.optim.update(learning_rate=1e-3, warmup_steps=20)
    rpt_jax.train(config, tmp_path / "run")
    assert read_evaluation(tmp_path / "run", 0)["format_failures"] < 0.5
    assert read_evaluation(tmp_path / "run", 80)["gain"]["reasoning"]["easy"]["low"] > 0
