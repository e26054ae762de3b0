"""Imports a trainer's modules, and replaces the names through which they read their own cache."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from speccache import UsageError

_REMEDY = "Use the version of the trainer that docs/trainers.md lists as tested."


def import_peer(module: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name == package:
            raise UsageError(
                f"{package} cannot be imported. Install speccache in that trainer's environment, "
                "and run this there."
            ) from None
        if f"{module}.".startswith(f"{error.name}."):
            raise UsageError(f"This {package} has no module {error.name}. {_REMEDY}") from None
        raise


@contextlib.contextmanager
def replaced(module: Any, **names: Any) -> Iterator[None]:
    """Replace a module's names for the length of a block."""
    if missing := [name for name in names if not hasattr(module, name)]:
        raise UsageError(
            f"{module.__name__} has no {missing[0]} for speccache to replace. {_REMEDY}"
        )
    with mock.patch.multiple(module, **names):
        yield
