"""RLVR and zero-shot multiple choice."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
import transformers
from thinking_tokenizers import closed_thought, optional_thought  # noqa: F401

import rpt_jax
from rpt_jax.batch import Grade, Problem, SamplingParams
from rpt_jax.config.options import Config, DataConfig
from rpt_jax.corpus.questions import Question, read_multiple_choice, read_question_sources
from rpt_jax.evaluation import multiple_choice
from rpt_jax.grading.math_grader import MathGrader
from rpt_jax.grading.thinking import get_answer_text
from rpt_jax.main import main
from rpt_jax.task.questions import QuestionTask, build_solving_prompt

MESSAGES = [{"role": "user", "content": "How many?"}]
MULTIPLE_CHOICE_ROWS = [
    {"question": f"Which is {n}?", "options": list("xyzw")[: 2 + n % 3], "answer": "AB"[n % 2], "category": "ab"[n % 2]}
    for n in range(10)
]


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_open_questions(path, max_documents=0, **options):
    sources = read_question_sources(DataConfig(path=path, max_documents=max_documents, **options))
    return [question for source in sources for question in source.questions]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"prompt": MESSAGES, "reward_model": {"ground_truth": '["15625"]'}}, ["15625"]),
        ({"prompt": MESSAGES, "reward_model": {"ground_truth": "[1, 2]"}}, ["[1, 2]"]),
        ({"prompt": MESSAGES, "reward_model": {"ground_truth": ["8", " eight", None]}}, ["8", "eight"]),
        ({"question": "How many?", "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"}, ["1200"]),
        ({"question": "How many?", "answer": "#### -$1,234,567.50 each"}, ["-$1234567.50 each"]),
        ({"question": "How many?", "answer": "#### 2,50,000"}, ["250000"]),
        ({"question": "How many?", "answer": "#### (7,8)"}, ["(7,8)"]),
        ({"question": "How many?", "answer": "#### [1,100]"}, ["[1,100]"]),
        ({"question": "How many?", "answer": "#### 5, 600"}, ["5, 600"]),
        ({"question": "How many?", "answer": "#### 1,10,100,1000"}, ["1,10,100,1000"]),
        ({"problem": "How many?", "answer": 0}, ["0"]),
        ({"problem": "How many?", "answer": "1,2"}, ["1,2"]),
        ({"problem": "How many?", "answer": ["8", "eight"]}, ["8", "eight"]),
        ({"problem": "How many?", "answer": '["8", "eight"]'}, ["8", "eight"]),
        ({"problem": "How many?", "answer": [8, -8]}, ["8", "-8"]),
    ],
)
def test_question_formats_yield_messages_and_answers(tmp_path, suffix, row, answers):
    assert read_open_questions(write_rows(tmp_path / f"rows.{suffix}", [row, row]), 1) == [(MESSAGES, answers)]


def test_max_documents_is_divided_among_sources(tmp_path):
    paths = [
        write_rows(tmp_path / f"{start}.jsonl", [{"problem": "?", "answer": start + index} for index in range(100)])
        for start in (0, 100)
    ]

    def read_answers(max_documents, **options):
        return [int(question.answers[0]) for question in read_open_questions(",".join(paths), max_documents, **options)]

    assert read_answers(0) == list(range(200))
    assert read_answers(4) == [0, 1, 100, 101]
    sampled = read_answers(20, document_sampling="uniform")
    assert len(set(sampled)) == 20 and 50 < sampled[9] < 100 <= sampled[10] and sampled[-1] > 150


@pytest.mark.parametrize(
    ("read_questions", "row", "expected_message"),
    [
        (read_open_questions, {"problem": "x", "answer": None}, "line 1 has an empty question or answer"),
        (read_open_questions, {"problem": "x", "answer": []}, "line 1 has an empty question or answer"),
        (read_open_questions, {"problem": "x", "answer": [["1"]]}, "'answer.0' in .* is a list"),
        (read_open_questions, {"text": "x"}, "no field 'problem'"),
        (read_multiple_choice, MULTIPLE_CHOICE_ROWS[0] | {"answer": "C"}, "must be the letter of an option"),
        (read_multiple_choice, MULTIPLE_CHOICE_ROWS[0] | {"options": "x, y"}, "must be a list"),
        (read_multiple_choice, MULTIPLE_CHOICE_ROWS[0] | {"question": None}, "empty question"),
    ],
)
def test_invalid_question_raises_with_cause(tmp_path, read_questions, row, expected_message):
    with pytest.raises(rpt_jax.UserError, match=expected_message):
        read_questions(write_rows(tmp_path / "rows.jsonl", [row]), 0)
    (tmp_path / "rows.jsonl").rename(tmp_path / "rows.parquet")
    with pytest.raises(rpt_jax.UserError, match="not Parquet"):
        read_questions(str(tmp_path / "rows.parquet"), 0)


def test_answer_letter_takes_precedence_and_conflicting_index_warns(tmp_path, capsys):
    rows = [{"question": "?", "options": ["B", "A"], "answer": "A", "answer_letter": "B", "discipline": "Law"}]
    questions = read_multiple_choice(
        write_rows(tmp_path / "rows.jsonl", [*rows, MULTIPLE_CHOICE_ROWS[0] | {"answer_index": 1}]), 0
    )
    assert [(question.answer, question.category) for question in questions] == [("B", "Law"), ("A", "a")]
    assert "line 2, 'answer_index' disagrees" in capsys.readouterr().err


def test_special_tokens_in_a_question_stay_plain_text(r1):
    ids = build_solving_prompt(r1, [{"role": "user", "content": "Is </think> a <|end|>?"}]).ids.tolist()
    assert r1.decode(ids).startswith("<|begin|><|User|>Is </think> a <|end|>?\n\nWork it out")
    assert [token for token in ids if token >= 400] == [401, 402, 403, 404]


@pytest.mark.parametrize(
    ("model", "response", "needs_think_end", "expected"),
    [
        ("r1", "1</think>2", "auto", "2"),
        ("r1", "1", "auto", ""),
        ("r1", "1", "off", "1"),
        ("r1", "1</think>2<think>3", "auto", ""),
        ("optional_thought", "1", "auto", "1"),
        ("optional_thought", "1", "on", ""),
        ("optional_thought", "<think>1", "auto", ""),
        ("optional_thought", "<think>1", "off", "<think>1"),
        ("optional_thought", "<think>1</think>2", "auto", "2"),
        ("closed_thought", "1", "auto", "1"),
        ("chat", "1", "auto", "1"),
        ("chat", "<think>1", "auto", ""),
    ],
)
def test_think_end_is_required_only_after_an_opened_thought(request, model, response, needs_think_end, expected):
    tokenizer = request.getfixturevalue(model)
    prompt = build_solving_prompt(tokenizer, [{"role": "user", "content": "What does <think> mean?"}])
    ids = tokenizer.encode_template(response, is_prompt_start=False)
    stopped = tiny.make_rollout([*ids, tokenizer.stop_ids[0]], prompt_ids=prompt.ids)
    truncated = tiny.make_rollout(ids, prompt_ids=prompt.ids, truncated=True)
    for rollout in (stopped, truncated):
        assert get_answer_text(tokenizer, rollout, needs_think_end) == expected


def test_rlvr_grades_a_timeout_as_wrong_and_continues(request, capsys):
    tokenizer = request.getfixturevalue("optional_thought")
    problem = Problem(build_solving_prompt(tokenizer, MESSAGES), Question(MESSAGES, ["3", "0.5"]), document=0)
    sampling_params = SamplingParams(64, 64, frozenset(tokenizer.stop_ids))
    task = QuestionTask(Config(), tokenizer, sampling_params, [problem], [], MathGrader(1))

    def grade_response(text):
        rollout = tiny.make_rollout(tokenizer.encode(text), prompt_ids=problem.prompt.ids, truncated=True)
        return task.grade_rollout(problem, rollout)

    assert grade_response("So \\boxed{9^{9^{9^{9}}}}") == Grade(None, 0.0)
    assert "task.grading_seconds" in capsys.readouterr().err
    assert grade_response("So \\boxed{\\frac{1}{2}}.") == Grade(b"\\frac{1}{2}", reward=1.0, accuracy=1.0)
    assert grade_response("No idea") == Grade(None, 0.0)


def test_rlvr_learns_an_answer(tmp_path, capsys):
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    config = rpt_jax.load_config("rlvr")
    config.model.name = str(tiny.write_model(model_directory, tiny.write_chatml_tokenizer, scale=0.05))
    rows = [{"problem": f"\\boxed {n} - {n} + 7", "answer": 7} for n in range(10, 50)]
    overlong_row = {"problem": "7 " * 99, "answer": 7}
    config.data.update(path=write_rows(tmp_path / "rows.jsonl", [*rows, overlong_row]), heldout_documents=16)
    config.task.max_context = 64
    config.eval.max_tokens = 0
    config.optim.learning_rate = 0.02
    config.rollout.update(group_size=16, max_tokens=3, slots=16)
    config.train.update(steps=20, positions_per_step=4)
    rpt_jax.train(config, tmp_path / "run")
    before, after = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/eval/*.json")))
    assert before["reasoning"]["all"]["accuracy"] < 0.2 < 0.7 < after["reasoning"]["all"]["accuracy"]
    assert "Left out: 1 longer" in capsys.readouterr().out
    assert main(["eval", f"--config={tmp_path}/run/config.json"]) == 0


def compute_length_reward(prediction, answers, thought, context):
    assert answers == [b"7"] and context.startswith("What is")
    return {"reward": 2.0, "length": len(thought)}


def test_rlvr_trains_on_reward_hook_and_evaluates_with_grader(chat_directory, tmp_path):
    rows = [{"problem": f"What is \\boxed {n} - {n} + 7", "answer": 7} for n in range(10, 20)]
    config = rpt_jax.load_config("rlvr")
    config.model.name = str(chat_directory)
    config.data.update(path=write_rows(tmp_path / "rows.jsonl", rows), heldout_documents=2)
    config.task.update(reward=f"{__name__}:compute_length_reward", max_context=64)
    config.eval.max_tokens = 0
    config.rollout.update(group_size=16, max_tokens=3, slots=16)
    config.train.update(steps=1, positions_per_step=4)
    [metrics] = rpt_jax.train(config, tmp_path / "run")
    assert metrics["reward"] == 2 and metrics["reward_length"] > 0
    assert metrics["verifier_accuracy"] < 1
    evaluation = json.loads((tmp_path / "run/eval/step_000001.json").read_text())
    assert evaluation["mean_reward"] == evaluation["reasoning"]["all"]["accuracy"]


def test_direct_mode_equals_transformers(config, chat_directory, tmp_path):
    config.zeroshot.update(path=write_rows(tmp_path / "quiz.jsonl", MULTIPLE_CHOICE_ROWS), mode="direct")
    result = rpt_jax.zeroshot(config, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_directory)
    tokenizer = rpt_jax.load_tokenizer(chat_directory)
    is_correct = []
    for row, outcome in zip(
        MULTIPLE_CHOICE_ROWS, tiny.read_lines(next(tmp_path.glob("zeroshot/*.jsonl"))), strict=True
    ):
        lines = [f"{letter}. {option}" for letter, option in zip("ABCD", row["options"], strict=False)]
        prompt_ids = tokenizer.encode("\n".join([row["question"], *lines, "Answer:"]))
        expected = []
        for letter_ids in (tokenizer.encode(f" {line[0]}") for line in lines):
            logits = model(torch.tensor([prompt_ids + letter_ids])).logits[0, len(prompt_ids) - 1 : -1]
            logprobs = logits[:, : tokenizer.vocab_size].log_softmax(-1)  # Excludes the vocabulary's padding.
            expected.append(logprobs[range(len(letter_ids)), letter_ids].sum().item())
        assert outcome["logprobs"] == pytest.approx(expected, abs=1e-4)
        is_correct.append("ABCD"[expected.index(max(expected))] == row["answer"])
    assert result["overall"]["accuracy"] == sum(is_correct) / 10
    assert result["categories"]["b"]["accuracy"] == sum(is_correct[1::2]) / 5


def test_reasoning_mode_resumes_from_truncated_results_file(config, tmp_path, monkeypatch):
    config.zeroshot.update(
        path=write_rows(tmp_path / "quiz.jsonl", MULTIPLE_CHOICE_ROWS), max_tokens=4, max_questions=9
    )
    result = rpt_jax.zeroshot(config, tmp_path)
    [path] = tmp_path.glob("zeroshot/*.jsonl")
    assert result["overall"]["count"] == 9
    assert result["overall"]["unparsed"] == 1
    assert result["overall"]["truncated"] > 0.5
    expected_text = path.read_text()
    path.write_text("".join(expected_text.splitlines(keepends=True)[:6]) + '{"letter": nu')
    answered_questions = []
    original_answer = multiple_choice.answer_after_reasoning

    def record_and_answer(tokenizer, engine, needs_think_end, questions, *args):
        answered_questions.extend(questions)
        return original_answer(tokenizer, engine, needs_think_end, questions, *args)

    monkeypatch.setattr(multiple_choice, "answer_after_reasoning", record_and_answer)
    assert main(["zeroshot", *tiny.format_flags(config), f"--workdir={tmp_path}"]) == 0
    assert path.read_text() == expected_text
    assert len(answered_questions) == 3
