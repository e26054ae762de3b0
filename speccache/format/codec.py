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
#: What `compact:draft` stands for. A cache records these errors, and not the preset's name.
DRAFT_ERRORS = "aux=15%,last=5%"
_LEAST_ERROR = 0.002
#: The most error of a state from which logits are made. Up to it, `compact` only rounds.
MOST_FINE_ERROR = 0.1
#: What a cache requires of its readers if it has blocks of `compact`'s second version.
COMPACT_2 = "compact-2"
# Each key of `compact:aux=30%,last=5%`, with its name in `settings` and its largest error.
_KEYS = {
    "aux": ("aux_error", 1.0),
    "last": ("error", MOST_FINE_ERROR),
    "unsupervised": ("unsupervised_error", 1.0),
}
#: The key of an identity that lists the lossy codecs of the caches that it was converted from.
EARLIER_CODECS = "earlier_codecs"
CODEC_HELP = (
    "raw (the default) or lossless; or, lossy, int8 or compact. compact:2% sets its row error, "
    f"which is otherwise {DEFAULT_ERROR:.0%}, and compact:aux=30%,last=5% one for each field. "
    "With unsupervised=30% too, last_hidden errs that much in the rows that no loss reads. "
    f"compact:draft, for training drafts, is compact:{DRAFT_ERRORS}."
)


class Codec(Model):
    """How a shard's blocks encode their values."""

    name: str = "raw"
    settings: JsonObject = Field(default_factory=dict)

    @staticmethod
    def parse(text: "str | Codec") -> "Codec":
        """Read a name, or `compact:` and a row error, an error for each field, or `draft`."""
        name, colon, setting = (part.strip() for part in str(text).lower().partition(":"))
        if name not in CODECS:
            names = ", ".join(CODECS)
            raise UsageError(f"{text!r} is no codec. Give one of {names}, or compact:draft.")
        if name != "compact":
            if colon:
                raise UsageError(f"{name} has no setting. Only compact does, as in compact:2%.")
            return Codec(name=name, settings={"version": 2} if name == "int8" else {})
        if setting == "draft" or "=" in setting:
            errors = _parse_fields(setting)
        else:
            errors = {"error": _parse_error(setting) if colon else DEFAULT_ERROR}
        return Codec(name=name, settings={**errors, "version": 2})

    @property
    def lossy(self) -> bool:
        return self.name in ("int8", "compact")

    @property
    def error(self) -> float:
        """The row error that `compact` aims at in every field that has none of its own."""
        return self._setting("error", DEFAULT_ERROR)

    def error_of(self, name: str) -> float:
        """Return the row error that `compact` aims at in a hidden field, or in one of its columns.

        `last_hidden_prenorm` has the error of `last_hidden`, since logits are made from it too.
        """
        is_aux = name.partition(".")[0] == "aux_hidden"
        return self._setting("aux_error", self.error) if is_aux else self.error

    @property
    def unsupervised_error(self) -> float | None:
        """The larger error of final states that have no supervised token at or beside them."""
        return self._setting("unsupervised_error", 0.0) or None

    @property
    def version(self) -> int:
        """Of a lossy encoder. Only a cache that an earlier release began has the first."""
        return 2 if self.settings.get("version") == 2 else 1

    @property
    def features(self) -> tuple[str, ...]:
        """What a plan or a manifest with this codec requires of its readers."""
        return (COMPACT_2,) if self.name == "compact" and self.version == 2 else ()

    def first_version(self) -> "Codec":
        """Return this codec as the releases before the second encoders recorded it."""
        settings = {name: value for name, value in self.settings.items() if name != "version"}
        return Codec(name=self.name, settings=settings) if settings.keys() <= {"error"} else self

    def _setting(self, name: str, default: float) -> float:
        value = self.settings.get(name)
        return value if isinstance(value, float) else default

    def __str__(self) -> str:
        """The spelling that `parse` and `--codec` take."""
        aux, unsupervised = self.error_of("aux_hidden"), self.unsupervised_error
        if aux != self.error or unsupervised:
            more = f",unsupervised={100 * unsupervised:g}%" if unsupervised else ""
            return f"{self.name}:aux={100 * aux:g}%,last={100 * self.error:g}%{more}"
        return self.name if self.error == DEFAULT_ERROR else f"{self.name}:{100 * self.error:g}%"


def _parse_items(items: list[str]) -> dict[str, float]:
    given: dict[str, float] = {}
    for item in items:
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in _KEYS:
            raise UsageError(
                f"compact has no setting {key!r}. It takes aux= for aux_hidden, and last= for both "
                "last_hidden and last_hidden_prenorm, as in compact:aux=30%,last=5%. With "
                "unsupervised=, those two err more in the rows that no loss reads."
            )
        name, most = _KEYS[key]
        if name in given:
            raise UsageError(f"compact has {key}= twice. Give it once.")
        given[name] = _parse_error(value, f"{key}=", most)
    return given


def _parse_fields(setting: str) -> dict[str, float]:
    """A field that is not named keeps the preset's error, or else the default.

    Equal meanings give equal settings.
    """
    items = [item.strip() for item in setting.split(",")]
    given = _parse_items(DRAFT_ERRORS.split(",")) if "draft" in items else {}
    given |= _parse_items([item for item in items if item != "draft"])
    errors = {"error": given.get("error", DEFAULT_ERROR)}
    if (aux := given.get("aux_error", DEFAULT_ERROR)) != errors["error"]:
        errors["aux_error"] = aux
    if unsupervised := given.get("unsupervised_error"):
        # Its step is a whole multiple of the other rows'. At two, a row errs a third too much.
        if unsupervised < round(3 * errors["error"], 6):
            raise UsageError(
                f"In compact:{setting}, unsupervised must be at least three times last, which is "
                f"{100 * errors['error']:g}%. Raise it, or leave it out."
            )
        errors["unsupervised_error"] = unsupervised
    return errors


def _parse_error(text: str, key: str = "", most: float = MOST_FINE_ERROR) -> float:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    error = round(number / 100 if text.endswith("%") else number, 6)
    # A larger error needs its sign, since aux=0.5 may as well mean 0.5% as 50%.
    if not _LEAST_ERROR <= error <= (most if text.endswith("%") else MOST_FINE_ERROR):
        ways = f"compact:{key}2%" if key else "compact:2% or compact:0.02"
        others = "" if key else f" To train drafts, give compact:draft or compact:{DRAFT_ERRORS}."
        if most > MOST_FINE_ERROR and not text.endswith("%"):
            others = f" An error over {MOST_FINE_ERROR:.0%} needs the % sign."
        raise UsageError(
            f"compact{':' if key else ''}{key} takes a row error from {_LEAST_ERROR:.1%} to "
            f"{most:.0%}, not {text!r}. Write it like {ways}.{others}"
        )
    return error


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
