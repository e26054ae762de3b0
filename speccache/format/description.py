"""A shard's description of itself: JSON lines, a header first, then one per sample or reject."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from speccache.format.codec import Codec, RowErrors
from speccache.format.limits import MAX_SAMPLE_TOKENS, MAX_TEXT_LENGTH
from speccache.format.model import Count, Hash64, Hash128, JsonObject, Model, is_empty

Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
Tokens = Annotated[int, Field(gt=0, le=MAX_SAMPLE_TOKENS)]
#: Offset in the file, size in bytes, checksum.
Block = tuple[Count, Count, Hash64]
#: The attribute of a sample that records its conversation's hash, as 16 hex digits.
CONVERSATION = "speccache.conversation"


class ShardHeader(Model):
    """The first line of a shard's description."""

    plan: Hash128
    number: Count
    codec: Codec
    samples: Count
    rejects: Count
    body_bytes: Count = Field(description="Every block lies before this offset.")
    framing_checksum: Hash128 = Field(description="Of the body's bytes that lie in no block.")
    row_errors: RowErrors = Field(default_factory=dict, exclude_if=is_empty)


class SampleRecord(Model):
    """One stored sample: what it is, and where its bytes lie."""

    id: Text
    source: Text
    supervised: Count
    hash: Hash128
    batch: Count = Field(description="The first record batch that holds the sample.")
    chunks: tuple[Tokens, ...] = Field(min_length=1, description="Tokens in each chunk.")
    blocks: tuple[tuple[Block, ...], ...] = Field(description="For each chunk, a block per part.")
    attributes: JsonObject = Field(default_factory=dict)
    codec: str = Field(
        default="raw", exclude_if=lambda name: name == "raw", description="The header's, by name."
    )

    @property
    def length(self) -> int:
        return sum(self.chunks)

    def spans(self) -> Iterator[tuple[int, int, tuple[Block, ...]]]:
        """Yield each chunk's first token, length and blocks."""
        first = 0
        for tokens, blocks in zip(self.chunks, self.blocks, strict=True):
            yield first, tokens, blocks
            first += tokens


class Reject(Model):
    """An input that is not in the cache, and why."""

    id: Text
    reason: Text = Field(description="The kind of fault, worded the same for all that share it.")
    detail: Text = ""
    stage: Literal["input", "forward"] = "input"
    file: Text | None = None
    line: Count | None = Field(default=None, description="From 1; the row, in a file of rows.")

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        name = f"{self.id} ({location})" if location and location != self.id else self.id
        return f"{name}: {self.reason}" + (f" ({self.detail})" if self.detail else "")
