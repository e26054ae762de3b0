"""The codecs' names and settings, and the error that a lossy one measures."""

import math
from typing import Annotated

from pydantic import Field

from speccache.errors import UsageError
from speccache.format.model import Count, JsonObject, Model

CODECS = ("raw", "lossless", "int8", "compact")
DEFAULT_ERROR = 0.01
#: Values that share a step under `int8`.
INT8_GROUP = 64
_LEAST_ERROR, _MOST_ERROR = 0.002, 0.1
#: The key of an identity that lists the lossy codecs of the caches that it was converted from.
EARLIER_CODECS = "earlier_codecs"
CODEC_HELP = (
    "raw (the default) or lossless; or, lossy, int8 or compact. compact:2% sets its row error, "
    f"which is otherwise {DEFAULT_ERROR:.0%}."
)


class Codec(Model):
    """How a shard's blocks encode their values."""

    name: str = "raw"
    settings: JsonObject = Field(default_factory=dict)

    @staticmethod
    def parse(text: "str | Codec") -> "Codec":
        """Read a name, or `compact:` and a row error as a percentage or a fraction."""
        name, colon, setting = (part.strip() for part in str(text).lower().partition(":"))
        if name not in CODECS:
            raise UsageError(f"{text!r} is no codec. Give one of {', '.join(CODECS)}.")
        if name != "compact":
            if colon:
                raise UsageError(f"{name} has no setting. Only compact does, as in compact:2%.")
            return Codec(name=name)
        try:
            number = float(setting.removesuffix("%")) if colon else DEFAULT_ERROR
        except ValueError:
            number = math.nan
        error = round(number / 100 if setting.endswith("%") else number, 6)
        if not _LEAST_ERROR <= error <= _MOST_ERROR:
            raise UsageError(
                f"compact takes a row error from {_LEAST_ERROR:.1%} to {_MOST_ERROR:.0%}, not "
                f"{setting!r}. Write it like compact:2% or compact:0.02."
            )
        return Codec(name=name, settings={"error": error})

    @property
    def lossy(self) -> bool:
        return self.name in ("int8", "compact")

    @property
    def error(self) -> float:
        """The row error that `compact` aims at. A reader does not need it."""
        error = self.settings.get("error")
        return error if isinstance(error, float) else DEFAULT_ERROR

    def __str__(self) -> str:
        """The spelling that `parse` and `--codec` take."""
        return self.name if self.error == DEFAULT_ERROR else f"{self.name}:{100 * self.error:g}%"


class RowError(Model):
    """Over a column's rows: the norm of the codec's error, over the norm of the row."""

    rows: Count
    mean: float = Field(ge=0)
    max: float = Field(ge=0)

    def rounded(self) -> "RowError":
        """To four digits, past which machines may sum differently."""
        return RowError(
            rows=self.rows, mean=float(f"{self.mean:.4g}"), max=float(f"{self.max:.4g}")
        )

    def __add__(self, other: "RowError") -> "RowError":
        rows = self.rows + other.rows
        total = self.mean * self.rows + other.mean * other.rows
        return RowError.model_construct(
            rows=rows, mean=total / max(rows, 1), max=max(self.max, other.max)
        )


RowErrors = Annotated[dict[str, RowError], Field(description="By column, under a lossy codec.")]
