"""Gives a language model the target's vocabulary in place of its own."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from transformers.convert_slow_tokenizer import bytes_to_unicode

from speccache import Dataset, UsageError
from speccache_objectives import real_vocab_size

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def swap_vocabulary(model: Any, tokenizer: Any, dataset: Dataset) -> Any:
    """Rebuild the model's embedding and head for the cache's tokenizer, and return that."""
    info, target_info = dataset.manifest.tokenizer, dataset.manifest.target
    if dataset.tokenizer_json is None or info is None:
        raise UsageError(
            "--swap-vocabulary needs the target's tokenizer, and the cache lacks it. Add it with "
            "`speccache convert --model`."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            "--swap-vocabulary needs a --draft-model that has a tokenizer.json. Give another."
        )
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    handled = {id(table) for table in (embedding.weight, *head.parameters())}
    for name, table in model.state_dict(keep_vars=True).items():
        if table.shape[:1] == embedding.weight.shape[:1] and id(table) not in handled:
            raise UsageError(
                f"--swap-vocabulary rebuilds only the embedding and the head, and the draft's "
                f"{name} has a row for each token too. Give another --draft-model."
            )
    target = Tokenizer.from_str(dataset.tokenizer_json)
    size = target_info.vocab_size if target_info else real_vocab_size(dataset.manifest)
    rebuild_rows(model, _pieces(tokenizer.backend_tokenizer, target, size))

    special = {"bos": info.bos_id, "pad": info.pad_id, "eos": next(iter(info.eos_ids), None)}
    model.config.get_text_config().update({f"{name}_token_id": n for name, n in special.items()})
    # The old padding row is another token now, which would get no gradient.
    model.get_input_embeddings().padding_idx = None
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=info.bos_id, pad_token_id=info.pad_id, eos_token_id=[*info.eos_ids] or None
    )
    tokens = {
        f"{name}_token": target.id_to_token(n) for name, n in special.items() if n is not None
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=target, **tokens)


@torch.no_grad()
def rebuild_rows(model: Any, sources: Sequence[Sequence[int]]) -> None:
    """Make row i of the embedding and the head the mean of their rows `sources[i]`.

    A row without sources gets the mean of all that are used, so its logit is never the best.
    """
    ids = torch.tensor([row for rows in sources for row in rows], dtype=torch.int64)
    counts = torch.tensor([len(rows) for rows in sources])

    def means(table: Tensor) -> Tensor:
        matrix = table.view(len(table), -1)
        rows = functional.embedding_bag(ids, matrix, counts.cumsum(0) - counts, mode="mean")
        rows[counts == 0] = rows[counts > 0].mean(0)
        return rows.view(-1, *table.shape[1:])

    def tables() -> list[Tensor]:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        return [embedding.weight, *head.parameters()]

    rebuilt = [means(table) for table in tables()]
    model.resize_token_embeddings(len(sources), mean_resizing=False)
    for table, rows in zip(tables(), rebuilt, strict=True):
        table.copy_(rows)


def _pieces(draft: Tokenizer, target: Tokenizer, size: int) -> list[list[int]]:
    """For each of the target's rows, the draft's tokens that spell the same bytes."""
    own, own_ids, target_ids = _spellings(draft), draft.get_vocab(), target.get_vocab()
    # Where a byte has a token of its own and a fallback token, text is encoded with the former.
    fallbacks_first = sorted(own, key=lambda token: (not _BYTE_TOKEN.fullmatch(token), token))
    known = {own[token]: own_ids[token] for token in fallbacks_first}
    pieces = {
        target_ids[token]: (
            [own_ids[token]] if own.get(token) == text else list(_longest_matches(text, known))
        )
        for token, text in _spellings(target).items()
    }
    return [pieces.get(row, []) for row in range(size)]


def _spellings(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Each token's bytes, since byte-level BPE and SentencePiece name the same text differently."""
    stages = json.loads(tokenizer.to_str())
    is_byte_level = '"ByteLevel"' in json.dumps([stages["pre_tokenizer"], stages["decoder"]])

    def spell(token: str) -> bytes:
        if is_byte_level and _BYTE_OF.keys() >= set(token):
            return bytes(_BYTE_OF[character] for character in token)
        byte = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("\u2581", " ").encode()

    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    spellings = {token: spell(token) for token in tokenizer.get_vocab()}
    return spellings | {token: token.encode() for token in added}


def _longest_matches(text: bytes, known: dict[bytes, int]) -> Iterator[int]:
    """A tokenizer cannot split a token: it may add a space, and takes only whole characters."""
    while text:
        length = next((n for n in range(len(text), 0, -1) if text[:n] in known), 0)
        if length:
            yield known[text[:length]]
        text = text[length or 1 :]
