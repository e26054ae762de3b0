"""Makes a plan from prompts. It is deterministic: the world size and the time do not matter."""

import contextlib
import gzip
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.codecs.prefixes import count_repeated
from speccache.errors import DamagedFileError, IdentityError, PreflightError, UsageError
from speccache.format import paths
from speccache.format.codec import CODECS, Codec
from speccache.format.documents import Plan, PlannedShard, Totals, seal
from speccache.format.fields import columns_of
from speccache.format.hashing import PIECE_TOKENS, canonical_json, checksum
from speccache.format.identity import ROW_PARSER, TOKENS, join_identity, require_same
from speccache.format.limits import MAX_DOCUMENT_BYTES, MAX_SHARD_ENTRIES
from speccache.reading.attachments import parse_config
from speccache.reporting import Reporter, terms
from speccache.writing.prompts import Prompt, PromptSource
from speccache.writing.recipe import Recipe
from speccache.writing.sizes import SizeModel
from speccache.writing.spool import Entry, Spool

_DEFAULT_SHARDS = 1024
_MIN_SHARD_BYTES = 64 << 20
_MAX_SHARD_BYTES = 2 << 30
# Two groups of 64 shards then fit the quarter of a window that comes and goes.
_SHARDS_IN_A_WINDOW, _LEAST_WINDOW_SHARD_TOKENS = 600, 1024
# Whatever size is asked for, these bound a shard's prompts and its description in memory.
_MAX_SHARD_TOKENS = 1 << 25
_MAX_SHARD_BLOCKS = 1 << 20
# The framing is predicted closely, not exactly, so a bound allows one part in this many more.
_FRAMING_MARGIN = 500
# The most that the manifest takes to list a shard, and to give the error of one of its columns.
_ENTRY_BYTES, _ROW_ERROR_BYTES = 320, 96
# Shared prefixes are counted in this many shards, among this many entries of each.
_SAMPLED_SHARDS, _SAMPLED_ENTRIES = 8, 2048
_DECIDES_SHARDS = {
    "identity",
    "fields",
    "codec",
    "target",
    "tokenizer",
    "has_head",
    "forward_tokens",
    "shards",
}


@dataclass(frozen=True)
class Preparation:
    """A plan, and the entries of each of its shards."""

    plan: Plan
    spool: Spool
    groups: list[NDArray[np.int64]]
    #: Of a new plan: the size to expect under each codec.
    bytes_by_codec: dict[str, int] = field(default_factory=dict)
    #: Of a new plan: its size should no prefix be shared.
    unshared_bytes: int = 0
    #: Each shard's expected size under `raw`.
    raw_bytes: list[int] = field(default_factory=list)


class PlainPrompts(PromptSource):
    """An iterable as a source. It has no identity of its own, so a resume reads it again."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = entries
        self._replay: Spool | None = None

    def identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        return {}

    def read(self, reporter: Reporter) -> Iterator[Entry]:
        if not isinstance(self._entries, Iterator):
            return iter(self._entries)
        # An iterator can be read only once.
        if self._replay is None:
            self._replay = Spool(None, None)
            for entry in self._entries:
                self._replay.add(entry)
        return map(self._replay.entry, range(len(self._replay)))


class Planner:
    def __init__(
        self,
        folder: str,
        prompts: PromptSource | Iterable[Entry],
        recipe: Recipe,
        seed: int | None,
        shard_tokens: int | None,
        codec: Codec,
        window_bytes: int | None = None,
    ) -> None:
        self.source = prompts if isinstance(prompts, PromptSource) else PlainPrompts(prompts)
        self.recipe = recipe
        self._folder = folder
        self._seed = seed
        self._codec = codec
        self._shard_tokens = shard_tokens
        self._window_bytes = window_bytes
        self._fields = recipe.stored_fields()
        self._sizes = SizeModel(list(columns_of(self._fields).values()))
        self._origin = {
            name: value.encode(errors="replace").decode()
            for name, value in {**recipe.origin, **self.source.origin}.items()
        }

    @cached_property
    def attachments(self) -> dict[str, bytes]:
        """The files that the cache keeps as they are, by path."""
        files = {}
        if self.recipe.target_config is not None:
            files[paths.CONFIG] = self.recipe.target_config.encode()
            try:
                parse_config(files[paths.CONFIG])
            except DamagedFileError as error:
                raise UsageError(f"The recipe's target_config {error.cause}.") from None
        if (tokenizer := self.source.tokenizer_json()) is not None:
            packed = gzip.compress(tokenizer.encode(), compresslevel=6, mtime=0)
            # Byte 9 names the operating system, which Python's versions fill in differently.
            files[paths.TOKENIZER] = packed[:9] + b"\xff" + packed[10:]
        return files

    def check(self, plan: Plan, reporter: Reporter) -> None:
        """Refuse a plan of another identity.

        The prompts are read for that only if they are plain, or another parser planned them.
        """
        cached = {name: value for name, value in plan.identity.items() if name != TOKENS}
        require_same(self._folder, cached, self._identify(plan.identity))
        ours = plan.model_copy(update=self._described(self._codec))
        require_same(self._folder, _description(plan), _description(ours))
        if isinstance(self.source, PlainPrompts):
            with self.prepare(plan, None, reporter):
                pass
        elif self._parser_changed(plan):
            self._check_rows(plan, reporter)
        for name, now in self._origin.items():
            if name != ROW_PARSER and (before := plan.origin.get(name, now)) != now:
                reporter.note(f"The {name} was {before} and is now {now}: the content is the same.")
        if self._shard_tokens not in (None, plan.shard_tokens):
            reporter.note(f"Keeping the plan's shards of {plan.shard_tokens:,} tokens.")

    @contextlib.contextmanager
    def prepare(
        self,
        existing: Plan | None,
        scratch: Path | None,
        reporter: Reporter,
        pinned: Mapping[str, JsonValue] | None = None,
        lost: str | None = None,
    ) -> Iterator[Preparation]:
        """Read the prompts, and make a plan or check them against the one that `check` passed.

        `pinned` is the identity of a lost plan that is to be made again, and `lost` its id.
        """
        identity = self._identify(pinned or {}) if existing is None else existing.identity
        vocab_size = self.recipe.target.vocab_size if self.recipe.target else None
        with contextlib.closing(Spool(scratch, vocab_size)) as spool:
            for entry in self.source.read(reporter):
                spool.add(entry)
            order = _order(spool, self._seed)
            lengths = np.array(spool.lengths, np.int64)[order]
            identity = identity | {TOKENS: spool.tokens_hash(order[lengths > 0])}
            if existing is None:
                if not lengths.any():
                    raise PreflightError("There is no sample to capture. Check the data.")
                make = partial(self._make_plan, identity, spool, order, lengths)
                made = make(self._codec, self.recipe.pack_tokens)
                if lost not in (None, made.plan.id):
                    # An earlier release may have made it, with its codec and its shards' size.
                    earlier = make(self._codec.first_version(), 0)
                    made = earlier if earlier.plan.id == lost else made
                yield made
                return
            advice = {}
            if self._parser_changed(existing):
                before = existing.totals
                advice["advice"] = _parsed_otherwise(
                    f"They gave {before.samples:,} sample(s) with {before.supervised_tokens:,} "
                    f"supervised tokens and {before.rejected:,} reject(s), and now give "
                    f"{np.count_nonzero(lengths):,} with {spool.supervised_tokens:,} and "
                    f"{spool.reject_reasons.total():,}."
                )
            require_same(self._folder, existing.identity, identity, **advice)
            counts = [shard.samples + shard.rejects for shard in existing.shards]
            groups = _split(spool, order, np.cumsum(counts)[:-1].tolist())
            planned = checksum(*(shard.prompts.encode() for shard in existing.shards))
            found = checksum(*(spool.entries_hash(group).encode() for group in groups))
            name = "the hash of sample ids, sources and rejects"
            require_same(self._folder, {name: planned}, {name: found}, **advice)
            yield Preparation(existing, spool, groups, raw_bytes=self._raw_bytes(spool, groups))

    def _parser_changed(self, plan: Plan) -> bool:
        ours = self.source.origin.get(ROW_PARSER)
        return ours is not None and ours != plan.origin.get(ROW_PARSER)

    def _check_rows(self, plan: Plan, reporter: Reporter) -> None:
        """Check the rows against the plan, which a resume from prepared/ would otherwise trust."""
        reporter.note("Another version of speccache began this capture. Checking its rows.")
        try:
            with self.prepare(plan, None, reporter):
                pass
        except IdentityError:
            raise
        except PreflightError as error:
            raise IdentityError(
                f"{self._folder} holds a capture whose identity cannot be confirmed, and was left "
                f"as it is. {_parsed_otherwise(str(error))}"
            ) from None

    def _identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        source = self.source.identify(pinned)
        return join_identity(self._fields, {"seed": self._seed}, self.recipe.identity, source)

    def _described(self, codec: Codec) -> dict[str, Any]:
        return {
            "fields": self._fields,
            "codec": codec,
            "target": self.recipe.target,
            "tokenizer": self.source.tokenizer,
            "has_head": self.recipe.head_bytes > 0,
        }

    def _make_plan(
        self,
        identity: dict[str, JsonValue],
        spool: Spool,
        order: NDArray[np.int64],
        lengths: NDArray[np.int64],
        codec: Codec,
        pack_tokens: int,
    ) -> Preparation:
        predicting = np.array(spool.predicting_rows, np.int64)
        tensor_bytes = self._sizes.tensor_bytes(lengths, predicting[order])
        shard_tokens = self._shard_tokens or default_shard_tokens(
            int(lengths.sum()), tensor_bytes, pack_tokens
        )
        if self._window_bytes and not self._shard_tokens:
            shard_tokens = self._fit_window(shard_tokens, int(lengths.sum()), tensor_bytes)
        later = set(np.flatnonzero(np.array(spool.turn_numbers)[order] > 1).tolist())
        cuts = list(cut_shards(lengths.tolist(), shard_tokens, self._sizes.parts, later))
        lossy = sum(c.hidden and codec.lossy for c in columns_of(self._fields).values())
        most_shards = MAX_DOCUMENT_BYTES // (_ENTRY_BYTES + lossy * _ROW_ERROR_BYTES)
        if len(cuts) >= most_shards:
            raise PreflightError(
                f"That makes {len(cuts) + 1:,} shards; a manifest can list {most_shards:,}. "
                "Raise --shard-tokens."
            )
        groups = _split(spool, order, cuts)
        spooled_lengths = np.array(spool.lengths, np.int64)
        shards, raw_bytes = [], self._raw_bytes(spool, groups)
        shard_bytes = sum(raw_bytes)
        for group in groups:
            group_lengths = spooled_lengths[group]
            samples = int(np.count_nonzero(group_lengths))
            shards.append(
                PlannedShard(
                    samples=samples,
                    rejects=len(group) - samples,
                    tokens=int(group_lengths.sum()),
                    prompts=spool.entries_hash(group),
                )
            )
        report = self.source.report()
        plan = Plan(
            id="0" * 32,
            identity=identity,
            origin=self._origin,
            shard_tokens=shard_tokens,
            forward_tokens=self.recipe.forward_tokens,
            generates=spool.generates,
            bytes_are_upper_bound=spool.generates or self._sizes.overestimates,
            totals=Totals(
                samples=int(np.count_nonzero(lengths)),
                tokens=int(lengths.sum()),
                supervised_tokens=spool.supervised_tokens,
                rejected=spool.reject_reasons.total(),
            ),
            planned_bytes=0,
            input_counts=dict(report.counts),
            input_reject_reasons=dict(spool.reject_reasons.most_common(32)),
            input_warnings=report.warnings,
            shards=(),
            **self._described(codec),
        )
        # Without the parser's version, so that a repair makes an older cache's lost plan exactly.
        origin = {name: value for name, value in self._origin.items() if name != ROW_PARSER}
        plan_bytes = len(seal(plan.model_copy(update={"origin": origin})))
        other_bytes = self._sizes.other_bytes(plan_bytes) + self.recipe.head_bytes
        planned_bytes = shard_bytes + other_bytes + sum(map(len, self.attachments.values()))
        if plan.bytes_are_upper_bound:
            planned_bytes += shard_bytes // _FRAMING_MARGIN + 1024
        repeated = _repeated_share(spool, groups)
        tokens = plan.totals.tokens
        saved = partial(self._sizes.saved_bytes, supervised=spool.supervised_tokens / tokens)
        by_codec = {
            str(each): planned_bytes - saved(each, tokens, repeated)
            for each in (*map(Codec.parse, (*CODECS, "compact:draft")), codec)
        }
        unshared, planned_bytes = planned_bytes - saved(codec, tokens, 0), by_codec[str(codec)]
        plan = plan.model_copy(update={"shards": tuple(shards), "planned_bytes": planned_bytes})
        plan_id = checksum(canonical_json(plan.model_dump(mode="json", include=_DECIDES_SHARDS)))
        plan = plan.model_copy(update={"id": plan_id})
        return Preparation(plan, spool, groups, by_codec, unshared, raw_bytes)

    def _raw_bytes(self, spool: Spool, groups: list[NDArray[np.int64]]) -> list[int]:
        parts = (spool.lengths, spool.predicting_rows, spool.text_bytes)
        lengths, predicting, text = (np.array(part, np.int64) for part in parts)
        return [self._sizes.shard_bytes(lengths[g], predicting[g], text[g]) for g in groups]

    def _fit_window(self, shard_tokens: int, tokens: int, tensor_bytes: int) -> int:
        """Make shards that mix well in a window, unless that may hold the ordinary cache."""
        assert self._window_bytes is not None
        # Shared prefixes, and states that compress well, can halve a codec's estimate.
        least = tensor_bytes - self._sizes.saved_bytes(self._codec, tokens, 0.5)
        if least <= self._window_bytes:
            return shard_tokens
        fitting = self._window_bytes * tokens // (_SHARDS_IN_A_WINDOW * tensor_bytes)
        fitting -= fitting % self.recipe.pack_tokens if 0 < self.recipe.pack_tokens < fitting else 0
        return min(shard_tokens, max(fitting, _LEAST_WINDOW_SHARD_TOKENS))


def _parsed_otherwise(facts: str) -> str:
    return (
        "Another version of speccache began it, and this one reads some of its rows differently. "
        f"{facts} Give a new {terms().out} folder, or finish it with the version that began it."
    )


def default_shard_tokens(total_tokens: int, total_bytes: int, pack_tokens: int = 0) -> int:
    share = min(max(total_bytes // _DEFAULT_SHARDS, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    tokens, most = (
        max(1, size * total_tokens // total_bytes) for size in (share, _MAX_SHARD_BYTES)
    )
    if not pack_tokens:
        return tokens
    # A forward never spans shards, and sharded ranks wait for the largest forward of each step.
    return min(max(tokens - tokens % pack_tokens, pack_tokens), most)


def cut_shards(
    lengths: Sequence[int], shard_tokens: int, parts: int, later_turns: Container[int] = ()
) -> Iterator[int]:
    """Yield the entry at which each shard after the first starts. A reject has length 0.

    The entries in `later_turns` stay in the shard of the entry before them.
    """
    most_tokens = min(shard_tokens, _MAX_SHARD_TOKENS)
    tokens = entries = blocks = 0
    starts = (position for position in range(len(lengths) + 1) if position not in later_turns)
    for position, end in itertools.pairwise(starts):
        joined = lengths[position:end]
        length, more_blocks = sum(joined), parts * sum(-(-n // PIECE_TOKENS) for n in joined)
        overflows = tokens + length > most_tokens or blocks + more_blocks > _MAX_SHARD_BLOCKS
        if entries + len(joined) > MAX_SHARD_ENTRIES or (tokens and length and overflows):
            yield position
            tokens = entries = blocks = 0
        tokens, entries, blocks = tokens + length, entries + len(joined), blocks + more_blocks


def _split(spool: Spool, order: NDArray[np.int64], cuts: list[int]) -> list[NDArray[np.int64]]:
    """Return each shard's entries: all first turns, then all second turns, and so on."""
    turns = np.array(spool.turn_numbers)
    return [group[np.argsort(turns[group], kind="stable")] for group in np.split(order, cuts)]


def _repeated_share(spool: Spool, groups: list[NDArray[np.int64]]) -> float:
    """Estimate the share of the tokens that repeat a prefix within their shard."""
    repeated = tokens = 0
    for group in groups[:: -(-len(groups) // _SAMPLED_SHARDS)]:
        entries = map(spool.entry, group[:_SAMPLED_ENTRIES].tolist())
        prompts = [entry for entry in entries if isinstance(entry, Prompt)]
        repeated += count_repeated([prompt.input_ids for prompt in prompts])
        tokens += sum(prompt.planned_length for prompt in prompts)
    return repeated / max(tokens, 1)


def _order(spool: Spool, seed: int | None) -> NDArray[np.int64]:
    """A conversation's turns stay together, since they share the first one's key."""
    count = len(spool)
    if seed is None:
        return np.arange(count)
    # Sorting by a hash, unlike a random generator, gives one order in every numpy version.
    keys = (xxhash.xxh3_64_intdigest(b"%d:%d" % (seed, number)) for number in itertools.count())
    first_turns = np.arange(count) - np.array(spool.turn_numbers) + 1
    return np.argsort(np.fromiter(keys, np.uint64, count)[first_turns], kind="stable")


def _description(plan: Plan) -> dict[str, Any]:
    members = plan.model_dump(mode="json", include={"target", "tokenizer", "has_head"})
    # By its spelling, since a cache keeps the version of the codec that it was begun with.
    members["codec"] = str(plan.codec)
    return members | {field.name: field.model_dump(mode="json") for field in plan.fields}
