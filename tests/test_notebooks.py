"""Every notebook runs. Those that export nothing run in a real kernel, where figures get lost and warnings show."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import winordx as wx

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = [path for path in sorted(NBS.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
EXPORTING = [path for path in NOTEBOOKS if "#| default_exp" in path.read_text(encoding="utf-8")]
FOR_READING = [path for path in NOTEBOOKS if path not in EXPORTING]
FIGURES = [path for path in FOR_READING if path.parent.name == "20_figures"]
TUTORIALS = [path for path in FOR_READING if path.parent.name == "00_tutorials"]
SMALL_SIZES = {
    "04_icu_mortality": {"EPOCHS": 1, "GENERATOR_EPOCHS": 1, "STAYS": 8},
    "12_icu_events": {"EPOCHS": 1, "STAYS": 300},
}
SKIPPED = re.compile(r"^#\| ?(slow|eval: ?false)", re.MULTILINE)


def short(path):
    return f"{path.parent.name}/{path.stem}"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def complaints(cells):
    return [output.text for cell in cells for output in cell.outputs if output.get("name") == "stderr"]


def table_times():
    return {path: path.stat().st_mtime_ns for path in NBS.glob("results/*/*.csv")}


def test_the_notebooks_are_found():
    assert EXPORTING and FIGURES and TUTORIALS


@pytest.mark.parametrize("path", TUTORIALS, ids=short)
def test_a_tutorial_explains_something_in_the_cells_that_are_run(path):
    sources = [cell.source for cell in code_cells(nbformat.read(path, as_version=4))]
    explains = re.compile(r"\.(attribute|explain|evaluate|why|for_text|explain_text|for_items)\(")
    assert not sources or any(explains.search(source) and not SKIPPED.search(source) for source in sources)


@pytest.mark.parametrize("folder", sorted({path.parent.name for path in EXPORTING}))
def test_notebooks_that_export_run(folder):
    """Those of one folder share a process, and so its imports."""
    names = [path.name for path in EXPORTING if path.parent.name == folder]
    if not find_spec("triton"):
        names = [name for name in names if "triton" not in name]
    options = ["--file-re", f"^({'|'.join(names)})$", "--n-workers", "0", "--timing"]
    command = [Path(sys.executable).with_name("nbdev-test"), NBS / folder, *options]
    done = subprocess.run(command, cwd=NBS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Success" in done.stdout and all(name in done.stdout for name in names)


@pytest.mark.parametrize("path", FOR_READING, ids=short)
def test_a_real_kernel_shows_every_stored_figure_and_no_warning(path, real_data):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [cell for cell in code_cells(notebook) if not SKIPPED.search(cell.source)]
    if not notebook.cells:
        return
    for name, size in SMALL_SIZES.get(path.stem, {}).items():
        (cell,) = [cell for cell in notebook.cells if re.search(rf"^{name} = \d+", cell.source, re.MULTILINE)]
        cell.source += f"\n{name} = {size}"
    if any("physionet2012" in cell.source for cell in notebook.cells):
        real_data("physionet2012")
    stored_figures = [len(shown(cell, "image/png")) for cell in notebook.cells]
    tables_before = table_times()

    environment = {name: value for name, value in os.environ.items() if name not in ("MPLBACKEND", "WINORDX_PROFILE")}
    client = NotebookClient(notebook, kernel_name="python3", timeout=900, startup_timeout=300)
    client.execute(cwd=path.parent, env=environment)

    assert complaints(notebook.cells) == []
    assert [len(shown(cell, "image/png")) for cell in notebook.cells] == stored_figures
    assert table_times() == tables_before, "a table was computed, where it should be stored"


@pytest.mark.parametrize("path", FIGURES, ids=short)
def test_a_figure_notebook_has_figures_and_hides_no_part_of_a_table(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert any(shown(cell, "image/png") for cell in cells)
    assert not [cell.source for cell in cells if any(">...</t" in page for page in shown(cell, "text/html"))]


def test_every_cell_that_draws_has_its_figure_stored():
    """The site is built from the stored outputs."""
    draws = re.compile(r"\A(?!#\| ?export).*^\S.* = canvas\(", re.MULTILINE | re.DOTALL)
    cells = [(path, cell) for path in NOTEBOOKS for cell in code_cells(nbformat.read(path, as_version=4))]
    drawing = [(path, cell) for path, cell in cells if draws.match(cell.source) and "def " not in cell.source]
    assert drawing
    assert not [short(path) for path, cell in drawing if not shown(cell, "image/png")]


def test_the_stored_reference_has_every_public_name():
    cells = code_cells(nbformat.read(NBS / "api.ipynb", as_version=4))
    page = "\n".join(text for cell in cells for text in shown(cell, "text/markdown"))
    modules = [wx, wx.baselines, wx.datasets, wx.evaluation, wx.models, wx.ordshap, wx.players]
    names = [name for module in modules for name in module.__all__ if callable(getattr(module, name))]
    assert names and not [name for name in names if not re.search(rf"^#+ .*\b{name}\b", page, re.MULTILINE)]


def test_no_stored_output_holds_a_warning_or_an_error():
    faults = []
    for path in NOTEBOOKS:
        cells = code_cells(nbformat.read(path, as_version=4))
        faults += [f"{short(path)}: {text[:200]}" for text in complaints(cells) if "Warning" in text]
        faults += [short(path) for cell in cells for output in cell.outputs if output.output_type == "error"]
    assert not faults, "\n".join(faults)
