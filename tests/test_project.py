"""The package is the notebooks' export, and the README is true."""

import filecmp
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "nbs").rglob("*.ipynb"))


def run(*command, cwd=ROOT):
    done = subprocess.run(
        [Path(sys.executable).with_name(command[0]), *command[1:]], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_package_is_a_fresh_export_of_clean_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for init in (ROOT / "winordx").rglob("__init__.py"):  # the only files written by hand
        (tmp_path / init.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(init, tmp_path / init.relative_to(ROOT))
    run("nbdev-clean", cwd=tmp_path)
    run("nbdev-export", cwd=tmp_path)

    ours, fresh = (
        {p.relative_to(root) for pattern in ("winordx/**/*.py", "nbs/**/*.ipynb") for p in root.glob(pattern)}
        for root in (ROOT, tmp_path)
    )
    assert ours == fresh
    assert not [path for path in ours if not filecmp.cmp(ROOT / path, tmp_path / path, shallow=False)], (
        "run make export"
    )


def test_no_class_name_stands_twice():
    sources = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "winordx").rglob("*.py"))
    counts = Counter(re.findall(r"^class _?(\w+)", sources, re.MULTILINE))
    assert "Contributions" in counts
    assert not [name for name, count in counts.items() if count > 1]


def test_the_sidebar_lists_every_folder_once():
    listed = re.findall(r"(\w+)/\*\.ipynb", (ROOT / "_quarto.yml").read_text())
    assert len(listed) == len(set(listed))
    assert {path.parent.name for path in NOTEBOOKS} - {"nbs"} <= set(listed)


def test_the_readme_example_runs_and_its_links_lead_somewhere(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["exp"].meta["engine"] == "resume" and "Episodes" in Path("report.html").read_text(encoding="utf-8")
    assert "score" in capsys.readouterr().out
    assert not [link for link in re.findall(r"\]\(([^)#]+)", readme) if not (ROOT / link).exists()]
    for notebook in NOTEBOOKS:
        links = re.findall(r"\]\(([\w./]+\.ipynb)", notebook.read_text(encoding="utf-8"))
        assert all((notebook.parent / link).exists() for link in links), notebook.name
