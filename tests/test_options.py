"""Options that interact: references, lists, schedules, length limits, and options without effect."""

import functools
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import tiny

import rpt_jax
from rpt_jax.algorithms.loss import GrpoLoss, LossInputs
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.batch import Grade, Problem, RolloutGroup, SamplingParams
from rpt_jax.config.loading import apply_flag, list_presets
from rpt_jax.config.options import GrpoConfig
from rpt_jax.config.unused_options import find_unused_options
from rpt_jax.config.validation import freeze_config
from rpt_jax.main import main
from rpt_jax.model.inference import predict_answers
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.training.dynamic_sampling import SourceQuotas


def test_references_in_a_config_file_follow_an_override(tmp_path):
    lines = [
        "config = rpt_jax.load_config('quickstart')",
        "config.eval.max_tokens = config.rollout.get_ref('max_tokens') * 2",
        "return config",
    ]
    (tmp_path / "custom.py").write_text("import rpt_jax\ndef get_config():\n    " + "\n    ".join(lines))
    config = rpt_jax.load_config(tmp_path / "custom.py")
    apply_flag(config, "rollout.max_tokens", "10")
    assert freeze_config(config.to_dict()).eval.max_tokens == 20
    config.rollout.max_tokens = 3
    assert config.eval.max_tokens == 6


def set_options(config, options):
    for key, value in options.items():
        section, name = key.split(".")
        config[section][name] = value


def list_evaluated_steps(directory):
    return sorted(int(path.stem.removeprefix("step_")) for path in directory.glob("eval/*.json"))


def assert_same_run(actual_directory, expected_directory):
    assert runs.read_logs(actual_directory) == runs.read_logs(expected_directory)
    assert runs.read_exported_weights(actual_directory) == runs.read_exported_weights(expected_directory)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """Contains the sources `first.jsonl` and `second.jsonl`, and a copy of the latter named `second,copy.jsonl`."""
    directory = tmp_path_factory.mktemp("sources")
    lines = [json.dumps({"title": f"Text {index}", "body": text}) + "\n" for index, text in enumerate(tiny.TEXTS[:12])]
    (directory / "first.jsonl").write_text("".join(lines[:6]))
    (directory / "second.jsonl").write_text("".join(lines[6:]))
    shutil.copy(directory / "second.jsonl", directory / "second,copy.jsonl")
    return directory


def make_two_source_config(model_directory, source_directory):
    """Returns a config whose list options are comma-separated strings."""
    config = tiny.make_config(model_directory)
    config.data.path = f"{source_directory}/first.jsonl,{source_directory}/second.jsonl"
    config.data.update(fields="title,body", weights="3,1", max_documents=0)
    config.train.update(steps=4, positions_per_step=4)
    config.eval.steps = "1,3"
    return config


@pytest.fixture(scope="module")
def string_options_run(chat_directory, source_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("string_options")
    rpt_jax.train(make_two_source_config(chat_directory, source_directory), directory)
    return directory


@pytest.mark.parametrize("sequence_type", [tuple, list])
def test_sequence_options_give_the_same_run_as_strings_and_resume_from_config_json(
    chat_directory, source_directory, string_options_run, tmp_path, monkeypatch, sequence_type
):
    monkeypatch.chdir(source_directory)
    config = make_two_source_config(chat_directory, source_directory)
    options = {
        "data.path": [source_directory / "first.jsonl", "second,copy.jsonl"],
        "data.fields": ["title", "body"],
        "data.weights": [3, 1.0],
        "eval.steps": [1, 3],
    }
    set_options(config, {key: sequence_type(values) for key, values in options.items()})
    config.train.steps = 2
    rpt_jax.train(config, tmp_path / "run")

    monkeypatch.chdir(tmp_path)  # The relative path must resolve against the run's working directory.
    stored_config = rpt_jax.load_config(tmp_path / "run/config.json")
    stored_config.train.steps = 4
    rpt_jax.train(stored_config, tmp_path / "run")
    assert_same_run(tmp_path / "run", string_options_run)
    assert list_evaluated_steps(string_options_run) == [0, 1, 3, 4]
    assert list_evaluated_steps(tmp_path / "run") == [0, 1, 2, 3, 4]  # Step 2 was the last of the first call.


def test_run_with_string_options_resumes_with_tuples(chat_directory, source_directory, string_options_run, tmp_path):
    directory = shutil.copytree(string_options_run, tmp_path / "run")
    shutil.rmtree(directory / "checkpoints/4")
    config = make_two_source_config(chat_directory, source_directory)
    config.data.update(path=tuple(config.data.path.split(",")), fields=("title", "body"), weights=(3, 1))
    config.eval.steps = (1, 3)
    rpt_jax.train(config, directory)
    assert_same_run(directory, string_options_run)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.path", (rpt_jax.SAMPLE_CORPUS, 3), "is 3 but must be text"),
        ("data.path", [rpt_jax.SAMPLE_CORPUS, "absent.jsonl"], "absent.jsonl"),
        ("data.path", (rpt_jax.SAMPLE_CORPUS, ""), "is empty"),
        ("data.path", (), "is empty"),
        ("data.fields", ["problem", None], "is None but must be text"),
        ("data.fields", ("problem", "absent"), "absent"),
        ("data.weights", (1, 0), "is 0.0 but must be above 0"),
        ("data.weights", [1, "x"], "is 'x' but must be a finite number"),
        ("data.weights", (float("nan"),), "is nan but must be a finite number"),
        ("data.weights", (3, 1), "has 2 parts"),
        ("data.weights", "3,x", "must be numbers with commas"),
        ("eval.steps", (1, 2.5), "is 2.5 but must be a whole number"),
        ("eval.steps", [1, -1], "is -1 but must be at least 0"),
        ("eval.steps", [[1, 2]], "is [1, 2] but must be a whole number"),
        ("eval.steps", "1,2.5", "must be whole numbers with commas"),
    ],
)
def test_invalid_list_entry_error_names_the_option(config, tmp_path, monkeypatch, key, value, message):
    monkeypatch.chdir(tmp_path)
    set_options(config, {key: value})
    with pytest.raises(rpt_jax.UserError, match=re.escape(message)) as error:
        rpt_jax.train(config, tmp_path / "run")
    assert key in str(error.value)
    assert not (tmp_path / "run").exists()


def test_training_past_a_decay_to_zero_raises(config, tmp_path):
    config.optim.update(schedule="cosine", decay_steps=2)
    with pytest.raises(rpt_jax.UserError, match=r"train\.steps=3 exceeds optim\.decay_steps=2"):
        rpt_jax.train(config, tmp_path / "run")


def test_eval_temperature_0_is_greedy():
    assert freeze_config({"model.name": "any"}).evaluation_rollout.temperature > 0
    assert freeze_config({"model.name": "any", "eval.temperature": 0}).evaluation_rollout.temperature == 0
    model = tiny.make_model()
    params = tiny.make_scripted_params(model, np.linspace(0, 1e-3, 32))
    [rollouts] = tiny.sample_rollouts(model, params, [[3]], temperature=0.0)
    sequences = [sequence for rollout in rollouts for sequence in rollout.sequences]
    assert {token for sequence in sequences for token in sequence.response_ids} == {29}  # Rows 30 and 31 are padding.
    assert {logprob for sequence in sequences for logprob in sequence.logprobs} == {0}


@pytest.mark.parametrize(
    "options",
    [
        {"model.lora_alpha": 8.0},
        {"task.entropy_threshold": 0.5, "task.top_fraction": 0.1},
        {"task.cue_tokens": 3},
        {"task.answer_tokens": 3},
        {"task.needs_think_end": "on", "task.protocol": "continue"},
        {"task.grading_seconds": 9.0},
        {"task.min_context": 2, "train.method": "rlvr"},
        {"rollout.group_size": 4, "train.method": "ntp"},
        {"data.document_sampling": "uniform"},
        {"train.format_learning_rate": 0.1},
        {"train.dynamic_retries": 9},
        {"train.schedule_steps": 9},
        {"grpo.clip_high": 0.28},
        {"optim.final_rate_share": 0.1},
        {"eval.samples": 4, "eval.positions": 0},
        {"log.profile_step": 2000},
    ],
    ids=lambda options: next(iter(options)),
)
def test_option_without_effect_logs_a_warning(options, capsys):
    config = rpt_jax.default_config()
    config.update_from_flattened_dict(options | {"model.name": "any"})
    initialize_config(config)
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"Warning: {next(iter(options))}=")
    assert "has no effect with" in warning


@pytest.mark.parametrize("name", list_presets())
def test_presets_have_no_unused_options_and_no_field_names(name):
    config = freeze_config(rpt_jax.load_config(name).to_dict())
    assert find_unused_options(config) == []
    assert config.data.fields == ""


@pytest.fixture
def short_context_config(tmp_path):
    """A config whose model has 96 positions."""
    return tiny.make_config(tiny.write_model(tmp_path, tiny.write_chatml_tokenizer, max_position_embeddings=96))


def test_lengths_are_lowered_to_max_positions_and_the_run_resumes(short_context_config, tmp_path, capsys):
    config = short_context_config
    config.task.max_context = 4096
    config.rollout.max_tokens = 8192
    config.eval.positions = 0
    for step_count in (1, 2):
        config.train.steps = step_count
        rpt_jax.train(config, tmp_path / "run")
    assert max(len(line["prompt_ids"] + line["response_ids"]) for line in runs.read_rollouts(tmp_path / "run")) == 96
    warnings = capsys.readouterr().err
    assert "task.max_context is lowered from 4096" in warnings
    assert "rollout.max_tokens is lowered from 8192" in warnings


@pytest.mark.parametrize(("max_context", "max_tokens"), [(16, 4), (4096, 4), (16, 8192), (4096, 8192)])
def test_eval_max_tokens_does_not_change_the_fitted_training_lengths(
    short_context_config, capsys, max_context, max_tokens
):
    config = short_context_config
    config.task.max_context = max_context
    config.rollout.max_tokens = max_tokens
    expected = CorpusExperiment(initialize_config(config)).config
    for eval_max_tokens in (1, 8192):
        config.eval.max_tokens = eval_max_tokens
        experiment = CorpusExperiment(initialize_config(config))
        assert experiment.config.task.max_context == expected.task.max_context
        assert experiment.config.rollout.max_tokens == expected.rollout.max_tokens
        assert ("eval.max_tokens is lowered" in capsys.readouterr().err) == (eval_max_tokens == 8192)

    engine = experiment.policy.build_engine(experiment.task.sampling_params, experiment.config.evaluation_rollout)
    assert engine.sampling_params.max_prompt_tokens + engine.sampling_params.max_response_tokens == 96


def test_zeroshot_limits_each_response_to_max_positions(short_context_config, tmp_path, capsys, monkeypatch):
    questions = [{"question": "Which?" + " #" * count, "options": ["1", "2"], "answer": "A"} for count in (0, 25)]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    short_context_config.zeroshot.update(path=str(tmp_path / "questions.jsonl"), max_tokens=500)
    groups = []
    generate_groups = RolloutEngine.generate_groups

    def record_groups(*args, **kwargs):
        new_groups = generate_groups(*args, **kwargs)
        groups.extend(new_groups)
        return new_groups

    monkeypatch.setattr(RolloutEngine, "generate_groups", record_groups)
    rpt_jax.zeroshot(short_context_config, tmp_path / "run")
    prompts = [group.problem.prompt for group in groups]
    assert [len(prompt.ids) + prompt.max_new_tokens[0] for prompt in prompts] == [96, 96]
    assert max(len(group.problem.prompt.ids) + len(group.rollouts[0].response_ids) for group in groups) == 96
    assert "zeroshot.max_tokens is lowered from 500" in capsys.readouterr().err


def test_direct_prediction_has_answer_tokens_tokens(config, monkeypatch):
    config.task.answer_tokens = 3
    experiment = CorpusExperiment(initialize_config(config))
    evaluator = experiment.build_evaluator(directory=None, compute_log=None)
    task, model = evaluator.task, evaluator.model
    assert task.get_prediction_length(evaluator.engine.sampling_params) == 3

    predictions = []

    def use_prediction_as_continuation(problem, prediction):
        predictions.append(prediction)
        return [prediction]

    monkeypatch.setattr(task, "get_continuation", use_prediction_as_continuation)
    params = experiment.policy.load_initial_params()
    problems = task.get_eval_problems()[:2]
    prompts = list(map(task.get_direct_input_ids, problems))
    grades = task.grade_answers(problems, prompts, functools.partial(predict_answers, model, params, 3))
    assert [grade.accuracy for grade in grades] == [1, 1]
    sampling_params = SamplingParams(max_prompt_tokens=16, max_thought_tokens=3, stop_ids=frozenset())
    groups = tiny.sample_rollouts(model, params, prompts, sampling_params, temperature=0.0)
    assert predictions == [task.tokenizer.join_bytes(rollouts[0].response_ids) for rollouts in groups]


def test_dynamic_sampling_keeps_source_quotas_and_fills_a_shortfall_from_other_sources():
    def build_groups(*sources_and_variance):
        return [
            RolloutGroup(Problem(None, source=source), [], [Grade(), Grade(reward=float(has_reward_variance))])
            for source, has_reward_variance in sources_and_variance
        ]

    def select_sources(groups):
        return [group.problem.source for group in quotas.select_groups(groups, np.random.default_rng(0))]

    groups = build_groups((0, True), (0, True), (0, False), (1, False))
    quotas = SourceQuotas([group.problem for group in groups], by_source=True)
    groups += build_groups((0, True), (0, True), (0, True), (1, False))
    candidates = [Problem(None, source=index % 2) for index in range(40)]
    assert quotas.choose_candidates(groups, candidates) == list(range(1, 24, 2))  # Only the source that lacks one.
    assert select_sources(groups) == [0, 0, 0, 0]
    groups += build_groups((0, True), (1, True))
    assert quotas.choose_candidates(groups, candidates) == []
    assert select_sources(groups) == [0, 0, 0, 1]


def test_problems_have_the_index_of_their_source(config, tmp_path):
    (tmp_path / "few.txt").write_text("\n\n".join(tiny.TEXTS[-2:]))
    config.data.update(path=f"{config.data.path},{tmp_path}/few.txt", weights="3,1", heldout_documents=1)
    config.train.positions_per_step = 8
    problems = CorpusExperiment(initialize_config(config)).task.sample_problems(1)
    assert [problem.source for problem in problems] == [0] * 6 + [1] * 2


@pytest.mark.parametrize(("lora_rank", "format_steps"), [(0, 0), (2, 1)])
def test_initial_policy_has_no_kl_in_bfloat16(config, tmp_path, lora_rank, format_steps):
    config.model.update(dtype="bfloat16", lora_rank=lora_rank)
    config.train.update(steps=1, format_steps=format_steps)
    config.grpo.kl_coefficient = 0.1
    config.task.reward = "prefix"
    config.eval.positions = 0
    config.log.direct_every = 0
    [metrics] = rpt_jax.train(config, tmp_path)
    assert (metrics["mixed_groups"], metrics["kl"], metrics["grad_norm"]) == (0, 0, 0)


def test_kl_and_its_gradient_are_finite_far_from_the_reference():
    def compute_loss(logits):
        inputs = LossInputs(regularizer_weights=jnp.ones((1, 1)), ref_logprobs=jnp.zeros((1, 1)))
        return GrpoLoss(GrpoConfig(kl_coefficient=0.1))(logits, jnp.zeros((1, 1), int), inputs)["loss"].sum()

    loss, gradient = jax.value_and_grad(compute_loss)(jnp.array([[[-200.0, 0.0]]]))
    assert np.isfinite(loss)
    assert np.isfinite(jnp.linalg.norm(gradient))
    assert gradient[0, 0, 0] < 0


def test_control_characters_in_a_file_name_are_escaped_in_the_output(config, tmp_path, capsys):
    path = shutil.copy(config.data.path, tmp_path / "a\x1b[2J.jsonl")
    arguments = ["score", *tiny.format_flags(config), f"--config.data.path={path}"]
    assert main(arguments) == 0
    assert main([*arguments, "--config.data.fields=absent"]) == 1
    assert all("\x1b" not in text and "a\\u001b[2J.jsonl" in text for text in capsys.readouterr())
