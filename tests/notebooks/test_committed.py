"""The notebooks are committed as run, and the runner keeps them so. `.ci/run` reruns them."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

from notebooks.__main__ import rerun

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_holds_a_whole_run_at_the_cpu_size(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    shown = [output.get("data", {}) for output in outputs]
    words = "".join(output.get("text", "") for output in outputs)
    words += "".join(data.get("text/markdown", "") + data.get("text/plain", "") for data in shown)

    assert cells[0].source.startswith('SIZE = "cpu"')
    assert words.startswith("Size 'cpu'")
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(
        output.output_type == "error" or output.get("name") == "stderr" for output in outputs
    )
    assert any("image/png" in data for data in shown)
    assert re.search(r"\*\*(Held|Did not hold) at this size", words)
    assert not re.search(r"(?<![\w/])/\w+/\w|[A-Z]:\\\w|site-packages| at 0x", words)
    assert path.stat().st_size < 500_000


def test_the_manual_lists_them_all():
    listed = re.findall(
        r"`(\d-[\w-]+\.ipynb)`", (ROOT / "docs" / "notebooks.md").read_text("utf-8")
    )
    assert listed == [path.name for path in NOTEBOOKS] != []


def written(path, *sources):
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path
    )
    return path


@pytest.mark.exhaustive
def test_a_rerun_takes_the_size_and_shows_warnings_without_keeping_them(tmp_path, capsys):
    code = "import sys; print(SIZE); print('careful', file=sys.stderr)"
    source = written(tmp_path / "source.ipynb", 'SIZE = "cpu"', code)
    rerun(source, tmp_path / "new" / "target.ipynb", "short")
    outputs = nbformat.read(tmp_path / "new" / "target.ipynb", 4).cells[1].outputs
    assert [output.text for output in outputs] == ["short\n"]
    assert "careful" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_rerun_leaves_the_file_alone(tmp_path):
    path = written(tmp_path / "broken.ipynb", "print(1)", "1 / 0")
    before = path.read_bytes()
    with pytest.raises(CellExecutionError, match="ZeroDivisionError"):
        rerun(path, path, None)
    assert path.read_bytes() == before
