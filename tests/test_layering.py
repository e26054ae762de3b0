"""The core knows no plug-in and no engine, and plug-ins know only public names."""

import ast
import importlib

import pytest

import speccache
from tests.support.caches import REPOSITORY


def imports(package):
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.module, alias.name) for alias in node.names)


def test_the_core_imports_no_plugin_and_no_engine():
    packages = {module.partition(".")[0] for module, _ in imports(REPOSITORY / "speccache")}
    assert "pyarrow" in packages
    assert not {
        p for p in packages if p.startswith("speccache_") or p in ("transformers", "datasets")
    }


@pytest.mark.parametrize(
    "package", sorted(REPOSITORY.glob("*/speccache_*")), ids=lambda path: path.name
)
def test_a_plugin_imports_only_public_names(package):
    for module, name in imports(package):
        top = module.partition(".")[0]
        if top.startswith("speccache") and top != package.name:
            assert module in (top, "speccache.plugin"), module
            assert name in [None, *importlib.import_module(module).__all__], (module, name)


def test_every_public_name_exists():
    assert all(getattr(speccache, name) for name in speccache.__all__)
