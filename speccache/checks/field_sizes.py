"""Each hidden field's size and error under a codec: as planned, or as a cache stores it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from speccache.checks.records import sample_records
from speccache.format.documents import Manifest, Plan
from speccache.format.fields import HIDDEN_FIELDS, columns_of
from speccache.reading.codec_errors import earlier_errors, unsupervised_error
from speccache.storage import Store
from speccache.writing.sizes import SizeModel

#: By field, more members for its entry in a report.
Members = dict[str, dict[str, Any]]
_TOKENS = 1000


def planned_fields(plan: Plan) -> Members:
    """Return the error that the codec aims at, and a size that counts no shared prefix."""
    members: Members = {}
    for name in HIDDEN_FIELDS if plan.codec.name != "raw" else ():
        if columns := [c for c in columns_of(plan.fields).values() if c.field.name == name]:
            saved = SizeModel(columns).saved_bytes(plan.codec, _TOKENS, 0) / _TOKENS
            members[name] = {
                "estimated_bytes_per_token": sum(c.token_bytes for c in columns) - saved
            }
            if plan.codec.name == "compact":
                members[name]["planned_row_error"] = plan.codec.error_of(name)
            if name != "aux_hidden" and plan.codec.unsupervised_error:
                members[name]["unsupervised_row_error"] = plan.codec.unsupervised_error
    return members


def stored_fields(store: Store, manifest: Manifest) -> Members:
    """Return the errors from the manifest, and the sizes from the records of some shards."""
    columns = [column for column in columns_of(manifest.fields).values() if column.hidden]
    members: Members = {column.field.name: {} for column in columns}
    measured, earlier = manifest.row_errors(), earlier_errors(manifest)
    coarser = unsupervised_error(manifest)
    for column in columns:
        # Of a field's layers, the worst is reported.
        entry = members[column.field.name]
        if column.name in measured:
            entry["row_error"] = max(entry.get("row_error", 0), measured[column.name].mean)
        if earlier[column.name]:
            entry["earlier_row_error"] = earlier[column.name]
        if coarser and column.field.name != "aux_hidden":
            entry["unsupervised_row_error"] = coarser
    if all(shard.codec.name == "raw" for shard in manifest.shards):
        return members
    sizes, tokens = Counter[str](), 0
    for records in sample_records(store, {shard.path: shard.samples for shard in manifest.shards}):
        tokens += sum(record.length for record in records)
        chunks = [blocks for record in records for blocks in record.blocks]
        for column in columns:
            # Samples that share a prefix name the same blocks.
            blocks = {block for chunk in chunks for block in chunk[column.part : column.part + 1]}
            sizes[column.field.name] += sum(size for _, size, _ in blocks)
    for name, size in sizes.items():
        members[name]["stored_bytes_per_token"] = size / max(1, tokens)
    return members


def describe_field(members: Mapping[str, Any]) -> str:
    """Word the size and error in a report's entry for a field."""
    raw_bytes = members["bytes_per_token"]
    text = f"{raw_bytes:,} B a token"
    if size := members.get("stored_bytes_per_token"):
        text += f", stored in {size:,.0f} ({raw_bytes / size:.1f}x)"
    if size := members.get("estimated_bytes_per_token"):
        text += f", stored in about {size:,.0f} ({raw_bytes / size:.1f}x) or less if shared"
    if "row_error" in members:
        text += f", row error {members['row_error']:.2%}"
        text += " over all rows" if "unsupervised_row_error" in members else ""
    if "planned_row_error" in members:
        text += f", row error {100 * members['planned_row_error']:g}%"
    if "earlier_row_error" in members:
        text += f", earlier codecs' row error about {100 * members['earlier_row_error']:g}%"
    if "unsupervised_row_error" in members:
        text += f", and about {100 * members['unsupervised_row_error']:g}% in unsupervised rows"
    return text
