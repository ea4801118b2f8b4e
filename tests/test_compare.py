"""`compare`: its grouping, pairing, intervals and output formats."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import rpt_jax
from rpt_jax.main import main
from rpt_jax.reporting.table_formats import format_latex

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from comparison import measure_detection_rate
from synthetic_runs import SCENARIOS, write_run

DOCUMENTS = np.arange(400) // 4
HOSTILE_TEXT = "=1+1|<b>*a*</b> [x](http://y) \\input{z} 50% $_&amp;\n\N{CJK UNIFIED IDEOGRAPH-4E2D}"


def write_seeds(directory, options, accuracies, seeds=(0, 1, 2), documents=DOCUMENTS, **fields):
    """A run is right at the fraction of positions that its entry of `accuracies` gives, and at a fifth in step 0."""
    ranks = np.random.default_rng(0).permutation(len(documents)) / len(documents)
    return [
        write_run(
            directory / str(seed),
            options | {"seed": seed},
            documents,
            {0: 1.0 * (ranks < 0.2), 3: 1.0 * (ranks < accuracy)},
            **fields,
        )
        for seed, accuracy in zip(seeds, accuracies, strict=True)
    ]


def edit_outcomes(run, edit):
    for path in run.glob("eval/*.json"):
        evaluation = json.loads(path.read_text())
        path.write_text(json.dumps(evaluation | {"outcomes": edit(evaluation["outcomes"])}))


def test_rows_follow_the_given_order_and_differ_from_the_first(tmp_path):
    base = write_seeds(tmp_path / "base", {"log.rollouts": 1}, [0.30, 0.31, 0.32])
    better = write_seeds(tmp_path / "better", {"task.reward": "dense"}, [0.50, 0.52, 0.51])
    unstable = write_seeds(tmp_path / "unstable", {"optim.learning_rate": 1.0}, [0.32, 0.82], seeds=(7, 8))
    assert (
        main(
            [
                "compare",
                *map(str, [base[1], *better, base[0], *unstable, base[2]]),
                f"--output-directory={tmp_path}/out",
            ]
        )
        == 0
    )
    result = json.loads((tmp_path / "out/compare.json").read_text())
    assert result["differing_keys"] == ["task.reward", "optim.learning_rate"]
    assert [row["seeds"] for row in result["rows"]] == [[0, 1, 2], [0, 1, 2], [7, 8]]
    first, second, third = (row["difference"]["reasoning"]["easy"] for row in result["rows"])
    assert first == {"value": 0, "low": 0, "high": 0}
    assert second["value"] == pytest.approx(0.2) and 0.1 < second["low"] < 0.17
    assert third["value"] == pytest.approx(0.26) and third["low"] < 0  # Each seed alone would show a gain.
    assert [(point["step"], point["training_flops"]) for point in result["rows"][0]["curve"]] == [(0, 0), (3, 3e9)]
    for stem in ("accuracy_by_step", "accuracy_by_flops"):
        assert (tmp_path / f"out/{stem}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"out/{stem}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("seed_counts", [(2, 2), (3, 3), (5, 5), (2, 4)], ids=str)
def test_false_positive_rate_is_at_most_seven_percent(seed_counts, scenario):
    assert measure_detection_rate(np.random.default_rng(1), 500, seed_counts, 60, *SCENARIOS[scenario]) <= 0.07


def test_true_difference_is_usually_found_with_three_seeds():
    assert measure_detection_rate(np.random.default_rng(1), 100, (3, 3), 200, 0.05, 0.3, 0.7) > 0.8


@pytest.mark.parametrize(
    ("options", "expected_cause"), [({"data.split_seed": 5}, "data.split_seed is 0 and 5"), ({}, "their options agree")]
)
def test_runs_with_other_positions_are_refused_with_the_cause(options, expected_cause, tmp_path):
    runs = write_seeds(tmp_path / "a", {}, [0.3], [0]) + write_seeds(tmp_path / "b", options, [0.3], [1], DOCUMENTS + 1)
    with pytest.raises(rpt_jax.UserError, match=expected_cause):
        rpt_jax.compare(runs, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_same_offsets_in_another_corpus_are_refused(tmp_path):
    runs = write_seeds(tmp_path, {}, [0.3, 0.3], [0, 1])
    (runs[1] / "config.json").write_text((runs[1] / "config.json").read_text().replace('"corpus"', '"other"'))
    with pytest.raises(rpt_jax.UserError, match=r"the content of data.path differs"):
        rpt_jax.compare(runs, tmp_path / "out")


def test_positions_of_eval_path_that_any_run_trained_on_are_dropped_from_all(tmp_path):
    fields = {"eval_set": "same", "by_source": {"even": {}, "odd": {}}}
    runs = [
        write_seeds(tmp_path / name, {"data.weights": weight}, [0.3], [0], **fields)[0]
        for name, weight in [("a", 1), ("b", 2)]
    ]
    edit_outcomes(runs[0], lambda outcomes: {name: column[8:] for name, column in outcomes.items()})
    edit_outcomes(runs[1], lambda outcomes: {name: column[:-4] for name, column in outcomes.items()})
    result = rpt_jax.compare(runs, tmp_path / "out")
    assert result["positions"] == 388 and "one seed" in (tmp_path / "out/compare.md").read_text()
    assert [s["difference"]["reasoning"]["easy"]["value"] for s in result["rows"][1]["by_source"].values()] == [0, 0]


def test_unfinished_seed_lowers_the_step_and_repeated_seed_is_refused(tmp_path, capsys):
    runs = write_seeds(tmp_path, {}, [0.3, 0.3, 0.3])
    with pytest.raises(rpt_jax.UserError, match="same config and seed=0"):
        rpt_jax.compare([*runs, runs[0]], tmp_path / "out")
    (runs[2] / "eval/step_000003.json").unlink()
    assert rpt_jax.compare(runs, tmp_path / "out")["rows"][0]["step"] == 0
    assert "compared at step 0 of 3" in capsys.readouterr().err


def test_cell_text_stays_text_in_each_format(tmp_path):
    runs = [
        write_seeds(tmp_path / str(i), {"task.template": t}, [0.3], [0])[0]
        for i, t in enumerate([HOSTILE_TEXT, "$\\x$"])
    ]
    rpt_jax.compare(runs, tmp_path / "out")
    with open(tmp_path / "out/compare.csv", newline="") as file:
        assert next(csv.DictReader(file))["task.template"] == "'" + HOSTILE_TEXT
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "out/compare.md").read_text())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert HOSTILE_TEXT.replace("\n", "\\n") in ["".join(child.content for child in children) for children in cells]
    assert (
        r"\textbackslash{}input\{z\} 50\% \$\_\&amp;\textbackslash{}n\textless{}U+4E2D"
        in (tmp_path / "out/compare.tex").read_text()
    )
    assert "\n{[}a-{}-b] & $-$1.0 {[}$-$2.0, 1e-06] \\\\\n" in format_latex(
        [[["", ""], ["[a--b]", "-1.0 [-2.0, 1e-06]"]]], 1, ""
    )


def test_only_an_earlier_comparison_is_replaced(tmp_path):
    runs = write_seeds(tmp_path / "runs", {}, [0.3], [0])
    assert rpt_jax.compare(runs, tmp_path / "out") == rpt_jax.compare(runs, tmp_path / "out")
    (tmp_path / "compare.tex").write_text("mine")
    with pytest.raises(rpt_jax.UserError, match=r"compare.tex is not an output"):
        rpt_jax.compare(runs, tmp_path)
