"""The public surface changes only on purpose."""

import difflib
import importlib

from tests.public_surface import MODULES, PIN, describe
from tests.support.caches import REPOSITORY


def test_the_surface_is_the_pinned_one():
    pinned, found = PIN.read_text().splitlines(), describe().splitlines()
    change = "\n".join(difflib.unified_diff(pinned, found, "pinned", "found", lineterm=""))
    assert not change, (
        f"{change}\n\nA line that goes or changes breaks users. If that is meant, or lines only "
        "come, run `python -m tests.public_surface`."
    )


def test_every_package_is_pinned():
    packages = {path.name for path in REPOSITORY.glob("[cp]*ers/speccache_*")}
    assert packages == {name.split(".")[0] for name in MODULES if name.startswith("speccache_")}


def test_completion_offers_the_names_that_load_late():
    for module in map(importlib.import_module, ("speccache", "speccache.plugin")):
        assert set(module.__all__) <= set(dir(module))
