"""The direction of imports, the files that the manual names, and that every option is read."""

import ast
import functools
import graphlib
import re
from pathlib import Path

from rpt_jax.config.options import OPTIONS

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT / "rpt_jax").with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "rpt_jax").rglob("*.py")
    if path.name != "__init__.py"
}
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def list_imports(module):
    imports = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "rpt_jax":
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            imports |= {name.removeprefix("rpt_jax.") for name in names} & MODULES.keys()
    return imports


def test_imports_follow_the_table_in_the_manual_and_have_no_cycle():
    cells = re.findall(r"^\| (`.*?) \|", ARCHITECTURE, re.MULTILINE)
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)/?`", cell)}
    assert set(rows) == {module.split(".")[0] for module in MODULES}
    for module in MODULES:
        package = module.split(".")[0]
        for imported in {name.split(".")[0] for name in list_imports(module)} - {package}:
            assert rows[imported] < rows[package] or rows[imported] == 0, f"{module} imports {imported}"
    graphlib.TopologicalSorter({module: list_imports(module) for module in MODULES}).prepare()


def test_files_named_in_the_architecture_page_exist():
    names = re.findall(r"`([\w/]+\.py)`", ARCHITECTURE)
    assert len(names) > 20
    assert [name for name in names if not ((ROOT / name).exists() or (ROOT / "rpt_jax" / name).exists())] == []


def test_no_module_tests_the_type_of_a_task_or_prints():
    for module, tree in MODULES.items():
        code = ast.unparse(tree)
        assert not re.search(r"isinstance\([^)]*Task\b", code), module
        has_print = any(isinstance(node, ast.Name) and node.id == "print" for node in ast.walk(tree))
        assert module in ("logs", "main", "config_reference", "grading.math_grader") or not has_print, module


@functools.cache
def list_attributes(module):
    """Returns the module's code, and the receiver and name of each attribute access in it."""
    nodes = [node for node in ast.walk(MODULES[module]) if isinstance(node, ast.Attribute)]
    return ast.unparse(MODULES[module]), [(ast.unparse(node.value), node.attr) for node in nodes]


def is_option_read(key):
    """As `section.name`, or as `.name` in a module that takes the section by its class or binds it to a variable."""
    section, _, name = key.rpartition(".")
    modules = set(MODULES) - {"config.validation", "config.unused_options"}
    return any(
        receiver.endswith(section) or re.search(rf"\b{section.title()}Config\b|= .*\.{section}(,|\n)", code)
        for code, attributes in map(list_attributes, modules)
        for receiver, attribute in attributes
        if attribute == name
    )


def test_every_option_is_read():
    assert [key for key in OPTIONS if not is_option_read(key)] == []
    assert not is_option_read("train.colour") and not is_option_read("export.every")
