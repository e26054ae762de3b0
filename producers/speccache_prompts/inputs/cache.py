"""A cache as data: its samples become rows of token ids and loss masks."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

import tokenizers

import speccache
from speccache import DamagedCacheError, NotACacheError, PreflightError
from speccache.plugin import CONVERSATION
from speccache_prompts.errors import BadRow, first_line
from speccache_prompts.inputs.raw_rows import RawRow
from speccache_prompts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from speccache import Dataset

# Enough of them to be told from a folder of data, whether the cache is complete or not.
_OWN_FILES = ("manifest.json", "plan.json", "merge.json")
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class CacheInput:
    location: str
    dataset: "Dataset"

    @classmethod
    def at(cls, given: str) -> Self | None:
        """Return None if the folder or URL holds no cache."""
        if "://" not in given:
            folder = Path(given).expanduser().resolve()
            if not any((folder / name).is_file() for name in _OWN_FILES):
                return None
            given = str(folder)
        try:
            return cls(given, speccache.Dataset(given, fields=(), source_format="speccache"))
        except NotACacheError:
            return None

    @property
    def name(self) -> str:
        return PurePosixPath(self.location).name

    @property
    def files(self) -> list[Path]:
        return []

    @cached_property
    def sha256(self) -> str:
        """The digest covers the tokens and masks, and a cache's files are too large to hash."""
        described = [self.dataset.manifest.digest, self.dataset.ids, self.dataset.sources]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def raw_rows(self) -> Iterator[RawRow]:
        name = self.name
        for index, length in enumerate(self.dataset.lengths.tolist()):
            yield RawRow(name, index + 1, partial(self._row, index), _CHARACTERS_PER_TOKEN * length)

    def _row(self, index: int) -> dict[str, Any] | BadRow:
        dataset = self.dataset
        try:
            return {
                "id": dataset.ids[index],
                "source": dataset.sources[index],
                **{name: values.tolist() for name, values in dataset[index].items()},
                "finish_reason": dataset.attributes(index).get("finish_reason"),
                CONVERSATION: dataset.conversation_hash(index),
            }
        except DamagedCacheError as error:
            remedy = "Run `speccache repair` on the cache in --data"
            return BadRow("the cache's sample is damaged", str(error.__context__ or error), remedy)

    def recorded(self, name: str) -> list[Any]:
        """Return a member of the identity, from each of the cache's captures."""
        return [plan.identity.get(name) for plan in self.dataset.manifest.plans]

    def check_tokenizer(self, tokenizer: Tokenizer | None, model: str) -> list[str]:
        """Refuse another tokenizer than the cache's. Return a warning if that cannot be told."""
        hashes = self.recorded("tokenizer")
        if tokenizer is not None and all(found == tokenizer.sha256() for found in hashes):
            return []
        # The hash also covers settings that do not change what an id means, such as the pad token.
        theirs, ours = self.dataset.tokenizer_json, tokenizer.to_json() if tokenizer else None
        if theirs and ours:
            difference = _difference(theirs, ours)
        elif tokenizer is not None and (theirs or any(hashes)):
            difference = "their files differ"
        else:
            lacking = self.name if tokenizer else model
            return [
                f"{lacking} has no tokenizer, so nothing shows that the token ids of {self.name} "
                f"are those of {model}. Go on only if they are."
            ]
        if difference:
            raise PreflightError(
                f"--data {self.location} was captured with another tokenizer than that of {model}: "
                f"{difference}. Check --model and --revision, or capture from the original data."
            )
        return []


def _difference(cached: str, ours: str) -> str | None:
    try:
        # Loaded and saved again, since versions of the library spell merges differently.
        both = [tokenizers.Tokenizer.from_str(text) for text in (cached, ours)]
    except Exception as error:  # The library raises nothing more specific.
        return f"the cache's cannot be loaded ({first_line(error)})"
    first, second = (tokenizer.get_vocab() for tokenizer in both)
    if first != second:
        token = min(token for token, _ in first.items() ^ second.items())
        ids = [vocabulary.get(token, "missing") for vocabulary in (first, second)]
        return f"the id of {token!r} is {ids[0]} there, and {ids[1]} here"
    merges = [json.loads(tokenizer.to_str())["model"].get("merges") for tokenizer in both]
    return None if merges[0] == merges[1] else "they have other merges"
