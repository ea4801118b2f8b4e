"""The command line."""

import io
import logging
import subprocess
import sys

import pytest
import tiny

import rpt_jax
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.config.loading import list_presets
from rpt_jax.config.validation import freeze_config
from rpt_jax.main import main
from rpt_jax.terminal import quote_text


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--config.train.stpes=3", "--config.train.steps"),
        ("--config.train.steps=many", "train.steps takes a whole number"),
        ("--config.optim.learning_rate=nan", "optim.learning_rate"),
        ("--config.rollout.group_size=1", "rollout.group_size is 1 but must be at least 2"),
        ("--config.rollout.temperature=0", "rollout.temperature"),
        ("--config.task.protocol=box", "boxed, continue"),
        ("--config.task.entropy_threshold=3", "keeps no position"),
        ("--config.task.reward=nowhere:f", "task.reward"),
        ("--config.task.reward=sparse", "conditional_dense"),
        ("--config.task.template=v3", "task.protocol=boxed"),
        ("--config.task.template=v7", "none of v0"),
        ("--config.eval.steps=1;2", "eval.steps"),
        ("--config.train.method=rlvr", "has no effect with train.method=rlvr"),
        ("zeroshot", "zeroshot.path is empty"),
        ("templates", "task.protocol=boxed"),
        ("report", "holds no run"),
        ("scaling", "4 or more"),
        ("--config.data.fields=problem,soluton", "'soluton'"),
        ("--config.data.weights=1,-1", "-1.0 but must be above 0"),
        ("--config.data.path=absent.jsonl", "absent.jsonl"),
        ("--config.data.heldout_documents=0", "eval.positions=0"),
        ("--config.model.name=./absent", "model.name='./absent'"),
        ("--config.proxy.name=/absent", "proxy.name"),
        ("--config.mesh.tensor=3", "mesh.tensor=3"),
        ("--config.rollout.tensor=3", "rollout.tensor=3"),
        ("--config.cluster.processes=2", "cluster.coordinator"),
        ("--config.cluster.process_id=2", "cluster.process_id=2"),
        (f"--workdir={__file__}", "is a file"),
        ("plan", "--hardware"),
        ("--config=quickstar", "'quickstart'"),
        ("--step=3", "only to eval or export"),
        ("trian", "no command 'trian'"),
        ("export", "no checkpoint"),
    ],
)
def test_invalid_arguments_exit_1_with_one_line_error(
    config, tmp_path, capsys, monkeypatch, argument, expected_message
):
    monkeypatch.setattr(CorpusExperiment, "score_corpus", lambda _: pytest.fail("Scoring started."))
    assert main([*tiny.format_flags(config), f"--workdir={tmp_path}/run", argument]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not (tmp_path / "run").exists()


def test_unavailable_hub_model_is_named_in_error(config, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main([*tiny.format_flags(config), "--config.model.name=no-one/no-model"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "model.name='no-one/no-model'" in line


@pytest.mark.parametrize(
    ("body", "expected_key"),
    [("c = rpt_jax.default_config(); c.train.stpes = 1", "stpes"), ("return {'train': {'stpes': 1}}", "train.stpes")],
)
def test_unknown_key_in_config_file_is_named_in_error(tmp_path, body, expected_key):
    (tmp_path / "user_config.py").write_text(f"import rpt_jax\ndef get_config():\n    {body}\n")
    with pytest.raises(rpt_jax.UserError, match=expected_key):
        rpt_jax.load_config(tmp_path / "user_config.py")


def test_commands_accept_stored_config_of_run_in_default_workdir(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(tiny.format_flags(config)) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("step 3/3", " left\n", "predicted", "paired gain", "reasoning, hard"))
    expected_outputs = {"score": "cached index", "eval": "held out, step 3", "export": "Exported step 3"}
    for command, expected_output in expected_outputs.items():
        assert main([command, "--config=runs/quickstart/config.json"]) == 0
        assert expected_output in capsys.readouterr().out


def test_help_does_not_import_jax():
    code = (
        "import sys, rpt_jax.main; print(rpt_jax.main._build_parser().format_help()); assert 'jax' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "quickstart" in output and "--config.train.steps" in output


@pytest.mark.parametrize("name", list_presets())
def test_presets_load_by_name_and_by_path(name):
    by_name = rpt_jax.load_config(name)
    by_path = rpt_jax.load_config(list_presets()[name])
    assert freeze_config(by_name.to_dict()) == freeze_config(by_path.to_dict())


def test_quote_text_escapes_control_characters():
    assert quote_text("a\x1b[2J\n\x9b天") == '"a\\u001b[2J\\n\\u009b天"'


def test_logger_escapes_characters_that_stdout_cannot_encode(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    logging.getLogger("rpt_jax").info("天")
    assert stdout.buffer.getvalue() == b"\\u5929\n"
