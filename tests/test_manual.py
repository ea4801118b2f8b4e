"""The manual's commands, snippets, links and option names."""

import contextlib
import json
import logging
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import rpt_jax
from rpt_jax.batch import Grade
from rpt_jax.config.options import OPTIONS
from rpt_jax.config_reference import format_reference
from rpt_jax.main import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]}


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def find_code_block(page, language, substring):
    """Returns the only code block of `page` that contains `substring`."""
    [block] = [block for block in read_code_blocks(page, language) if substring in block]
    return block


def read_commands(page):
    """Returns the arguments of each `rpt_jax.main` command on `page`, after shell expansion."""
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").replace(".venv/bin/", "").splitlines()
    command_lines = [line for line in lines if re.match(r'[A-Z]+="|\$RPT|python -m rpt_jax.main', line)]
    script = "\n".join(['python() { shift 2; printf "%q " "$@"; echo; }', *command_lines])
    return list(map(shlex.split, subprocess.check_output(["bash", "-c", script], text=True).splitlines()))


def read_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_config_page_matches_the_generated_reference():
    assert PAGES["config"].read_text() == format_reference()


@pytest.mark.parametrize("page", PAGES)
def test_option_names_exist(page):
    sections = "|".join({key.partition(".")[0] for key in OPTIONS})
    keys = set(re.findall(rf"(?:`|--config\.)((?:{sections})\.\w+)[`=]", PAGES[page].read_text()))
    assert {key for key in keys if not key.endswith((".json", ".jsonl", ".model"))} <= set(OPTIONS)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_source_paths_exist(page):
    text = PAGES[page].read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in read_anchors(target), f"{name}#{anchor}"
    for name in re.findall(r"\b(?:rpt_jax|benchmarks|examples|launch|tests)/[\w/]+\.(?:py|sh)\b", text):
        assert (ROOT / name).exists(), name


@pytest.mark.parametrize("page", ["automaton", "devices", "models", "reproducing", "results", "scaling"])
def test_large_run_commands_have_valid_flags_and_plans_run(page, monkeypatch):
    for name in {*COMMANDS, "evaluate"} - {"plan", "eval"}:
        monkeypatch.setattr(rpt_jax, name, lambda *_, **__: {"parts": {}}, raising=False)
    commands = [arguments for arguments in read_commands(page) if "config.json" not in " ".join(arguments)]
    assert commands
    for arguments in commands:
        if "--config.cluster.process_id=" not in arguments:  # Its value is a shell variable that each host sets.
            assert main(arguments) == 0, arguments


@pytest.fixture(scope="module")
def working_directory(chat_directory, tmp_path_factory):
    """A directory with the input files and the run that the manual's commands name."""
    directory = tmp_path_factory.mktemp("manual")
    (directory / "notes").mkdir()
    for index, text in enumerate(tiny.TEXTS[:24]):
        (directory / f"notes/{index}.md").write_text(text)
    (directory / "my.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.TEXTS[:24]))
    rpt_jax.train(tiny.make_config(chat_directory), directory / "runs/quickstart")
    return directory


@pytest.mark.parametrize(
    ("page", "expected_path"),
    [("README", "runs/mine/export/hf"), ("data", "notes"), ("price", "runs/quickstart/price.json")],
)
def test_small_run_commands_succeed(page, expected_path, working_directory, config):
    tiny_run_flags = [flag for flag in tiny.format_flags(config)[1:] if ".data." not in flag]
    [arguments] = read_commands(page)
    with contextlib.chdir(working_directory):
        assert main(arguments + tiny_run_flags) == 0
    assert (working_directory / expected_path).exists()


def test_sweep_page_ends_in_a_table_and_its_later_commands_run(working_directory, config, capsys):
    for name, texts in {"code": tiny.TEXTS[:8], "web": tiny.TEXTS[8:16], "news": tiny.TEXTS[40:42]}.items():
        (working_directory / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (working_directory / "rewards.py").write_text(find_code_block("experiments", "python", "get_config"))
    sweep, compare, evaluate, generate = read_commands("experiments")
    options = {"model.name": config.model.name, "data.heldout_documents": 4, "eval.positions": 8, "train.steps": 1}
    with contextlib.chdir(working_directory):
        assert (
            main([*sweep, *(f"--config.{key}={value}" for key, value in options.items()), "--config.sweep.seeds=0,1"])
            == 0
        )
        assert main([argument for argument in compare if argument != "runs/another"]) == 0
        assert main([*evaluate, "--step=0"]) == main(generate) == 0
        exec(find_code_block("experiments", "python", "generate_prediction"), {})
    table = (working_directory / "paper/tables/compare.tex").read_text()
    assert "expected\\_accuracy & leave\\_one\\_out & web.jsonl & 2 & 1 &" in table


def test_export_snippets_load_the_trained_model(working_directory, chat):
    namespace = {}
    with contextlib.chdir(working_directory):
        for substring in ("AutoModelForCausalLM", "PyTreeCheckpointer", "load_model"):
            exec(find_code_block("runs", "python", substring), namespace)
    model, tokenizer = namespace["model"], namespace["tokenizer"]
    np.testing.assert_array_equal(namespace["params"]["norm"]["weight"], model.model.norm.weight.detach())
    messages = [{"role": "user", "content": "Go on"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == chat.encode_chat(messages)
    assert model.generate(torch.tensor([ids]), min_new_tokens=3, max_new_tokens=3).shape == (1, len(ids) + 3)
    model_card = (working_directory / "runs/quickstart/export/hf/README.md").read_text()
    assert "after step 3 of [Reinforcement" in model_card
    assert "chat0" not in model_card and "base_model" not in model_card


def test_logging_snippet_silences_progress_and_redirects_warnings(monkeypatch, request, caplog, capsys):
    logger = logging.getLogger("rpt_jax")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    request.addfinalizer(lambda level=logger.level: logger.setLevel(level))
    exec(find_code_block("runs", "python", "getLogger"), {})
    logger.getChild("training").info("progress")
    logger.getChild("training").warning("problem")
    assert caplog.messages == ["problem"]
    assert "Warning: problem" not in capsys.readouterr().err


def test_reward_and_template_snippets_configure_the_task(config, tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(find_code_block("extending", "python", "def forgiving"))
    (tmp_path / "candidates.txt").write_text(find_code_block("extending", "text", "{context}"))
    monkeypatch.syspath_prepend(tmp_path)
    config.task.update(reward="my_rewards:forgiving", template=str(tmp_path / "candidates.txt"), protocol="boxed")
    task = tiny.make_trainer(config)[0].task
    grades = [task.reward_hook.apply_reward(Grade(prediction), [b" a"]) for prediction in (b" a", b"a", b"b", None)]
    assert [grade.reward for grade in grades] == [1, 0.5, 0, 0]
    assert "List three tokens" in task.tokenizer.decode(task.sample_problems(1)[0].prompt.ids)
