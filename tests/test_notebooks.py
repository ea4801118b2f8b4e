"""The notebooks, run outside the checkout, with `RPT_JAX_TINY=1` and a tiny model."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import rpt_jax

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"


@pytest.mark.parametrize(
    ("name", "expected_pattern"),
    [
        ("automaton", r"Step 2: \d+% correct\n  'From \w take"),
        ("hard_tokens", r"reward 1\n(.*\n)*b' banana' +reward 0"),
        ("train", r"reasoning: (\S+) trained, \1 reloaded\ndirect: (\S+) trained, \2 reloaded"),
        ("price", r"next-token training, direct(.*\n)*.*P\*(.*\n)*.*less first row"),
    ],
)
def test_notebook_runs_and_displays_plot(name, expected_pattern, chat_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("RPT_JAX_TINY", "1")
    monkeypatch.setenv("RPT_JAX_MODEL", str(chat_directory))
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", as_version=4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert set(re.findall(r"\brpt_jax\.(\w+)", code)) <= set(rpt_jax.__all__)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert re.search(expected_pattern, "".join(output.get("text", "") for output in outputs))
