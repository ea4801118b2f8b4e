"""Budget forcing, RLP, the auxiliary loss, schedules, position selection, and the collapse metrics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
import runs
import tiny

import rpt_jax
from rpt_jax.algorithms.advantages import build_grpo_examples, compute_advantages
from rpt_jax.algorithms.examples import build_context_examples
from rpt_jax.algorithms.state import initialize_state
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.batch import TokenSequence
from rpt_jax.config.options import GrpoConfig, TaskConfig
from rpt_jax.config.validation import freeze_config
from rpt_jax.rollout.response import Response
from rpt_jax.task.protocols import make_protocol
from rpt_jax.training.metrics import compute_diversity


def run_first_step(config):
    """Returns the trainer, the parameters before its first step, and that step's `StepResult`."""
    trainer, params = tiny.make_trainer(config)
    _, result = trainer.run_step(initialize_state(trainer.model, jax.tree.map(jnp.copy, params)), 1)
    return trainer, params, result


def sample_training_offsets(task, step_count):
    return np.array([task.positions.sample_offsets(step) for step in range(1, step_count + 1)])


@pytest.mark.parametrize(
    ("force_answer", "sampled_text", "has_stop_token", "forced_text", "prediction"),
    [
        ("at_cap", "So it is", False, "</think>\\boxed{}", b" the"),
        ("at_cap", "So</think>It is", False, "\\boxed{}", b" the"),
        ("at_cap", "\\boxed{a} but", False, "</think>\\boxed{}", b" the"),
        ("at_cap", "So</think>\\boxed{a} and", False, "", b"a"),
        ("at_cap", "So it is", True, "", None),
        ("always", "So it is", True, "</think>\\boxed{}", b" the"),
        ("always", "So</think>\\boxed{a}", True, "", b"a"),
        ("never", "So it is", False, "", None),
    ],
)
def test_forcing_closes_the_thought_once_and_opens_a_box_only_without_a_prediction(
    r1, force_answer, sampled_text, has_stop_token, forced_text, prediction
):
    ids = r1.encode_template(sampled_text, is_prompt_start=False) + [r1.stop_ids[0]] * has_stop_token
    protocol = make_protocol(r1, TaskConfig(), len(ids))
    sampling_params = dataclasses.replace(protocol.sampling_params, force_answer=force_answer)
    prompt = protocol.build_prompt(np.array([5, 6]))
    response = Response(prompt, sampling_params, 0)
    response.extend(ids, np.full(len(ids), -1.0))
    if not response.is_complete:
        assert r1.stop_ids[0] not in response.input_ids
        response.extend(r1.encode(" the"), np.full(1, -1.0))
    assert response.is_complete

    rollout = response.to_rollout()
    [sequence] = rollout.sequences
    assert rollout.truncated != has_stop_token
    assert len(sequence.response_ids) <= sampling_params.max_response_tokens
    assert r1.decode(sequence.response_ids[~sequence.response_mask]) == forced_text
    assert protocol.extract_prediction(rollout) == prediction
    closing_ids = sampling_params.box.closing_ids if forced_text else []
    assert (
        sequence.get_input_ids().tolist()
        == prompt.ids[:-1].tolist() + response.input_ids[: len(response.input_ids) - 1 - len(closing_ids)].tolist()
    )


def test_forced_tokens_have_no_loss_and_eval_force_answer_overrides_forcing(config, tmp_path):
    config.task.protocol = "boxed"
    config.rollout.force_answer = "at_cap"
    trainer, params, result = run_first_step(config)
    assert result.metrics["format_failures"] < 0.3
    assert result.metrics["logprob_gap_max"] < 1e-4
    examples = build_grpo_examples(result.groups, result.advantages, GrpoConfig(), 0.8)
    gradient, _ = tiny.compute_gradient(trainer.model, params, examples)
    expected_gradient = jax.grad(reference.compute_grpo_loss)(params, trainer.model, result.groups, 0.8)
    reference.assert_trees_close(gradient, expected_gradient, 1e-4)

    forced = rpt_jax.evaluate(config, tmp_path)
    config.eval.force_answer = "never"
    unforced = rpt_jax.evaluate(config, tmp_path)
    assert forced["format_failures"] < unforced["format_failures"] == 1
    assert forced["settings"] != unforced["settings"]


@pytest.mark.parametrize(
    ("tokenizer_name", "response", "expected_thought"),
    [
        ("r1", "a \\boxed{b} c</think>\\boxed{d}", "a \\boxed{b} c"),
        ("chat", "a \\boxed{b} c\n\\boxed{d}", "a \\boxed{b} c\n"),
    ],
)
def test_boxed_thought_ends_before_the_answer(request, tokenizer_name, response, expected_thought):
    tokenizer = request.getfixturevalue(tokenizer_name)
    ids = [*tokenizer.encode_template(response, is_prompt_start=False), tokenizer.stop_ids[0]]
    thought_ids = make_protocol(tokenizer, TaskConfig(), 32).get_thought_ids(tiny.make_rollout(ids))
    assert tokenizer.decode(thought_ids) == expected_thought


@pytest.fixture
def rlp_config(config):
    preset = rpt_jax.load_config("rlp")
    config.task.update(reward=preset.task.reward, selection=preset.task.selection)
    config.grpo.update(preset.grpo)
    return config


@pytest.mark.parametrize("lookahead", [1, 3])
def test_rlp_rewards_the_information_gain_and_trains_only_the_thought(rlp_config, lookahead):
    rlp_config.rlp.lookahead = lookahead
    trainer, params, result = run_first_step(rlp_config)
    task = trainer.task

    def compute_logprob(context_ids, target_ids):
        sequence = TokenSequence.build(context_ids, target_ids)
        logprobs = reference.compute_response_logprobs(trainer.model, params, [sequence], 1.0)
        return float(logprobs[0, : len(target_ids)].sum())

    for group, advantages in zip(result.groups, result.advantages, strict=True):
        problem = group.problem
        answer_prefix = list(problem.prompt.answer_prefix)
        target_ids = task.index.document(problem.document)[problem.position :][:lookahead]
        baseline = compute_logprob(task.get_context_ids(problem), target_ids)
        expected_rewards = [
            compute_logprob([*problem.prompt.ids, *task.get_thought_ids(rollout), *answer_prefix], target_ids)
            - baseline
            for rollout in group.rollouts
        ]
        np.testing.assert_allclose(group.rewards, expected_rewards, atol=1e-4)
        np.testing.assert_allclose(advantages, 4 / 3 * (group.rewards - np.mean(group.rewards)))
        for rollout in group.rollouts:
            [sequence] = rollout.sequences
            assert sequence.response_ids[-len(answer_prefix) :].tolist() == answer_prefix
            assert not sequence.response_mask[-len(answer_prefix) :].any()
    reward_cost = result.tracker.costs["reward"]
    assert reward_cost.hardware_flops >= reward_cost.model_flops > 0


def test_rlp_ema_changes_the_reward_but_not_the_gradient_and_is_restored_on_resume(rlp_config, tmp_path):
    rlp_config.eval.positions = 0
    rlp_config.optim.learning_rate = 1e-2
    baseline_metrics = rpt_jax.train(rlp_config, tmp_path / "baseline")
    rlp_config.rlp.ema_decay = 0.9
    ema_metrics = rpt_jax.train(rlp_config, tmp_path / "ema")
    assert ema_metrics[0]["reward"] == baseline_metrics[0]["reward"]
    assert abs(ema_metrics[2]["reward"] - baseline_metrics[2]["reward"]) > 1e-2
    reference.assert_trees_close(
        runs.read_mean_gradient(tmp_path / "ema", 3), runs.read_mean_gradient(tmp_path / "baseline", 3), 1e-6
    )
    assert not (tmp_path / "baseline/checkpoints/3/average").exists()

    for step_count in (2, 3):
        rlp_config.train.steps = step_count
        rpt_jax.train(rlp_config, tmp_path / "resumed")
    assert runs.read_logs(tmp_path / "resumed") == runs.read_logs(tmp_path / "ema")


def test_leave_one_out_advantage_subtracts_the_mean_of_the_other_rewards():
    advantages = compute_advantages(np.array([[3.0, 1, 2], [0.35] * 3]), "leave_one_out")
    np.testing.assert_allclose(advantages, [[1.5, -1.5, 0], [0, 0, 0]])


@pytest.mark.parametrize("has_old_logprobs", [False, True])
def test_auxiliary_loss_is_the_next_token_loss_on_contexts_at_temperature_1(config, has_old_logprobs):
    config.train.update(next_token_weight=0.1, positions_per_step=6)
    config.rollout.group_size = 2
    config.data.split_seed = 0  # With this split, only some of the groups have reward variance.
    trainer, params, result = run_first_step(config)
    model, task = trainer.model, trainer.task
    assert 0 < result.metrics["mixed_groups"] < 1

    prompts = [group.problem.prompt for group in result.groups]
    spans = list(map(task.get_context_span, prompts))
    context_sequences = [
        TokenSequence.build(group.problem.prompt.ids[: start + 1], task.get_context_ids(group.problem)[1:])
        for group, (start, _) in zip(result.groups, spans, strict=True)
    ]

    def compute_context_loss(params):
        logprobs = reference.compute_response_logprobs(model, params, context_sequences, 1.0)
        mask = reference.pad_sequences([sequence.response_mask for sequence in context_sequences])
        return -(logprobs * mask).sum() / mask.sum()

    def compute_total_loss(params):
        return reference.compute_grpo_loss(params, model, result.groups, 0.8) + 0.1 * compute_context_loss(params)

    examples = build_grpo_examples(result.groups, result.advantages, GrpoConfig(), 0.8)
    if has_old_logprobs:
        examples = [example.replace_loss_inputs(old_logprobs=example.sampler_logprobs) for example in examples]
    examples += build_context_examples(prompts, spans, 0.1)
    gradient, _ = tiny.compute_gradient(model, params, examples)
    expected_gradient = jax.grad(compute_total_loss)(params)
    reference.assert_trees_close(gradient, expected_gradient, 1e-4)
    assert result.metrics["next_token_loss"] == pytest.approx(float(compute_context_loss(params)), rel=1e-4)
    assert result.metrics["grad_norm"] == pytest.approx(float(optax.tree.norm(expected_gradient)), rel=1e-4)


def test_max_thought_tokens_decays_as_in_rmt():
    config = freeze_config(
        {"model.name": "x", "rollout.max_tokens": 800, "train.final_budget_share": 0.2, "train.steps": 10}
    )
    assert [config.get_max_thought_tokens(step) for step in (0, 5, 10, 20)] == [800, 358, 160, 160]


def test_collapse_metrics_match_the_logged_rollouts_while_the_thought_length_decays(config, tmp_path):
    config.train.final_budget_share = 0.25
    config.log.direct_every = 2
    config.eval.positions = 0
    metrics = rpt_jax.train(config, tmp_path)
    for line, max_tokens in zip(metrics, (3, 2, 1), strict=True):
        records = tiny.read_lines(tmp_path / f"rollouts/step_{line['step']:06d}.jsonl")
        thought_lengths = [record["sampled"].index(0) - (record["unfed"] is not None) for record in records]
        assert line["thought_budget"] == max(thought_lengths) == max_tokens
        assert line["thought_tokens"] == np.mean(thought_lengths)
        total_logprob = sum(sum(record["logprobs"]) for record in records)
        sampled_count = sum(sum(record["sampled"]) for record in records)
        assert line["policy_entropy"] == pytest.approx(-total_logprob / sampled_count)
        assert 0 < line["thought_diversity"] <= 1
    assert ["direct_accuracy" in line for line in metrics] == [True, False, True]

    config.train.steps = 4
    with pytest.raises(rpt_jax.UserError, match=r"train\.schedule_steps was 3"):
        rpt_jax.train(config, tmp_path)


def test_direct_accuracy_is_measured_on_the_step_positions_before_the_update(config):
    trainer, params = tiny.make_trainer(config)
    problem = trainer.task.sample_problems(1)[0]
    input_ids = trainer.task.get_direct_input_ids(problem)
    positions = np.arange(len(input_ids))
    hidden, *_ = trainer.model.compute_forward(
        params, input_ids[None], positions[None], reference.attend_causally, None
    )
    # A head row that is a multiple of the last hidden state makes the target token the argmax for this problem.
    head = params["params"]["lm_head"]
    head["weight"] = head["weight"].at[trainer.task.get_target_ids(problem)[0]].set(10 * hidden[0, -1])
    _, result = trainer.run_step(initialize_state(trainer.model, params), 1)
    assert result.metrics["direct_accuracy"] == 0.5


@pytest.mark.parametrize(
    ("thoughts", "expected"),
    [([[1, 2, 3]] * 4, 0), ([[], []], 0), ([[1, 2], [3, 4], [5]], 1), ([[1, 2], [1, 3]], 0.5)],
)
def test_diversity_is_0_for_identical_thoughts_and_1_for_disjoint_ones(thoughts, expected):
    assert compute_diversity(thoughts) == expected


def test_curriculum_moves_from_low_to_high_entropy(config):
    config.train.update(curriculum="easy_to_hard", positions_per_step=16, steps=5)
    config.task.entropy_threshold = 0.0
    task = CorpusExperiment(initialize_config(config)).task
    offsets = sample_training_offsets(task, 6)
    first, middle, last, after_last = task.index.entropy[offsets].mean(-1)[[0, 2, 4, 5]]
    assert first < middle < min(last, after_last)
    assert len(np.unique(offsets)) == 6 * 16


@pytest.mark.parametrize("selection", ["random", "one_per_document"])
def test_random_selection_scores_only_heldout_documents_and_evaluates_the_same_positions(config, selection):
    config.train.positions_per_step = 8
    entropy_positions = CorpusExperiment(initialize_config(config)).task.positions
    config.task.selection = selection
    experiment = CorpusExperiment(initialize_config(config))
    task = experiment.task
    is_heldout = task.positions.is_heldout
    assert experiment.scoring_tracker.costs["scoring"].model_tokens == np.diff(task.index.starts)[is_heldout].sum()
    assert task.positions.heldout.tolist() == entropy_positions.heldout.tolist()
    assert len(task.positions.training) > len(entropy_positions.training)

    offsets = sample_training_offsets(task, 3)
    documents, positions = task.index.locate_offsets(offsets)
    assert not is_heldout[documents].any()
    assert positions.min() >= config.task.min_context
    assert len(np.unique(offsets)) > 16
    assert all(len(set(row)) == 8 for row in documents) == (selection == "one_per_document")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task.reward": "information_gain"}, "needs task.protocol=continue"),
        ({"rlp.lookahead": 2}, "rlp.lookahead=2 has no effect with task.reward=prefix"),
        ({"task.protocol": "continue", "rollout.force_answer": "at_cap"}, "no effect with task.protocol=continue"),
        ({"task.selection": "random", "train.curriculum": "easy_to_hard"}, "no effect with task.selection=random"),
        ({"train.method": "ntp", "train.next_token_weight": 0.1}, "no effect with train.method=ntp"),
    ],
)
def test_option_that_would_be_ignored_raises(options, message):
    with pytest.raises(rpt_jax.UserError, match=message):
        freeze_config({"model.name": "x"} | options)
