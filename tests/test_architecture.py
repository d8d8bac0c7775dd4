"""The package reads in order: each module rests only on earlier ones, and only on what they make public."""

import ast
import graphlib
import json
import re
import subprocess
import sys
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def code_cells(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def exported_by(notebook):
    match = re.search(r"^#\| ?default_exp (\S+)", "\n".join(code_cells(notebook)), re.MULTILINE)
    return match and f"winordx.{match[1]}"


FILES = {module_name(path): path for path in sorted((ROOT / "winordx").rglob("*.py")) if path.stem != "_modidx"}
NOTEBOOKS = [path for path in sorted((ROOT / "nbs").rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
SOURCES = {module: notebook for notebook in NOTEBOOKS if (module := exported_by(notebook))}  # in reading order


class Import(NamedTuple):
    module: str
    name: str  # taken from the module, or "" for the module itself
    function: str  # that the statement stands in, or ""


def find_imports(node, package, function=""):
    """Every import under `node`, with those inside functions and under `TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        return [Import(alias.name, "", function) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        source = resolve_name("." * node.level + (node.module or ""), package)
        return [
            Import(f"{source}.{alias.name}", "", function)
            if f"{source}.{alias.name}" in FILES
            else Import(source, alias.name, function)
            for alias in node.names
        ]
    if isinstance(node, ast.FunctionDef):
        function = function or node.name
    return [entry for child in ast.iter_child_nodes(node) for entry in find_imports(child, package, function)]


@cache
def tree_of(module):
    return ast.parse(FILES[module].read_text(encoding="utf-8"))


@cache
def imports_of(module):
    return find_imports(tree_of(module), module_name(FILES[module].with_name("__init__.py")))


def needs(module):
    """The package's modules that `module` imports. A hand-written `__init__.py` stands for those that it imports."""
    needed = set()
    for entry in imports_of(module):
        if entry.module in SOURCES:
            needed.add(entry.module)
        elif entry.module in FILES and entry.module != module:
            needed |= needs(entry.module)
    return needed


def is_private(name):
    """Not so `__len__`, nor a protocol such as `_repr_html_`."""
    return name.startswith("_") and not name.endswith("_")


def private_reads(tree):
    """The private attributes that a module uses on other objects than `self`, and does not itself define."""
    defined = set(NAMED_TUPLE_METHODS)
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()", "type(self)"):
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            owner, name, *_ = node.args
            if isinstance(name, ast.Constant) and ast.unparse(owner) != "self":
                used.add(name.value)
    return sorted(filter(is_private, used - defined))


def require_none(faults):
    assert not faults, "\n" + "\n".join(faults)


def test_the_checks_see_what_they_look_for():
    lazy = ast.parse("def draw():\n    from ..paper.stages import Run\n    from . import series")
    assert find_imports(lazy, "winordx.core") == [
        Import("winordx.paper.stages", "Run", "draw"),
        Import("winordx.core.series", "", "draw"),
    ]
    prying = ast.parse("self._mine = other._mine + other._theirs + getattr(other, '_hidden') + self._inherited")
    assert private_reads(prying) == ["_hidden", "_theirs"]
    assert "winordx.winit.explainer" in needs("winordx")


def test_every_module_comes_from_the_notebook_of_its_name():
    assert set(SOURCES) == {module for module, path in FILES.items() if path.name != "__init__.py"}
    faults = []
    for module, notebook in SOURCES.items():
        path = notebook.relative_to(ROOT).as_posix()
        match = re.fullmatch(r"nbs/\d\d_(\w+)/\d\d_(\w+)\.ipynb", path)
        if not match or module != f"winordx.{match[1]}.{match[2]}":
            faults.append(f"{path} exports {module}")
    require_none(faults)


def test_no_two_notebooks_of_a_folder_share_a_number():
    numbers = [f"{path.parent.name}/{path.name[:2]}" for path in NOTEBOOKS if path.parent.name != "nbs"]
    require_none(sorted({number for number in numbers if numbers.count(number) > 1}))


def test_a_module_imports_only_earlier_ones():
    place = {module: index for index, module in enumerate(SOURCES)}
    pairs = [(module, needed) for module in SOURCES for needed in sorted(needs(module))]
    require_none([f"{module} imports {needed}" for module, needed in pairs if place[needed] >= place[module]])


def test_there_is_no_import_cycle():
    graph = {module: {entry.module for entry in imports_of(module)} - {module} for module in FILES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("winordx.core.checks") < order.index("winordx")


def test_no_module_imports_a_private_name():
    faults = []
    for module in FILES:
        for entry in imports_of(module):
            if any(map(is_private, [*entry.module.split("."), entry.name])):
                faults.append(f"{module} imports {entry.module} {entry.name}")
    require_none(faults)


def test_no_module_uses_the_private_attribute_of_another():
    require_none([f"{module} uses .{name}" for module in FILES for name in private_reads(tree_of(module))])


def test_baselines_and_evaluation_do_not_rest_on_winit():
    judges = [module for module in FILES if module.startswith(("winordx.baselines", "winordx.evaluation"))]
    assert judges
    pairs = [(module, needed) for module in judges for needed in sorted(needs(module))]
    require_none([f"{module} imports {needed}" for module, needed in pairs if needed.startswith("winordx.winit.")])


def test_only_bench_and_reproduce_import_the_experiments():
    importers = {
        f"{module}:{entry.function}"
        for module in FILES
        for entry in imports_of(module)
        if entry.module.startswith("winordx.paper") and not module.startswith("winordx.paper")
    }
    assert importers == {"winordx.cli.commands:bench", "winordx.cli.commands:reproduce"}


@pytest.mark.parametrize("code", ["import winordx", "from winordx.cli import main; main(['--version'])"])
def test_starting_loads_no_heavy_library(code):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"matplotlib.pyplot", "captum", "transformers", "sklearn", "triton", "winordx.paper"}
    assert not loaded & {"mlforecast", "darts", "chronos", "seaborn"}
