"""The notebooks run, and are committed with what they show. They assert their own claims."""

import json
import re

import pytest

from tests.examples.notebooks import NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
MACHINE_PATH = re.compile(r"/(tmp|work|root|home|Users|var/folders)\b|site-packages")


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def check_outputs(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell["outputs"]]
    assert [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert not MACHINE_PATH.search("".join(text))


@pytest.mark.examples
@each_notebook
def test_it_runs_without_a_warning_and_leaves_no_files(path, tmp_path):
    check_outputs(execute(path, tmp_path))
    assert list(tmp_path.iterdir()) == []


@each_notebook
def test_it_is_committed_with_the_outputs_of_one_clean_run(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    check_outputs(notebook)
    cells = code_cells(notebook)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell["metadata"] for cell in cells)
    assert not any(MACHINE_PATH.search("".join(cell["source"])) for cell in notebook["cells"])


@each_notebook
def test_its_links_lead_somewhere(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    targets = re.findall(r"\]\((?!\w+://)([^)#\s]+)", prose)
    assert targets and [target for target in targets if not (path.parent / target).exists()] == []
