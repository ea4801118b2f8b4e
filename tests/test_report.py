"""The HTML report, the `scaling` command and the dashboards."""

import html.parser
import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rpt_jax
from rpt_jax import files
from rpt_jax.config.options import Config
from rpt_jax.main import main
from rpt_jax.reporting.dashboards import Dashboards
from rpt_jax.storage.run_directory import RunDirectory

HTML_INJECTION = "</div><script>alert(1)</script><img src=x onerror=alert(1)>"


def set_evaluation_steps(config):
    config.train.steps = 5
    config.eval.steps = "1, 2,4"
    return config


@pytest.fixture(scope="module")
def finished_run(chat_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    rpt_jax.train(set_evaluation_steps(tiny.make_config(chat_directory)), directory)
    return directory


class PageParser(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_training_writes_a_self_contained_report(finished_run):
    page = PageParser(finished_run / "report.html")
    for expected_text in (
        "Learning curves",
        "paired gain",
        "alpha [95%]",
        "Which tokens are hard",
        "Step 5",
        "optim.clip_norm",
    ):
        assert expected_text in page.text
    sources = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(sources) == 3 and all(source.startswith("data:image/svg+xml") for source in sources)


def test_runs_are_overlaid_and_text_is_escaped(finished_run, tmp_path):
    other_run = shutil.copytree(finished_run, tmp_path / "<b>$\\x$")
    rollout = tiny.read_lines(other_run / "rollouts/step_000001.jsonl")[0]
    rollout |= {"context": HTML_INJECTION, "response": HTML_INJECTION, "prediction": " a\n", "truth": "\u202e<b>"}
    (other_run / "rollouts/step_000001.jsonl").write_text(json.dumps(rollout) + "\n")
    tiny.write_json(other_run / "document.json", {"document": 0, "tokens": [[HTML_INJECTION, None]]})
    with open(other_run / "metrics.jsonl", "a") as file:
        file.write('{"step": 6, "rew')  # A partial line, as written by a run in progress.
    assert main(["report", str(finished_run), str(other_run), f"--output={tmp_path}/both.html"]) == 0
    page = PageParser(tmp_path / "both.html")
    assert page.text.count(HTML_INJECTION) == 3 and page.text.count("paired gain") == 2
    assert "\N{OPEN BOX}a\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}" in page.text and "\\u202e<b>" in page.text
    tags = [tag for tag, _ in page.tags]
    assert not {"script", "b"} & set(tags) and tags.count("img") == 3


@pytest.mark.parametrize("name", ["report.html", "scaling.json", "scaling.svg"])
def test_output_does_not_replace_a_user_file(finished_run, tmp_path, name):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    (workdir / name).write_text('{"unit": "mine"}')
    with pytest.raises(rpt_jax.UserError, match=name):
        (rpt_jax.report if name == "report.html" else rpt_jax.scaling)(workdir)
    assert (workdir / name).read_text() == '{"unit": "mine"}'


def test_report_overwrites_an_empty_file_but_not_other_content(finished_run, tmp_path):
    (tmp_path / "empty").touch()
    with mock.patch("rpt_jax.reporting.page.render_page", return_value="page"):
        assert Path(rpt_jax.report(finished_run, tmp_path / "empty")).read_text() == "page"
    with pytest.raises(rpt_jax.UserError, match="is not a report"):
        rpt_jax.report(finished_run, finished_run / "config.json")


def test_changed_evaluation_config_keeps_the_last_step_and_all_points(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    run = RunDirectory(files.as_path(workdir))
    for step in (6, 7):
        run.log_evaluation(
            run.read_longest_evaluation_series()[0] | {"step": step, "settings": "0" * 32}, rename_existing=True
        )
    Dashboards(run, Config())
    rpt_jax.report(workdir)
    text = PageParser(workdir / "report.html").text
    assert re.search(r"((step \d+){2,})", text)[1] == "step 6step 7" and "Hollow markers" in text
    assert "Hollow markers" not in PageParser(finished_run / "report.html").text
    events = EventAccumulator(str(workdir / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("eval/reasoning.easy")] == [0, 1, 2, 4, 5, 6, 7]
    # The scaling fit uses the longest series.
    assert [result["step"] for result in run.read_longest_evaluation_series()] == [0, 1, 2, 4, 5]


def test_scaling_fits_the_listed_steps(finished_run):
    rpt_jax.scaling(finished_run)
    assert main(["scaling", str(finished_run)]) == 0  # The second call overwrites the output of the first.
    fit = json.loads((finished_run / "scaling.json").read_text())
    assert (fit["steps"], fit["unit"]) == ([1, 2, 4, 5], "FLOPs") and (finished_run / "scaling.svg").stat().st_size


def test_dashboards_show_each_step_once_after_a_resume(finished_run, config, tmp_path, monkeypatch):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(directory / "checkpoints/5")
    config.log.wandb_project = "mine"
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rpt_jax.UserError, match="wandb is not installed"):
        rpt_jax.train(set_evaluation_steps(config), directory)
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(__spec__=True))
    metrics = rpt_jax.train(config, directory)

    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    expected_rewards = [(record["step"], record["reward"]) for record in metrics]
    assert [(event.step, event.value) for event in events.Scalars("reward")] == expected_rewards
    assert [event.step for event in events.Scalars("eval/direct.easy")] == [0, 1, 2, 4, 5]
    logged_records = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert wandb.init.call_args.kwargs["project"] == "mine"
    assert [record for record in logged_records if "reward" in record] == metrics
