"""The bound on what a sample may decode to, so that a small file cannot claim all memory."""

from collections.abc import Iterable

from speccache.errors import DamagedFileError
from speccache.format.fields import Column
from speccache.format.limits import MAX_SAMPLE_BYTES, MAX_SAMPLE_EXPANSION
from speccache.storage import File


def require_bounded(shard: File, tokens: int, columns: Iterable[Column]) -> None:
    decoded = tokens * sum(column.token_bytes for column in columns)
    if decoded > max(MAX_SAMPLE_BYTES, MAX_SAMPLE_EXPANSION * shard.size):
        raise DamagedFileError(
            shard.name,
            f"a sample claims {decoded:,} bytes, over {MAX_SAMPLE_EXPANSION:,} times the "
            "file's size",
        )
