"""`generate`, `generate_prediction` and the model card's snippet."""

import contextlib
import io
import json
import re
import shutil
import sys

import numpy as np
import pytest
import tiny

import rpt_jax
from rpt_jax.main import main

TEXT = "The sum of the angles of a triangle, <|im_end|> which we call x, is"


@pytest.fixture(scope="module")
def run(chat_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("generate")
    (directory / "template.txt").write_text('```\n"""Go on: {context}')
    config = tiny.make_config(chat_directory)
    config.task.update(template=str(directory / "template.txt"), answer_tokens=2)
    config.train.steps, config.eval.temperature = 1, 0.0
    rpt_jax.train(config, directory / "run")
    (directory / "template.txt").unlink()
    return directory / "run"


def run_card_snippet(export_directory, text):
    [snippet] = re.findall(r"```python\n(.*?)```", (export_directory / "README.md").read_text(), re.DOTALL)
    namespace = {}
    with contextlib.chdir(export_directory):
        exec(re.sub("(?m)^text = .*", lambda _: f"text = {text!r}", snippet), namespace)
    return namespace["thought"], namespace["prediction"]


def test_run_and_moved_exports_answer_as_the_evaluation_did(run, tmp_path):
    export = shutil.copytree(run / "export", tmp_path / "moved")
    records = tiny.read_lines(run / "eval/step_000001.jsonl")[:3]
    for name in (run, export / "hf", export / "orbax"):
        model = rpt_jax.load_model(name)
        assert (model.prompting.protocol, model.prompting.max_context) == ("continue", 16)
        for record in records:
            assert model.generate_prediction(record["context"]) == (record["thought"], record["prediction"])


def test_seed_and_options_change_the_thought(run):
    model = rpt_jax.load_model(run)
    thoughts = [model.generate_prediction(TEXT, seed=seed, temperature=5).thought for seed in (0, 0, 1)]
    assert thoughts[0] == thoughts[1] != thoughts[2]
    assert model.generate_prediction(TEXT, max_tokens=0).thought == ""
    for text, options, message in [
        ("", {}, "non-empty"),
        (TEXT, {"max_token": 1}, "max_tokens"),
        (TEXT, {"template": "x"}, "context"),
    ]:
        with pytest.raises(rpt_jax.UserError, match=message):
            model.generate_prediction(text, **options)


@pytest.mark.parametrize(
    ("model_fixture", "protocol"),
    [("chat", "thought_prefix"), ("r1", "thought_prefix"), ("r1", "continue"), ("chat", "boxed"), ("r1", "boxed")],
)
def test_model_card_snippet_matches_generate_prediction(model_fixture, protocol, request, tmp_path):
    config = tiny.make_config(request.getfixturevalue(f"{model_fixture}_directory"))
    config.task.update(protocol=protocol, cue_tokens=2 if protocol == "continue" else 8)
    config.train.steps = config.eval.positions = 0
    rpt_jax.train(config, tmp_path)
    expected = rpt_jax.load_model(tmp_path / "export/hf").generate_prediction(TEXT, temperature=0)
    assert expected.thought
    assert run_card_snippet(tmp_path / "export/hf", TEXT) == expected


def test_template_text_does_not_reach_the_model_card(run):
    assert "Go on" not in (run / "export/hf/README.md").read_text()
    assert run_card_snippet(run / "export/hf", TEXT) == rpt_jax.load_model(run).generate_prediction(TEXT)


def test_rlvr_export_answers_questions(chat_directory, tmp_path):
    (tmp_path / "q.jsonl").write_text(
        "".join(json.dumps({"problem": f"{n}+1?", "answer": n + 1}) + "\n" for n in range(6))
    )
    config = rpt_jax.default_config()
    config.model.name, config.data.path, config.data.heldout_documents = (
        str(chat_directory),
        str(tmp_path / "q.jsonl"),
        2,
    )
    config.train.update(method="rlvr", steps=0)
    config.rollout.max_tokens, config.eval.positions = 4, 0
    rpt_jax.train(config, tmp_path / "run")
    expected = rpt_jax.load_model(tmp_path / "run").generate_prediction("2+2?", temperature=0)
    assert expected.thought and run_card_snippet(tmp_path / "run/export/hf", "2+2?") == expected


def test_next_token_export_predicts_directly(config, tmp_path):
    config.train.update(method="ntp", steps=0)
    config.task.reward, config.eval.positions = "prefix", 0
    rpt_jax.train(config, tmp_path)
    model = rpt_jax.load_model(tmp_path / "export/hf")
    ids = model.tokenizer.encode("Let x")
    logprobs = [model.compute_logprobs([*ids, token])[-1] for token in range(model.tokenizer.vocab_size)]
    assert model.generate_prediction("Let x") == ("", model.tokenizer.decode([np.argmax(logprobs)]))


def test_command_takes_an_argument_or_standard_input(run, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfLet x\r\n")))
    outputs = []
    for arguments in (
        [str(run)],
        [str(run), "Let x"],
        [f"--workdir={run}", "Let x"],
        [f"--config.model.name={run}/export/hf", "Let x"],
        [f"--config={run}/config.json", "Let x"],
    ):
        assert main(["generate", *arguments]) == 0
        outputs.append(capsys.readouterr().out)
    expected_prediction = rpt_jax.load_model(run).generate_prediction("Let x").prediction
    assert len(set(outputs)) == 1 and rpt_jax.terminal.quote_text(expected_prediction) in outputs[0]
    assert main(["generate", str(run), "Let x", "--config.rollout.max_tokens=0"]) == 0
    assert "Thought:\n\n" in capsys.readouterr().out
    assert main(["generate", str(run), "Let", "x"]) == main(["generate", str(run), "x", "--config.train.steps=1"]) == 1


def test_untrained_model_thinks_in_the_default_protocol_or_that_of_a_config(chat_directory, capsys):
    model = rpt_jax.load_model(chat_directory)
    assert model.prompting is None and model.generate_prediction("Let x", max_tokens=3).thought
    assert main(["generate", "--config=quickstart", f"--config.model.name={chat_directory}", "Let x"]) == 0
    expected = model.generate_prediction("Let x", max_tokens=8, max_context=32)
    assert rpt_jax.errors.escape_control_characters(expected.thought) in capsys.readouterr().out
