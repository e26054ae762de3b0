"""Text to token ids, as a server would get them: the prompt alone, then what follows it."""

import json
import os
import re
from array import array
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tokenizers

from speccache_prompts.errors import BadRow

Ids: TypeAlias = "array[int]"
# Text this many times longer than the tokens that are kept is not worth its memory.
_CHARACTERS_PER_TOKEN = 32
_SPARE_TOKENS = 256


class Encoder:
    """A fast tokenizer's backend or a slow tokenizer, behind one interface."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        added: Mapping[int, Any],
        bos_id: int | None,
        stop_ids: tuple[int, ...],
    ) -> None:
        self._tokenizer = tokenizer
        self._fast = isinstance(tokenizer, tokenizers.Tokenizer)
        self.bos_id = bos_id
        self.stop_ids = stop_ids
        self.added = {
            number: str(token.content) for number, token in added.items() if token.content.strip()
        }
        every = "\0".join(self.added.values())
        normalizes = self._fast and _changes_text(tokenizer.normalizer)
        #: The added tokens at which the tokenizer splits a text first, so no merge crosses one.
        self.barriers = {
            number: text
            for number, text in self.added.items()
            if self._fast
            and not ((normalizes and added[number].normalized) or added[number].single_word)
            and every.count(text) == 1
        }
        special = [text for number, text in self.added.items() if added[number].special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(self, text: str, *, add_special_tokens: bool = False) -> Ids:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"U+{ord(text[error.start]):04X}"
            raise BadRow("the text holds half of a surrogate pair", half) from None
        if not self._fast:
            return array("i", self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
        # Skipping the offsets saves a quarter, unless the call starts the library's thread pool.
        if os.environ.get("TOKENIZERS_PARALLELISM") == "false":
            batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return array("i", batch[0].ids)
        return array("i", self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def decode_one(self, number: int) -> str:
        return self.added.get(number) or self.decode(array("i", [number]))

    def holds_special_token(self, text: str) -> bool:
        return self._special.search(text) is not None

    def without_special_tokens(self, text: str, ids: Ids) -> str:
        """Remove those that are among the text's ids. Others are ordinary text that spells one."""
        drawn = {self.added.get(number) for number in ids}
        return self._special.sub(lambda found: "" if found[0] in drawn else found[0], text)

    def clip(self, text: str, max_length: int | None) -> str:
        """Shorten a huge text to one whose first `max_length` tokens are the same."""
        if max_length is not None:
            needed = max_length + _SPARE_TOKENS
            head = text[: needed * _CHARACTERS_PER_TOKEN]
            if len(head) < len(text) and len(self.encode(head)) > needed:
                return head
        return text


class GrowingText:
    """Encodes texts that share their beginning, such as a conversation's prompts, in linear time.

    Each result equals `Encoder.encode` of the whole text, up to `max_length` and somewhat beyond.
    """

    def __init__(self, encoder: Encoder, max_length: int | None) -> None:
        self._encoder = encoder
        self._max_length = max_length
        self._text = ""
        self._ids: Ids = array("i")
        #: The character and the token at which some barriers of the last text start.
        self._marks: list[tuple[int, int]] = []

    def encode(self, text: str) -> Ids:
        if text == self._text:
            return self._ids
        barriers = self._encoder.barriers
        at, index = 0, 0
        while self._marks:
            start, token = self._marks.pop()
            if text.startswith(self._text[: start + len(barriers[self._ids[token]])]):
                at, index = start, token
                break
        rest = self._encoder.clip(text[at:], self._max_length)
        self._text = text[:at] + rest
        self._ids = self._ids[:index] + self._encoder.encode(rest)
        if index:
            self._marks.append((at, index))
        for token in range(len(self._ids) - 1, index, -1):
            if self._ids[token] in barriers:
                self._marks.append((self._text.rindex(barriers[self._ids[token]]), token))
                break
        return self._ids

    def continuation(self, prompt: str, prompt_ids: Ids, text: str) -> Ids:
        """Return the tokens with which a model that was given `prompt_ids` writes `text`."""
        if self._max_length is not None and len(prompt_ids) > self._max_length:
            return array("i")
        joint = self.encode(prompt + text)
        if joint[: len(prompt_ids)] == prompt_ids:
            return joint[len(prompt_ids) :]
        # A merge spans the boundary, which a model cannot do: its prompt is already tokens.
        # Encoded alone, `text` may gain a leading space, so it is also tried after a prefix.
        encoder = self._encoder
        text = encoder.clip(text, self._max_length)
        shared = max(common_length(joint, prompt_ids) - 1, 0)
        wanted = encoder.decode(joint[shared:])
        for prefix in ("", "\n", *list(encoder.barriers.values())[:1], "\0"):
            prefix_ids, ids = encoder.encode(prefix), encoder.encode(prefix + text)
            if ids[: len(prefix_ids)] == prefix_ids:
                written = encoder.decode(prompt_ids[shared:] + ids[len(prefix_ids) :])
                clipped = self._max_length is not None and len(joint) > self._max_length
                if written == wanted or (clipped and written[:256] == wanted[:256]):
                    return ids[len(prefix_ids) :]
        raise BadRow("the tokenizer cannot part the answer from the generation prompt")


def _changes_text(normalizer: Any) -> bool:
    return normalizer is not None and json.loads(normalizer.__getstate__()).get("normalizers") != []


def common_length(first: Ids, second: Ids) -> int:
    size = min(len(first), len(second))
    differs = np.flatnonzero(np.asarray(first)[:size] != np.asarray(second)[:size])
    return int(differs[0]) if len(differs) else size
