"""Turns each row into samples or a reject. This is all that a worker process does."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from speccache import CaptureSettings, Prompt, UsageError
from speccache.plugin import CONVERSATION, Reject, Turn, TurnError
from speccache_prompts.chat.answers import AnswerParser
from speccache_prompts.chat.builders import SampleBuilders
from speccache_prompts.chat.template import Template
from speccache_prompts.encoder import Encoder
from speccache_prompts.errors import RAISE_MAX_LENGTH, BadRow
from speccache_prompts.inputs.raw_rows import RawRow
from speccache_prompts.notices import Notice
from speccache_prompts.rows.conversation import Conversation
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.parse import Content, Row, parse_row
from speccache_prompts.rows.script import Script
from speccache_prompts.rows.segments import Segments
from speccache_prompts.rows.tokens import Tokens
from speccache_prompts.rows.values import is_blank, without

NO_SUPERVISED_TOKEN = "no token is supervised"
# A cache takes 1024 characters, and an id may gain the number of an answer.
_MAX_LABEL = 1000
#: Rows with their numbers in the whole data, from 1.
Batch = list[tuple[int, RawRow]]


@dataclass
class Outcome:
    """What became of one row. With no prompt, it is rejected."""

    id: str
    prompts: list[Prompt] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    notices: set[Notice] = field(default_factory=set)
    samples_cut: int = 0
    #: What was not read: its kind, such as "column", and its name.
    unread: set[tuple[str, str]] = field(default_factory=set)
    #: Warnings about the template, which is probed when the first conversation arrives.
    warnings: Sequence[str] = ()
    #: The `BadRow.remedy` of a rejected row.
    remedy: str = ""


class Preparer:
    def __init__(
        self,
        settings: CaptureSettings,
        *,
        vocab_size: int,
        encoder: Encoder | None,
        templates: Mapping[str, Template],
    ) -> None:
        self._settings = settings
        self._vocab_size = vocab_size
        self._encoder = encoder
        self._builders = None if encoder is None else SampleBuilders(settings, encoder, templates)

    def __call__(self, batch: Batch) -> list[Outcome]:
        return [self._prepare(number, raw) for number, raw in batch]

    def next_prompt(self, planned: Prompt, answers: Sequence[Sequence[int]]) -> Prompt:
        assert planned.turn and self._builders and self._encoder
        script = Script.loads(planned.turn.state)
        try:
            profile = self._builders.of(script.conversation).profile
            parser = AnswerParser(profile, self._encoder, script.conversation.tools)
            conversation = script.answered([parser.parse(answer) for answer in answers])
            (tokens,) = self._samples(conversation, Outcome(planned.id)).values()
            return self._to_answer(planned.id, planned.source, tokens, set())
        except BadRow as error:
            raise TurnError(label(": ".join(filter(None, [error.reason, error.detail])))) from None

    def _prepare(self, number: int, raw: RawRow) -> Outcome:
        outcome = Outcome(f"row-{number}")
        try:
            columns = Keys(functools.reduce(without, self._settings.ignore_columns, raw.row()))
            outcome.id = _column_label(columns, "id", "conversation_id", "uuid") or outcome.id
            row = parse_row(columns, needs_answer=not self._settings.generate)
            source = _column_label(columns, "source") or raw.source
            recorded = _recorded_conversation(columns)
            outcome.unread.update(("column", name) for name in columns.unread())
            if not self._settings.generate:
                self._add_samples(row, source, raw, outcome)
            elif self._settings.generate_turns == "all" and isinstance(row.content, Conversation):
                outcome.prompts = self._turns(Script.of(row.content), number, source, outcome)
            else:
                (tokens,) = self._samples(row.content, outcome).values()
                outcome.prompts = [self._to_answer(outcome.id, source, tokens, outcome.notices)]
            if recorded:
                outcome.prompts = [
                    replace(p, attributes={**p.attributes, **recorded}) for p in outcome.prompts
                ]
        except BadRow as error:
            rejects = [_reject(outcome.id, error, raw)]
            return Outcome(outcome.id, rejects=rejects, remedy=error.remedy)
        return outcome

    def _add_samples(self, row: Row, source: str, raw: RawRow, outcome: Outcome) -> None:
        """Reject a split row's samples one by one, and the row itself if none is left."""
        samples, errors = self._samples(row.content, outcome), []
        ending = "" if Notice.ANSWERS_CUT_OFF in outcome.notices else label(row.finish_reason)
        for answer, tokens in samples.items():
            name = outcome.id if len(samples) == 1 else f"{outcome.id}#{answer}"
            try:
                kept = self._checked(tokens)
            except BadRow as error:
                errors.append(error)
                outcome.rejects.append(_reject(name, error, raw))
                continue
            cut = len(kept.ids) < len(tokens.ids)
            outcome.samples_cut += cut
            ends = ending and answer == max(samples) and not cut
            attributes = {"finish_reason": ending} if ends else {}
            prompt = Prompt(name, kept.ids, kept.mask, source=source, attributes=attributes)
            outcome.prompts.append(prompt)
        if not outcome.prompts:
            raise errors[0]

    def _turns(self, script: Script, number: int, source: str, outcome: Outcome) -> list[Prompt]:
        """Plan a prompt for each answer. Rendering placeholders finds a row's errors early."""
        limit, prompts = self._settings.max_length, list[Prompt]()
        for turn, part in enumerate(script.turns(), 1):
            (tokens,) = self._samples(part.conversation, outcome).values()
            if prompts and limit is not None and len(tokens.ids) >= limit:
                outcome.notices.add(Notice.ANSWERS_CUT_OFF)
                break
            name = f"{outcome.id}#{turn}" if script.slots else outcome.id
            prompt = self._to_answer(name, source, tokens, outcome.notices)
            earlier = sum(before.max_new_tokens for before in prompts)
            if limit is not None:
                earlier = min(earlier, limit - prompt.planned_length)
            state = part.dumps() if prompts else ""
            prompts.append(replace(prompt, turn=Turn(number, turn, earlier, state)))
        return prompts

    def _samples(self, row: Content, outcome: Outcome) -> dict[int, Tokens]:
        if isinstance(row, Tokens):
            if self._has_two_bos(row):
                outcome.notices.add(Notice.DOUBLED_BOS)
            return {1: row}
        if self._encoder is None or self._builders is None:
            raise UsageError(
                f"{self._settings.model} has no tokenizer, which row {outcome.id} needs. Put the "
                "tokenizer's files beside the weights, or give rows of input_ids and loss_mask."
            )
        if isinstance(row, Segments):
            texts = [part.text for part in row.parts]
            if len(texts) > 1 and not any(map(self._encoder.holds_special_token, texts)):
                outcome.notices.add(Notice.NO_SPECIAL_TOKEN)
            tokens = row.tokens(self._encoder)
            generate = self._settings.generate
            return self._samples(tokens.without_last_answer() if generate else tokens, outcome)
        if isinstance(row, str):
            samples = {1: self._plain_text(row, self._encoder, outcome.notices)}
        else:
            builder = self._builders.of(row)
            outcome.warnings = builder.profile.warnings
            outcome.unread.update(("message key", key) for key in row.unread)
            outcome.unread.update(
                ("template option", name)
                for name, value in row.options.items()
                if name not in builder.profile.template.words and not is_blank(value)
            )
            if self._settings.generate:
                samples = {1: builder.prompt(row, outcome.notices)}
            else:
                samples = builder.samples(row, outcome.notices)
        for answer, tokens in samples.items():
            if self._has_two_bos(tokens):
                outcome.notices.add(Notice.DOUBLED_BOS)
                samples[answer] = Tokens(tokens.ids[1:], tokens.mask[1:])
        return samples

    def _has_two_bos(self, tokens: Tokens) -> bool:
        bos = None if self._encoder is None else self._encoder.bos_id
        return list(tokens.ids[:2]) == [bos, bos]

    def _plain_text(self, text: str, encoder: Encoder, notices: set[Notice]) -> Tokens:
        if not text.strip():
            raise BadRow("the text is empty")
        bos = "" if encoder.bos_id is None else encoder.decode_one(encoder.bos_id)
        formatted = bool(bos) and text.startswith(bos)
        clipped = encoder.clip(text, self._settings.max_length)
        ids = np.array(encoder.encode(clipped, add_special_tokens=not formatted), np.int32)
        if self._settings.generate:
            return Tokens.unsupervised(ids)
        if encoder.holds_special_token(text.removeprefix(bos)):
            notices.add(Notice.PREFORMATTED_TEXT)
        mask = np.ones(len(ids), np.bool_)
        mask[:2] = ~np.logical_and.accumulate(ids[:2] == encoder.bos_id)
        return Tokens(ids, mask)

    def _to_answer(self, name: str, source: str, tokens: Tokens, notices: set[Notice]) -> Prompt:
        """A prompt is never cut: the target would answer another question."""
        ids = self._in_vocabulary(tokens.ids)
        if not len(ids):
            raise BadRow("the prompt has no tokens")
        room, limit = self._settings.max_new_tokens or 0, self._settings.max_length
        if limit is not None and len(ids) + room > limit:
            if (room := limit - len(ids)) < 1:
                raise BadRow(
                    "the prompt leaves no room for an answer within --max-length",
                    remedy=RAISE_MAX_LENGTH,
                )
            notices.add(Notice.LESS_ROOM)
        return Prompt(name, ids, tokens.mask, source=source, max_new_tokens=room)

    def _in_vocabulary(self, ids: NDArray[np.integer]) -> NDArray[np.int32]:
        if len(outside := ids[(ids < 0) | (ids >= self._vocab_size)]):
            raise BadRow(
                "a token id is outside the target's vocabulary",
                f"{outside[0]}, and the target has {self._vocab_size:,} ids",
            )
        return ids.astype(np.int32)

    def _checked(self, tokens: Tokens) -> Tokens:
        """Truncate to the maximum length, and check that enough tokens are still supervised."""
        limit, least = self._settings.max_length, self._settings.min_supervised_tokens
        ids, mask = self._in_vocabulary(tokens.ids[:limit]), tokens.mask[:limit]
        supervised = int(mask.sum())
        if supervised < least:
            cut = " within --max-length" if len(ids) < len(tokens.ids) else ""
            remedy = RAISE_MAX_LENGTH if cut else ""
            if not supervised:
                raise BadRow(NO_SUPERVISED_TOKEN + cut, f"{len(ids):,} tokens", remedy)
            raise BadRow(
                f"fewer tokens than --min-supervised-tokens are supervised{cut}",
                f"{supervised:,} of {len(ids):,} tokens",
                remedy,
            )
        return Tokens(ids, mask.copy())


def _reject(name: str, error: BadRow, raw: RawRow) -> Reject:
    reason, detail, file = map(label, (error.reason, error.detail, raw.file))
    return Reject(id=name, reason=reason, detail=detail, file=file, line=raw.line)


def _recorded_conversation(columns: Keys) -> dict[str, str]:
    """A sample that comes from a cache keeps its side of a split."""
    text = columns.take_text(CONVERSATION)
    if text is not None and not re.fullmatch(r"[0-9a-f]{16}", text):
        raise BadRow(f"{CONVERSATION!r} is not 16 hex digits; remove it")
    return {CONVERSATION: text} if text else {}


def _column_label(columns: Keys, *names: str) -> str:
    for name in names:
        if (value := columns.take(name)) is None:
            continue
        if isinstance(value, float) and value.is_integer():  # As pandas writes a column with gaps.
            value = int(value)
        if value != "" and value == value:
            return label(value.hex() if isinstance(value, bytes) else str(value))
    return ""


def label(text: str) -> str:
    """Shorten text to fit a cache's records. A hash keeps different long texts distinct."""
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_LABEL:
        return text
    return f"{text[: _MAX_LABEL - 19]}...{hashlib.sha256(text.encode()).hexdigest()[:16]}"
