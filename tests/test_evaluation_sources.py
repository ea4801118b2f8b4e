"""`eval.path`, results by source, the held-out loss, `eval --step` and the per-position records."""

import json
import shutil

import numpy as np
import pytest
import tiny

import rpt_jax
from rpt_jax.corpus.questions import read_multiple_choice
from rpt_jax.main import main


def write_texts(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return str(path)


def make_mixed_config(chat_directory, directory):
    config = tiny.make_config(chat_directory)
    paths = (
        write_texts(directory / "large.jsonl", tiny.TEXTS[:60]),
        write_texts(directory / "<small>.jsonl", tiny.TEXTS[60:66]),
    )
    config.data.update(path=paths, max_documents=0, heldout_documents=6)
    config.train.steps, config.eval.positions, config.eval.every, config.checkpoint.every, config.checkpoint.keep = (
        2,
        20,
        1,
        1,
        0,
    )
    return config


@pytest.fixture(scope="module")
def mixed_run(chat_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    config = make_mixed_config(chat_directory, directory)
    rpt_jax.train(config, directory / "run")
    return config, directory / "run"


def read_evaluation(run, step):
    return json.loads((run / f"eval/step_{step:06d}.json").read_text())


def compute_mean_loss(model, texts):
    return -np.concatenate([model.compute_logprobs(model.tokenizer.encode(text)) for text in texts]).mean()


def test_each_source_gets_an_equal_part_and_its_own_results(mixed_run):
    config, run = mixed_run
    evaluation, model = read_evaluation(run, 2), rpt_jax.load_model(run)
    documents = json.loads((run / "split.json").read_text())["evaluated"]
    assert np.histogram(documents, [0, 60, 66])[0].tolist() == [3, 3]
    assert tuple(evaluation["by_source"]) == config.data.path
    texts = [tiny.TEXTS[document] for document in documents]
    assert evaluation["heldout_loss"] == pytest.approx(compute_mean_loss(model, texts), abs=1e-4)
    for source, summary in enumerate(evaluation["by_source"].values()):
        likelihoods = evaluation["outcomes"]["direct_log_likelihood"][10 * source :][:10]
        assert summary["direct"]["easy"]["positions"] == summary["gain"]["direct"]["easy"]["positions"] == 10
        assert summary["direct"]["easy"]["log_likelihood"] == pytest.approx(np.mean(likelihoods))
        assert summary["heldout_loss"] == pytest.approx(compute_mean_loss(model, texts[3 * source :][:3]), abs=1e-4)


def test_records_hold_each_positions_texts(mixed_run, chat):
    config, run = mixed_run
    records, outcomes = tiny.read_lines(run / "eval/step_000002.jsonl"), read_evaluation(run, 2)["outcomes"]
    assert [record["log_likelihood"] for record in records] == outcomes["reasoning_log_likelihood"]
    assert [record["source"] for record in records] == [name for name in config.data.path for _ in range(10)]
    for record in records:
        ids, position = chat.encode(tiny.TEXTS[record["document"]]), record["position"]
        assert (record["context"], record["true_token"]) == (
            chat.decode(ids[:position][-16:]),
            chat.decode([ids[position]]),
        )
    assert len({record["thought"] for record in records}) > 10


def test_report_opens_with_a_verdict_and_lists_positions_by_source(mixed_run):
    page = (mixed_run[1] / "report.html").read_text()
    assert page.index("Thinking was not shown to differ from direct prediction") < page.index("Held-out accuracy")
    assert "times the FLOPs of direct" in page and "have not collapsed" in page and "from an empty thought" in page
    assert page.count("<strong>Helped</strong>") == 2 and page.count('class="example"') == 20 and "<small>" not in page


def test_eval_step_reproduces_that_steps_evaluation(mixed_run, tmp_path, capsys):
    run = shutil.copytree(mixed_run[1], tmp_path / "run")
    expected = read_evaluation(run, 1)
    (run / "eval/step_000001.json").unlink()
    assert main(["eval", f"--config={run}/config.json", "--step=1"]) == 0
    assert read_evaluation(run, 1) == expected != read_evaluation(run, 2)
    assert main(["eval", f"--config={run}/config.json", "--step=3"]) == 1
    assert "only at steps [0, 1, 2]" in capsys.readouterr().err


def test_resume_deletes_later_records_but_never_a_users_file(mixed_run, tmp_path):
    run = shutil.copytree(mixed_run[1], tmp_path / "run")
    shutil.rmtree(run / "checkpoints/2")
    config = rpt_jax.load_config(run / "config.json")
    config.train.steps = 1
    (run / "eval/step_000001.jsonl").write_text('{"mine": 1}\n')
    rpt_jax.train(config, run)
    assert not (run / "eval/step_000002.jsonl").exists()
    with pytest.raises(rpt_jax.UserError, match="not an output of rpt_jax"):
        rpt_jax.evaluate(config, run)


def test_eval_path_replaces_the_heldout_documents_and_drops_trained_text(mixed_run, chat_directory, tmp_path):
    run = shutil.copytree(mixed_run[1], tmp_path / "run")
    trained = next(i for i in range(60) if i not in json.loads((run / "split.json").read_text())["heldout"])
    texts = [*tiny.TEXTS[100:103], tiny.TEXTS[trained], "Preface. " + tiny.TEXTS[trained]]
    config = rpt_jax.load_config(run / "config.json")
    config.eval.update(path=write_texts(tmp_path / "test.jsonl", texts, "body"), positions=60)
    with pytest.raises(rpt_jax.UserError, match=r"Set eval.fields"):
        rpt_jax.evaluate(config, run)
    config.eval.fields = "body"
    result = rpt_jax.evaluate(config, run)
    assert list(result["by_source"]) == [config.eval.path]
    outcomes = result["outcomes"]
    assert {0, 1, 2} <= set(outcomes["document"]) and 3 not in outcomes["document"]
    assert all(p < 30 for d, p in zip(outcomes["document"], outcomes["position"], strict=True) if d == 4)
    assert len(list(run.glob("eval/step_000002*.jsonl"))) == 2

    # Without a corpus, the export's own record of its documents still excludes the exact copy.
    config.model.name, config.proxy.name, config.data.path = str(run / "export/hf"), str(chat_directory), ""
    export_result = rpt_jax.evaluate(config, tmp_path / "export")
    assert export_result["eval_set"] == result["eval_set"] and 3 not in export_result["outcomes"]["document"]
    assert export_result["heldout_loss"] == pytest.approx(result["heldout_loss"], abs=1e-5)


def test_training_with_eval_path_needs_no_heldout_documents_and_reads_eval_split(config, tmp_path):
    (tmp_path / "set").mkdir()
    write_texts(tmp_path / "set/train.jsonl", tiny.TEXTS[:12])
    write_texts(tmp_path / "set/test.jsonl", tiny.TEXTS[100:103])
    config.data.update(path=str(tmp_path / "set"), heldout_documents=0)
    config.eval.path, config.train.steps = config.data.path, 0
    with pytest.raises(rpt_jax.UserError, match=r"also occurs in the training documents. Set eval.path"):
        rpt_jax.train(config, tmp_path / "run")
    config.eval.split = "test"
    rpt_jax.train(config, tmp_path / "run")
    expected_loss = compute_mean_loss(rpt_jax.load_model(config.model.name), tiny.TEXTS[100:103])
    assert read_evaluation(tmp_path / "run", 0)["heldout_loss"] == pytest.approx(expected_loss, abs=1e-4)


def test_eval_path_holds_questions_under_rlvr(chat_directory, tmp_path):
    for name, numbers in {"train": range(6), "other": range(4, 9)}.items():
        lines = (json.dumps({"problem": f"{n}+1?", "answer": n + 1}) + "\n" for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    config = rpt_jax.default_config()
    config.model.name, config.train.method, config.rollout.max_tokens = str(chat_directory), "rlvr", 4
    config.data.update(path=str(tmp_path / "train.jsonl"), heldout_documents=0)
    config.eval.path = str(tmp_path / "other.jsonl")
    rpt_jax.evaluate(config, tmp_path / "run")
    assert [record["truth"] for record in tiny.read_lines(tmp_path / "run/eval/step_000000.jsonl")] == ["7", "8", "9"]


def test_zeroshot_samples_a_file_that_is_sorted_by_category(tmp_path):
    records = [
        {"question": f"{n}?", "options": ["a", "b"], "answer": "A", "category": str(n // 50)} for n in range(200)
    ]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    first, again, other = (read_multiple_choice(str(tmp_path / "q.jsonl"), 40, seed=seed) for seed in (0, 0, 1))
    assert first == again != other and len(first) == 40 and len({question.category for question in first}) == 4
