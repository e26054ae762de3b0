"""Hidden states in numba's loops: as words, which are integers that hold each value's bits.

A word's type tells the dtype, so a loop is written once and compiled for each dtype that is used.
A kept loop is not renewed when this file changes, so no function here may change its meaning.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

from speccache.codecs.compiling import kernel
from speccache.codecs.vectors import cast, helper, view, where

f32, i32, u32 = np.float32, np.int32, np.uint32

WORDS = {"bfloat16": "uint16", "float16": "int16", "float32": "uint32"}


def by_dtype(arguments: Callable[[str], list[Any]]) -> Callable[[Any], dict[str, Any]]:
    """Like `kernel`, given the arguments for a type of word. It makes a loop for each dtype."""
    return lambda loop: {dtype: kernel(*arguments(word))(loop) for dtype, word in WORDS.items()}


@helper
def magnitude(values: Any) -> Any:
    return view(view(values, u32) & 0x7FFFFFFF, f32)


def _from_bfloat16(words: Any) -> Any:
    return view(cast(words, u32) << 16, f32)


def _from_float16(words: Any) -> Any:
    bits = cast(words, i32)
    sizes = bits & 0x7FFF
    normal = where(sizes < 0x7C00, (sizes << 13) + 0x38000000, (sizes << 13) + 0x70000000)
    small = view(cast(sizes, f32) * 2.0**-24, i32)
    return view(where(sizes < 0x400, small, normal) | bits >> 15 << 31, f32)


def _from_float32(words: Any) -> Any:
    return view(words, f32)


def _to_bfloat16(values: Any, like: Any) -> Any:
    bits = view(values, u32)
    return cast((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)


def _to_float16(values: Any, like: Any) -> Any:
    sizes = view(magnitude(values), i32)
    normal = (sizes - 0x37FFF001 + (sizes >> 13 & 1)) >> 13
    # Beside 0.5, a float32 has the spacing of float16's subnormals.
    small = view(magnitude(values) + 0.5, i32) - 0x3F000000
    halves = where(sizes < 0x38800000, small, where(normal < 0x7C00, normal, 0x7C00))
    return cast(halves | (view(values, i32) >> 16 & 0x8000), np.int16)


def _to_float32(values: Any, like: Any) -> Any:
    return view(values, u32)


def widen(words: Any) -> Any:
    """Return a vector of words as float32."""


def narrow(values: Any, like: Any) -> Any:
    """Return the nearest words of the type of `like`, with ties to even."""


@overload(widen)  # type: ignore[untyped-decorator]
def _choose_widen(words: Any) -> Any:
    return {"uint16": _from_bfloat16, "int16": _from_float16}.get(words.dtype.name, _from_float32)


@overload(narrow)  # type: ignore[untyped-decorator]
def _choose_narrow(values: Any, like: Any) -> Any:
    return {"uint16": _to_bfloat16, "int16": _to_float16}.get(like.dtype.name, _to_float32)
