"""The rules in CONTRIBUTING.md that the import linter can't hold."""

import ast
from collections import Counter

import pytest

from samestep._compat import probe
from samestep._integrations.registry import INTEGRATIONS
from tests.harness import ROOT

SOURCE = ROOT / "src" / "samestep"
MODULES = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
NODES = [(path, node) for path, tree in MODULES.items() for node in ast.walk(tree)]
NAMESAKES = {"source._iterator", "logger._version"}  # ours and Lightning's


def test_there_are_at_most_twelve_packages():
    assert len(list(SOURCE.glob("*/__init__.py"))) <= 12


def test_no_class_name_is_used_twice():
    names = Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def is_private_to_torch(node):
    known = {name for names in probe.PRIVATE_NAMES.values() for name in names.split() if name.startswith("_")}
    if isinstance(node, ast.ImportFrom | ast.Import):
        paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        return any(path.startswith("torch.") and "._" in path for path in paths)
    if not isinstance(node, ast.Attribute) or not node.attr.startswith("_") or node.attr == "__version__":
        return False
    text = ast.unparse(node)
    is_ours = text == f"self.{node.attr}" or text in NAMESAKES
    return text.startswith(("torch.", "dist.", "nn.")) or (node.attr in known and not is_ours)


def test_torchs_private_names_are_used_in_compat_alone():
    users = {path.parts[0]: f"{path}:{node.lineno}" for path, node in NODES if is_private_to_torch(node)}
    assert users.keys() == {"_compat"}, users


@pytest.mark.parametrize("integration", INTEGRATIONS, ids=lambda integration: integration.module)
def test_an_integration_has_the_functions_that_its_entry_names(integration):
    tree = ast.parse((SOURCE / "_integrations" / f"{integration.module}.py").read_text())
    named = {*integration.in_workers.values(), *integration.in_spares.values(), *integration.in_plain_runs.values()}
    assert named <= {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
