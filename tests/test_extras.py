"""A missing or old package of an extra is named, with a command that needs no checkout."""

import importlib.util
import shlex
import sys
from importlib import metadata

import pytest

from speccache import UsageError
from speccache.plugin import require_extra

STATED = ["core>=9", *(f"{name}; extra == 'x'" for name in ("absent", "old>=5.2", "fine>=2"))]


def refusal(extra):
    with pytest.raises(UsageError) as caught:
        require_extra(extra, "This")
    cause, command = str(caught.value).split(" Run: ")
    return cause, shlex.split(command)


def install(monkeypatch, **versions):
    def version(name):
        if name not in versions:
            raise metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(metadata, "version", version)


def test_the_command_installs_what_is_lacking_into_this_python(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: STATED)
    # A build from main counts as the release that it leads to.
    install(monkeypatch, old="4.57.1", fine="2.0.dev0")
    assert refusal("x") == (
        "This needs speccache's extra [x]: absent is missing, old is at 4.57.1.",
        [sys.executable, "-m", "pip", "install", "absent", "old>=5.2"],
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert refusal("x")[1][:5] == ["uv", "pip", "install", "--python", sys.executable]


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("capture", "greenlet"),
        ("sglang", "transformers"),
        ("vllm", "httpx"),
        ("s3", "s3fs"),
        ("hub-data", "datasets"),
    ],
)
def test_each_extra_is_known_by_its_packages_and_not_by_our_name(monkeypatch, extra, package):
    install(monkeypatch)
    cause, command = refusal(extra)
    assert f"{package} is missing" in cause
    assert not [word for word in command[4:] if "speccache" in word]
