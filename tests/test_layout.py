"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import pkgutil
import re
import subprocess
import sys

import pytest
import source_rules
from models import ROOT

import workbench as wb
from workbench.backends.onnx_conversion import onnx_source
from workbench.core.fingerprint import PACKAGE
from workbench.core.precisions import PRECISIONS

SOURCE = ROOT / "src/workbench"
TREES = {file.relative_to(SOURCE): ast.parse(file.read_text()) for file in sorted(SOURCE.rglob("*.py"))}
ORDER = "core reports workers loaders inputs recipes backends judging workloads comparison shipping diagnosis"
ORDER = [*ORDER.split(), "optimizing", "views", "scenarios", "doctor", "lab", "cli", "__main__", "__init__"]


def modules_named_by(node):
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return re.findall(r"\bworkbench(?:\.\w+)+", node.value) if is_text else []


def upward_imports(part, tree):
    for node in ast.walk(tree):
        for name in (name for name in modules_named_by(node) if name.startswith("workbench.")):
            target = name.split(".")[1]
            if ORDER.index(target) > ORDER.index(part):
                yield name


def test_each_part_imports_only_from_those_above_it():
    found = {str(file): list(upward_imports(file.parts[0].removesuffix(".py"), tree)) for file, tree in TREES.items()}
    assert [file for file, names in found.items() if names] == ["core/late.py"]


@pytest.mark.parametrize(
    "code", ["import workbench.comparison", "from workbench import cli", "load('workbench.comparison.x')"]
)
def test_an_upward_import_is_noticed_in_any_form(code):
    assert list(upward_imports("core", ast.parse(code)))


def test_modules_that_are_named_in_strings_exist():
    strings = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Constant))
    names = [name for node in strings for name in modules_named_by(node)]
    assert all(map(pkgutil.resolve_name, [*names, *onnx_source.imports(wb.load(abs), "int8")]))


def comparisons(*exempt):
    for file, tree in TREES.items():
        if not str(file).startswith(exempt):
            yield from ((f"{file}:{x.lineno}", x) for x in ast.walk(tree) if isinstance(x, ast.Compare))


def texts_in(comparison):
    sides = (x for side in (comparison.left, *comparison.comparators) for x in getattr(side, "elts", [side]))
    return [x.value for x in sides if isinstance(x, ast.Constant) and isinstance(x.value, str)]


def test_only_the_table_and_the_backends_test_a_precisions_name():
    found = comparisons("core/precisions.py", "backends/")
    assert [place for place, node in found if {*PRECISIONS, "as_is"} & {*texts_in(node)}] == []


def test_nothing_branches_on_the_wording_of_a_reason_or_a_note():
    worded = re.compile(r"\b(reason|notes?|remedy|caveat|summary)\b")
    assert [place for place, node in comparisons() if texts_in(node) and worded.search(ast.unparse(node))] == []


def test_the_cache_key_covers_the_whole_package():
    assert PACKAGE.name == "workbench" and (PACKAGE / "backends").is_dir()


def test_a_torch_that_lacks_a_private_name_still_imports_the_workbench():
    code = """import sys, torch
del torch._C._get_fp32_precision_getter, torch._C.parse_ir
for name in ("torch.jit._trace", "torch.jit._serialization", "torch._inductor", "torch.onnx._internal"):
    sys.modules[name] = None
import workbench as wb
wb.compare, wb.explain, wb.build"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_there_is_no_import_cycle():
    assert list(graphlib.TopologicalSorter(source_rules.import_graph()).static_order())


def test_only_one_function_decides_a_status():
    """A tuning's setting starts as unchecked, until a verdict is copied to it."""
    assert source_rules.breaches(source_rules.assigned_statuses, "judging/verdict.py", "reports/tuning.py") == []


def test_nothing_reaches_into_the_private_members_of_another_object():
    assert source_rules.breaches(source_rules.private_accesses, "core/torch_compat.py") == []


def test_no_text_or_list_is_multiplied_by_a_condition():
    assert source_rules.breaches(source_rules.products_with_conditions) == []


def test_nothing_asks_which_kind_a_workload_is():
    assert source_rules.breaches(source_rules.workload_type_tests, "inputs/") == []


def test_all_text_is_read_and_written_with_an_encoding():
    assert source_rules.breaches(source_rules.text_without_encoding) == []


def test_no_public_class_name_is_used_twice():
    names = [node.name for node in source_rules.CLASSES if not node.name.startswith("_")]
    assert [name for name in names if names.count(name) > 1] == []
