"""The public surface as text. After changing it on purpose: `python -m tests.public_surface`."""

import ast
import dataclasses
import functools
import importlib
import inspect
import tomllib
from inspect import Parameter
from pathlib import Path

import pydantic
import typer.main

PIN = Path(__file__).with_suffix(".txt")

MODULES = [
    "speccache",
    "speccache.plugin",
    "speccache.testing",
    "speccache_benchmark",
    "speccache_draft",
    "speccache_forward",
    "speccache_objectives",
    "speccache_peers",
    "speccache_peers.trainers",
    "speccache_prompts",
    "speccache_server",
    "speccache_sglang",
    "speccache_topk",
    "speccache_vllm",
]

#: Classes that public names hand out. Their members are public, and where they live is not.
HANDED_OUT = {
    "speccache.checks.compare": "ColumnDifference Comparison",
    "speccache.checks.findings": "Judgement",
    "speccache.checks.fit": "Fit",
    "speccache.checks.logit_distance": "PredictionDifference",
    "speccache.checks.result": "Validation",
    "speccache.converting.export": "ExportOptions",
    "speccache.foreign.declared": "Declared",
    "speccache.foreign.record": "ExportRecord",
    "speccache.format.documents": "PlanSummary Totals",
    "speccache.repairing.merge": "Merged",
    "speccache.repairing.repair": "Repair",
    "speccache.repairing.salvage": "Salvage",
    "speccache.writing.preflight": "Preflight",
}

#: Members and arguments that only the other modules of their own package use. "()" is the
#: constructor.
INTERNAL = {
    "BenchmarkClient": "()",
    "Capture": "make_source recipe rewrite source write",
    "Declared": "flags keywords parse require_none",
    "ExportRecord": "complete declared earlier_codecs identity",
    "ExportSource": "() on_read",
    "Field": "column_name kind ragged width",
    "ForeignFolder": "()",
    "Head": "save",
    "IdentityError": "() differences",
    "Inspector": "()",
    "Layout": "select",
    "Manifest": "() file sizes",
    "Preflight": "plan",
    "Recipe": "stored_fields",
    "RejectLimit": "noun rate seen",
    "StoredTarget": "build_options build_skeleton config_is_rebuilt count_experts "
    "model_class prefer_remote_code runs_remote_code skeleton",
    "Writer": "job_has_work plan rewrite shards_verified",
}

SPECIAL = ("__bool__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def describe():
    sections = {name: _module(importlib.import_module(name)) for name in MODULES}
    handed_out = {
        name: getattr(importlib.import_module(module), name)
        for module, names in HANDED_OUT.items()
        for name in names.split()
    }
    sections["Classes that those hand out"] = [
        line for name in sorted(handed_out) for line in _class(name, handed_out[name], made=False)
    ]
    sections["Commands"] = _commands()
    sections["The distribution"] = _distribution()
    return "\n".join(
        "".join(f"{line}\n" for line in (f"# {title}", *lines)) for title, lines in sections.items()
    )


def _module(module):
    for name in sorted(getattr(module, "__all__", ())):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from _class(name, value)
        elif inspect.isfunction(value):
            yield from _call(name, value)
        else:
            yield name


def _call(label, function, hidden=(), indent=""):
    """Leave out types, whose spelling changes with the versions of Python and of libraries."""
    parameters = [
        p.replace(annotation=p.empty, default=_default(p.default))
        for p in _parameters(function)
        if p.name not in ("self", "cls", *hidden) and not p.name.startswith("_")
    ]
    text = str(inspect.Signature(parameters))
    if len(indent + label + text) <= 100:
        return [indent + label + text]
    parts = [f"{indent}        {part}," for part in text[1:-1].split(", ")]
    return [f"{indent}{label}(", *parts, f"{indent})"]


def _parameters(function):
    if not (inspect.isclass(function) and issubclass(function, pydantic.BaseModel)):
        return list(inspect.signature(function).parameters.values())
    # A model has no signature of its own before its first use.
    return [
        Parameter(
            name, Parameter.KEYWORD_ONLY, default=Parameter.empty if f.is_required() else f.default
        )
        for name, f in function.model_fields.items()
    ]


class _Spelt(str):
    __repr__ = str.__str__


def _default(value):
    if value is Parameter.empty:
        return value
    plain = value is None or isinstance(value, int | float | str | tuple)
    return _Spelt(repr(value).replace(", ", ",") if plain else "...")


def _class(name, kind, made=True):
    hidden = INTERNAL.get(name, "").split()
    ours = [base for base in kind.__mro__ if base.__module__.startswith("speccache")]
    members = {member for base in ours for member in _members(base)}
    is_model = issubclass(kind, pydantic.BaseModel)
    has_constructor = is_model or any({"__init__", "__new__"} & vars(base).keys() for base in ours)
    if made and has_constructor and "()" not in hidden:
        arguments = {p.name for p in _parameters(kind)}
        yield from _call(f"class {name}", kind, hidden)
    else:
        arguments = set()
        yield f"class {name}"
    if issubclass(kind, Exception):
        yield from (f"    is a {base.__name__}" for base in kind.__bases__)
    if stale := set(hidden) - members - {"()", *arguments}:
        raise AssertionError(f"INTERNAL lists {stale}, which {name} no longer has.")
    if is_model or dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        # Each of their arguments is an attribute too.
        members -= arguments
    if is_model:
        members -= set(dir(pydantic.BaseModel))
    for member in sorted(members - set(hidden)):
        if member in SPECIAL or not member.startswith("_"):
            yield from _member(kind, member)


def _members(kind):
    yield from vars(kind)
    yield from inspect.get_annotations(kind)
    for node in ast.walk(_definitions(inspect.getsourcefile(kind))[kind.__name__]):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) == "self":
            yield node.attr


@functools.cache
def _definitions(file):
    nodes = ast.parse(Path(file).read_bytes()).body
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}


def _member(kind, name):
    value = inspect.getattr_static(kind, name, None)
    if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
        abstract = "abstract " * getattr(value, "__isabstractmethod__", False)
        return _call(abstract + name, getattr(kind, name), indent="    ")
    return [f"    {name} = {value}" if name == "exit_code" else f"    {name}"]


def _commands():
    from speccache.cli import make_app

    app = typer.main.get_command(make_app())
    for name, command in [("", app), *sorted(app.commands.items())]:
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        words = (p.name.upper() + "..." * (p.nargs < 0) for p in arguments)
        yield " ".join(filter(None, ["speccache", name, *words]))
        yield from sorted(
            f"    {' '.join(p.opts + p.secondary_opts)}{'' if p.is_flag else ' VALUE'}"
            + "..." * p.multiple
            for p in command.params
            if p not in arguments
        )


def _distribution():
    from speccache.foreign.finding import installed_formats
    from speccache_peers.layouts import LAYOUTS, Layout

    project = tomllib.loads((PIN.parents[1] / "pyproject.toml").read_text())["project"]
    common = {field.name for field in dataclasses.fields(Layout)}
    lists = {
        "extras": project["optional-dependencies"].keys() - {"dev"},
        "scripts": project["scripts"],
        **{f"entry points of {group}": names for group, names in project["entry-points"].items()},
        "formats": installed_formats(),
        "layouts": [" ".join(_call(name, kind, common)) for name, kind in LAYOUTS.items()],
    }
    for title, names in lists.items():
        yield title
        yield from (f"    {name}" for name in sorted(names))


if __name__ == "__main__":
    PIN.write_text(describe())
