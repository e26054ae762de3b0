"""Checks that caches can be merged: they hold the same kind of values, of different samples."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import DamagedFileError, IdentityError, PreflightError, UsageError
from speccache.format import paths
from speccache.format.codec import EARLIER_CODECS
from speccache.format.documents import Manifest
from speccache.format.hashing import PIECE_TOKENS, as_bytes, block_checksum
from speccache.format.identity import TOKENS, difference_lines, differences
from speccache.reading.cache import Cache
from speccache.reading.sample import SampleReader
from speccache.reading.shard import ShardReader
from speccache.reporting import Reporter
from speccache.writing.inheritance import CONVERTED

DUPLICATES = "duplicates"
# Another tool's cache has no hash of the weights, so the model's name must stand for it.
_MODEL = "model"
# These choose or name the samples, or are compared with the fields and codecs.
_MAY_DIFFER = {
    *("data", "split", "limit", "seed", "min_supervised_tokens", TOKENS),
    *("ignore_columns", "sampling_seed", "template_date", "sources", CONVERTED),
    *("fields", "layers", "topk_kind", "topk_rows", EARLIER_CODECS),
    # It changes only the last bits, as other hardware does.
    "packing",
}
# The top-k fields state these too. Beyond those, they decide only generated text.
_OF_A_POLICY = ("top_k", "temperature", "top_p")
# Data sets share a few short conversations by chance.
_CHANCE_SHARE = 0.1


def require_compatible(
    caches: Sequence[Cache], allowed: Collection[str], reporter: Reporter
) -> None:
    first = caches[0]
    plans = [plan for cache in caches for plan in cache.manifest.plans]
    known = {DUPLICATES, "codec", _MODEL, *(name for plan in plans for name in plan.identity)}
    if unknown := sorted(set(allowed) - known):
        raise UsageError(
            f"--allow {unknown[0]}: no cache's identity has that member. Choose among: "
            f"{', '.join(sorted(known - _MAY_DIFFER))}."
        )
    if all("weights" in plan.identity for plan in plans):
        allowed = {*allowed, _MODEL}
    elif not any(_MODEL in plan.identity | plan.origin for plan in plans):
        reporter.warn("These caches do not name their model. Merge them only if it is the same.")
    for cache in caches[1:]:
        fixed = list(differences(_contents(first.manifest), _contents(cache.manifest)))
        # A merged cache's plans were already checked, so matching any one of them is enough.
        free = [
            found
            for identity in _identities(cache.manifest, allowed)
            for found in min(
                (list(differences(own, identity)) for own in _identities(first.manifest, allowed)),
                key=len,
            )
        ]
        names = first.store.name, cache.store.name
        if lines := difference_lines(dict.fromkeys(fixed or free), *names):
            members = dict.fromkeys(name.partition(".")[0] for name, _, _ in free)
            remedy = (
                "One cache has one set of fields, target and head. Capture the new data with the "
                "other's settings, or cut both to the fields that they share with `speccache "
                "convert`. A Loader also reads a list of caches as one, with no merge."
                if fixed
                else f"To mix them all the same, give {' '.join(f'--allow {m}' for m in members)}."
            )
            heading = "These caches do not fit together:"
            raise IdentityError("\n".join([heading, *lines, remedy]), differences=lines)


def count_duplicates(caches: Sequence[Cache], allowed: Collection[str], reporter: Reporter) -> int:
    """Return how many samples repeat the tokens of one in an earlier cache. Refuse many."""
    holders: dict[str, Cache] = {}
    for cache in caches:
        for plan in cache.manifest.plans:
            if holders.setdefault(plan.id, cache) is not cache:
                raise PreflightError(
                    f"{holders[plan.id].store.name} and {cache.store.name} hold the same capture "
                    f"(of {plan.origin.get('data', 'the plan ' + plan.id)}). Leave one out."
                )
    keys: list[NDArray[np.uint64]] = []
    count = 0
    for number, cache in enumerate(caches, 1):
        with cache.explaining():
            own = np.fromiter(_token_keys(cache, f"read cache {number}", reporter), np.uint64)
        repeats = np.zeros(len(own), np.bool_)
        for earlier, theirs in zip(caches, keys, strict=False):
            shared = np.isin(own, theirs)
            share = max(shared.mean(), np.isin(theirs, own).mean()) if shared.any() else 0
            if share > _CHANCE_SHARE and DUPLICATES not in allowed:
                first = cache.sample_id(int(shared.argmax()))
                raise PreflightError(
                    f"{shared.sum():,} of the {len(own):,} samples of {cache.store.name} have the "
                    f"same tokens as one of {earlier.store.name}, first {first!r}. Leave those "
                    f"out with `speccache convert --samples`, or give --allow {DUPLICATES}."
                )
            repeats |= shared
        keys.append(own)
        count += int(repeats.sum())
    return count


def _contents(manifest: Manifest) -> dict[str, Any]:
    """Return what a manifest states once for all its samples."""
    weights = manifest.file(paths.WEIGHTS)
    return {
        **manifest.model_dump(mode="json", include={"target", "tokenizer", "head"}),
        "head_weights": weights and weights.checksum,
        "fields": [field.name for field in manifest.fields],
        "field": {field.name: field.model_dump(mode="json") for field in manifest.fields},
    }


def _identities(manifest: Manifest, allowed: Collection[str]) -> Iterator[dict[str, Any]]:
    for plan in manifest.plans:
        members = {_MODEL: plan.origin.get(_MODEL), **plan.identity}
        members["codec"] = ", ".join(manifest.lossy_codecs()) or "exact"
        free = {*_MAY_DIFFER, *allowed, *(() if members.get("generate") else _OF_A_POLICY)}
        yield {name: value for name, value in members.items() if name not in free}


def _token_keys(cache: Cache, stage: str, reporter: Reporter) -> Iterator[int]:
    """Yield a hash of each sample's token ids. The bits of its values vary with the batch."""
    for done, entry in enumerate(cache.manifest.shards, 1):
        with cache.store.open(entry.path) as file:
            file.require_size(entry.bytes)
            shard = ShardReader(file, cache.columns)
            if shard.description.entry != entry:
                raise DamagedFileError(entry.path, "its tail fails its checksum")
            for sample in shard:
                pieces = _piece_checksums(cache, sample, is_raw=entry.codec.name == "raw")
                yield xxhash.xxh3_64_intdigest("".join(pieces).encode())
        reporter.progress(stage, done, len(cache.manifest.shards), "shards")


def _piece_checksums(cache: Cache, sample: SampleReader, *, is_raw: bool) -> list[str]:
    column, record = cache.columns["input_ids"], sample.record
    *whole, last = record.chunks
    if is_raw and last <= PIECE_TOKENS and set(whole) <= {PIECE_TOKENS}:
        # The record has them, which spares a read for each sample.
        return [blocks[column.part][2] for blocks in record.blocks]
    ids = sample.prefetch([column]).column(column)
    starts = range(0, len(ids), PIECE_TOKENS)
    return [block_checksum(as_bytes(ids[start : start + PIECE_TOKENS])) for start in starts]
