"""Imports lead down the layers, make no cycle, and reach another package by public names alone.

Imports inside functions and under TYPE_CHECKING count like any other.
"""

import ast
import graphlib
import importlib

import pytest

from tests.public_surface import MODULES
from tests.support.caches import REPOSITORY

#: Lowest first. A part imports only parts of earlier lines.
LAYERS = """
    errors grouping lazy process_group reporting tensor_writer
    entry_points extras format home text threads
    codecs fingerprints storage
    reading
    following
    writing
    capturing foreign
    dataset
    checks loading
    converting copying repairing
    cli testing
    speccache __main__ plugin
    speccache_objectives speccache_prompts speccache_topk
    speccache_forward
    speccache_peers
    speccache_draft speccache_server
    speccache_sglang speccache_vllm
    speccache_benchmark
"""
LAYER_OF = {part: n for n, line in enumerate(LAYERS.splitlines()) for part in line.split()}
ENGINES = {"accelerate", "datasets", "sglang", "transformers", "vllm"}


def read_imports(root):
    """Return what each module imports, as (module, name) pairs."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for package in (root / "speccache", *root.glob("[cp]*ers/speccache_*"))
        for file in package.rglob("*.py")
    }
    found = {name.removesuffix(".__init__"): set() for name in files}
    for name, file in files.items():
        imports = found[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imports |= {(alias.name, None) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parent = name.split(".")[: -node.level] if node.level else []
                module = ".".join([*parent, *filter(None, [node.module])])
                for alias in node.names:
                    inner = f"{module}.{alias.name}"
                    imports.add((inner, None) if inner in found else (module, alias.name))
    return found


def package_of(module):
    return module.partition(".")[0]


def part_of(module):
    return package_of(module.removeprefix("speccache."))


def faults(imports):
    graph = {name: {m for m, _ in found if m in imports} for name, found in imports.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {' <- '.join(error.args[1])}"
    for name, found in imports.items():
        if (part := part_of(name)) not in LAYER_OF:
            yield f"{part} has no place in LAYERS"
            continue
        for module, member in sorted(found, key=str):
            if package_of(name) == "speccache" and package_of(module) in ENGINES:
                yield f"{name} imports the engine {module}"
            elif module not in imports or part_of(module) == part:
                continue
            elif LAYER_OF.get(part_of(module), 0) >= LAYER_OF[part]:
                yield f"{name} imports {module}, which is not below it"
            elif package_of(module) != package_of(name) and not is_public(module, member):
                yield f"{name} imports {member or 'all'} of {module}, which is not public"


def is_public(module, member):
    return module in MODULES and member in [None, *importlib.import_module(module).__all__]


def test_the_tree_keeps_its_layers():
    imports = read_imports(REPOSITORY)
    assert len(set(map(package_of, imports))) == 11
    assert list(faults(imports)) == []


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("speccache/format/a.py", "def f():\n from speccache.format import b", "a cycle"),
        ("speccache/format/a.py", "if TYPE_CHECKING:\n from .b import B", "a cycle"),
        ("speccache/codecs/c.py", "import speccache.storage", "not below it"),
        ("speccache/codecs/c.py", "from speccache import Dataset", "not below it"),
        ("speccache/codecs/c.py", "import speccache_topk", "not below it"),
        ("speccache/codecs/c.py", "from transformers.utils import logging", "the engine"),
        ("speccache/new.py", "", "no place"),
        ("producers/speccache_topk/d.py", "from speccache.format.b import B", "not public"),
        ("producers/speccache_topk/d.py", "from speccache import lazy_names", "not public"),
    ],
)
def test_a_breach_is_found(tmp_path, file, line, fault):
    files = {
        "speccache/__init__.py": "",
        "speccache/format/a.py": "",
        "speccache/format/b.py": "import speccache.format.a",
        "speccache/storage/__init__.py": "",
        "producers/speccache_topk/__init__.py": "from speccache import Dataset",
        file: line,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (found,) = faults(read_imports(tmp_path))
    assert fault in found
