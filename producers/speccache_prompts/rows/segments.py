"""A row of formatted text, in segments that are supervised or not."""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from speccache_prompts.encoder import Encoder
from speccache_prompts.errors import BadRow
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.tokens import Tokens, parse_ids
from speccache_prompts.rows.values import decoded


@dataclass(frozen=True)
class Segment:
    text: str
    supervised: bool
    #: The text's tokens, where they are not those that the tokenizer would choose.
    ids: NDArray[np.int64] | None

    def encode(self, encoder: Encoder) -> NDArray[np.int64]:
        if self.ids is None:
            return np.array(encoder.encode(self.text), np.int64)
        in_range = ((self.ids >= 0) & (self.ids < 2**31)).all()
        if not in_range or encoder.decode(array("i", self.ids.tolist())) != self.text:
            raise BadRow(
                "a segment's 'input_ids' do not spell its 'text' with this tokenizer; to use the "
                "text, remove them",
                remedy="Check --model, or add --ignore-columns segments.input_ids",
            )
        return self.ids


@dataclass(frozen=True)
class Segments:
    parts: list[Segment]

    def tokens(self, encoder: Encoder) -> Tokens:
        """Each segment is tokenised alone, and no special token is added."""
        ids = [part.encode(encoder) for part in self.parts]
        mask = np.repeat([part.supervised for part in self.parts], [*map(len, ids)])
        return Tokens(np.concatenate(ids), mask)


def parse_segments(columns: Keys) -> Segments:
    given = decoded(columns.take("segments"), "the 'segments' column")
    if not (isinstance(given, list) and given and all(isinstance(item, dict) for item in given)):
        raise BadRow("the 'segments' column is not a list of objects")
    parts = []
    for keys in map(Keys, given):
        text, label, ids = keys.take("text"), keys.take_flag("label"), keys.take("input_ids")
        if not isinstance(text, str) or label is None:
            raise BadRow("a segment needs a 'text', and a 'label' of true or false")
        if unread := keys.unread():
            raise BadRow(
                "a segment has a key other than 'text', 'label' and 'input_ids'", unread[0]
            )
        parts.append(Segment(text, label, None if ids is None else parse_ids(ids)))
    return Segments(parts)
