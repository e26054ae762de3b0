"""The cache's JSON documents, each sealed by a checksum on its first line."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from speccache.errors import DamagedFileError, UnsupportedCacheError, UsageError
from speccache.format.codec import CODECS, COMPACT_2, EARLIER_CODECS, Codec, RowError, RowErrors
from speccache.format.fields import Field as StoredField
from speccache.format.fields import Fields
from speccache.format.hashing import checksum
from speccache.format.model import (
    Count,
    FileEntry,
    Hash128,
    JsonObject,
    Model,
    Positive,
    RelativePath,
    is_empty,
)
from speccache.format.target import HeadInfo, TargetInfo, TokenizerInfo

FORMAT_VERSION = 1
#: In the plan of a capture that may evict its shards.
WINDOW_FEATURE = "window"
KNOWN_FEATURES = frozenset({COMPACT_2, WINDOW_FEATURE})

_SEAL = re.compile(rb'\{"checksum": "([0-9a-f]{32})",\n')

NumberedIds = Annotated[
    bool, Field(exclude_if=is_empty, description="Whether ids are read with their plan's number.")
]


def numbered_id(plan: int, name: str) -> str:
    """Return an id as a merged cache with `numbered_ids` gives it. `plan` counts from 0."""
    return f"{plan + 1}:{name}"


class Document(Model):
    format: Literal["speccache"] = "speccache"
    format_version: Literal[1] = 1
    required_features: tuple[str, ...] = ()

    def _require_features(self, codecs: Iterable[Codec]) -> Self:
        """Add the codecs' features, so that no code that makes a document can forget them."""
        features = (*self.required_features, *(f for codec in codecs for f in codec.features))
        object.__setattr__(self, "required_features", tuple(dict.fromkeys(features)))
        return self


class Totals(Model):
    """Counts over a whole cache."""

    samples: Count
    tokens: Count
    supervised_tokens: Count
    rejected: Count


class PlannedShard(Model):
    """A shard's share of the inputs, which follow each other in the cache's order."""

    samples: Count
    rejects: Count
    tokens: Count
    prompts: Hash128 = Field(description="Identifies the shard's inputs.")


class PlanSummary(Model):
    """What a manifest repeats of a plan."""

    id: Hash128 = Field(description="Equal only for plans whose shards are interchangeable.")
    identity: JsonObject
    origin: dict[str, str] = Field(description="Names and paths, for people. Not compared.")


def summarize_plan(plan: PlanSummary) -> PlanSummary:
    """Keep only the members that a manifest lists for a plan."""
    return PlanSummary(id=plan.id, identity=plan.identity, origin=plan.origin)


class Plan(PlanSummary, Document):
    """plan.json: what a capture will write, fixed before its first forward."""

    fields: Fields
    codec: Codec
    target: TargetInfo | None
    tokenizer: TokenizerInfo | None
    has_head: bool
    shard_tokens: Positive = Field(description="Token budget of one shard.")
    forward_tokens: Positive = Field(description="Token budget of one forward batch.")
    totals: Totals = Field(description="Before any sample is rejected at its forward.")
    generates: bool = Field(description="Whether token counts include answers yet to be written.")
    planned_bytes: Count
    bytes_are_upper_bound: bool
    input_counts: dict[str, int]
    input_reject_reasons: dict[str, int]
    input_warnings: tuple[str, ...]
    shards: tuple[PlannedShard, ...]

    @pydantic.model_validator(mode="after")
    def _add_features(self) -> Self:
        return self._require_features([self.codec])

    @property
    def has_window(self) -> bool:
        return WINDOW_FEATURE in self.required_features

    def with_window(self, has_window: bool) -> "Plan":
        """The plan's id does not depend on it, so the shards are those of an ordinary capture."""
        features = [name for name in self.required_features if name != WINDOW_FEATURE]
        features += [WINDOW_FEATURE] if has_window else []
        return self.model_copy(update={"required_features": tuple(features)})


class Merge(Document):
    """merge.json: written first, as a plan is."""

    plans: tuple[Hash128, ...] = Field(min_length=2, description="Their shards follow in order.")
    numbered_ids: NumberedIds = False


class HeadDocument(Document):
    """target/head.json: vouches for the weights file until the manifest does."""

    head: HeadInfo
    weights: FileEntry


class ShardEntry(Model):
    """A shard as the manifest lists it."""

    path: RelativePath
    bytes: Count
    plan: Hash128
    codec: Codec
    samples: Count
    body_bytes: Count
    tail_checksum: Hash128 = Field(description="Of all bytes from body_bytes on.")
    row_errors: RowErrors = Field(default_factory=dict, exclude_if=is_empty)


class Manifest(Document):
    """manifest.json: written last, and so the mark of a complete cache."""

    digest: Hash128
    totals: Totals
    fields: Fields
    target: TargetInfo | None
    tokenizer: TokenizerInfo | None
    head: HeadInfo | None
    plans: tuple[PlanSummary, ...] = Field(min_length=1)
    files: tuple[FileEntry, ...] = Field(description="Every file but the shards and this one.")
    shards: tuple[ShardEntry, ...]
    numbered_ids: NumberedIds = False

    @pydantic.model_validator(mode="after")
    def _add_features(self) -> Self:
        return self._require_features(shard.codec for shard in self.shards)

    def field(self, name: str) -> StoredField | None:
        return next((field for field in self.fields if field.name == name), None)

    def lossy_codecs(self) -> list[str]:
        """Name the lossy codecs that the values have been through, here or in an earlier cache."""
        names: list[str] = []
        for plan in self.plans:
            earlier = plan.identity.get(EARLIER_CODECS)
            names += map(str, earlier) if isinstance(earlier, list) else []
        names += [str(shard.codec) for shard in self.shards if shard.codec.lossy]
        return list(dict.fromkeys(names))

    @property
    def coarse_unsupervised(self) -> bool:
        """Whether some final states are too coarse for a loss, since their rows need none."""
        for name in self.lossy_codecs():
            with contextlib.suppress(UsageError):
                if Codec.parse(name).unsupervised_error:
                    return any(field.name.startswith("last_hidden") for field in self.fields)
        return False

    def row_errors(self) -> dict[str, RowError]:
        """Return, by column, the error that was measured while the lossy shards were written."""
        errors: dict[str, RowError] = {}
        for shard in self.shards:
            for name, error in shard.row_errors.items():
                errors[name] = errors[name] + error if name in errors else error
        return errors

    def sizes(self) -> dict[str, int]:
        """Return the size of every listed file, shards included, by path."""
        sizes = {entry.path: entry.bytes for entry in self.files}
        return sizes | {shard.path: shard.bytes for shard in self.shards}

    def file(self, path: str) -> FileEntry | None:
        return next((entry for entry in self.files if entry.path == path), None)


AnyDocument = TypeVar("AnyDocument", bound=Document)


def seal(document: Document) -> bytes:
    """Return the document's file: its checksum, then a line per member or list item."""
    members = []
    for key, value in document.model_dump(mode="json").items():
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join("  " + _line(item) for item in value) + "\n ]"
        else:
            text = _line(value)
        members.append(f' "{key}": {text}')
    body = (",\n".join(members) + "\n}\n").encode()
    return b'{"checksum": "%s",\n' % checksum(body).encode() + body


def is_ours(data: bytes) -> bool:
    """Whether a file, damaged or not, looks like a document of this format."""
    return bool(_SEAL.match(data) or re.search(rb'"format":\s*"speccache"', data))


def unseal(data: bytes, kind: type[AnyDocument], file: str) -> AnyDocument:
    try:
        members = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(file, f"is not valid JSON ({error})") from None
    first_line = _SEAL.match(data)
    intact = first_line is not None and first_line[1].decode() == checksum(data[first_line.end() :])
    # A later version may seal its documents in another way, so its name goes before the seal.
    if unknown := _name_unknown(members):
        if intact or first_line is None:
            raise UnsupportedCacheError(f"{file} {unknown}. Upgrade speccache to read this cache.")
        raise DamagedFileError(file, f"fails its checksum, and {unknown}")
    if not intact:
        raise DamagedFileError(file, "fails its checksum: it was damaged or edited")
    try:
        return kind.model_validate_json(data)
    except pydantic.ValidationError as error:
        raise DamagedFileError(
            file, f"breaks the format: {first_validation_error(error)}"
        ) from None


def require_known_codec(codec: Codec, file: str) -> None:
    if codec.name not in CODECS:
        raise UnsupportedCacheError(
            f"{file} uses the codec {codec.name!r}, which this speccache does not know. "
            "Upgrade speccache to read this cache."
        )


def first_validation_error(error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    location = ".".join(str(part) for part in first["loc"])
    return (f"{location}: " if location else "") + first["msg"].removeprefix("Value error, ")


def _name_unknown(members: Any) -> str | None:
    if not isinstance(members, dict):
        return None
    version = members.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        return f"has format version {version}, and this speccache reads up to {FORMAT_VERSION}"
    features = members.get("required_features")
    if isinstance(features, list) and (unknown := set(map(str, features)) - KNOWN_FEATURES):
        return f"requires the feature {', '.join(sorted(unknown))}, which this speccache lacks"
    return None


def _line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
