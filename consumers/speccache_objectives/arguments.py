"""Checks of the numbers that a caller gives."""

import contextlib
import operator
from typing import Any

from speccache import UsageError


def require_whole(name: str, value: Any, least: int, most: int = 2**63 - 1) -> None:
    with contextlib.suppress(TypeError):
        if least <= operator.index(value) <= most:
            return
    raise UsageError(f"{name} must be a whole number from {least} to {most:,}; got {value!r}.")
