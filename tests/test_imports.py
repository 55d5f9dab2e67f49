"""Imports point one way, as docs/architecture.md says."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "mmopt"
LAYERS = ["rules", "plan", "codegen", "fallback", "engine", "optim", "stack", "population"]
LAYERS += ["graphs", "cli"]


def imports():
    """Module -> those of mmopt's modules that it imports, anywhere in its text."""
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    found = {}
    for name, path in files.items():
        found[name] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                for alias in node.names:
                    choices = f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base
                    found[name].add(next((c for c in choices if c in files), f"{base}.__init__"))
    return found


def test_there_is_no_cycle():
    order = list(TopologicalSorter(imports()).static_order())
    assert order.index("mmopt.plan.plan") < order.index("mmopt.engine.engine")


def test_no_package_imports_from_one_above_it():
    def layer(module):
        package = module.split(".")[1]
        return LAYERS.index(package) if package in LAYERS else None

    pairs = [(a, b) for a, used in imports().items() for b in used]
    ranked = [(a, b) for a, b in pairs if layer(a) is not None and layer(b) is not None]
    assert len(ranked) > 100
    assert [(a, b) for a, b in ranked if layer(a) < layer(b)] == []
