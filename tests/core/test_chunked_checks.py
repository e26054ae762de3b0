"""validate works chunk by chunk. Its verdicts must be those on whole samples."""

import pytest
import torch

import speccache
from speccache.writing import shard_sink, shard_writer
from tests.support.caches import hidden, make_prompts, make_values, same_bits, write_cache

FIELDS, PROMPTS = hidden(layers=(-1, 2)), make_prompts([600])


@pytest.mark.parametrize(
    ("slot", "tokens", "row", "cause"),
    [
        (
            1,
            599,
            [1, 2, 3, -torch.inf] * 2,
            "NaN or Inf values in aux_hidden.2, first at token 599",
        ),
        (1, 300, [0.0, -0.0] * 4, "an all-zero state in aux_hidden.2, first at token 300"),
        (1, 256, [3] * 8, "a constant state in aux_hidden.2, first at token 256"),
        (1, 256, [3] * 7 + [1], None),
        (0, slice(256, 512), [0] * 8, None),
        (0, slice(None), [0] * 8, "an all-zero state in aux_hidden.-1, first at token 0"),
    ],
)
def test_a_value_is_judged_and_placed_in_its_sample(
    tmp_path, monkeypatch, slot, tokens, row, cause
):
    values = make_values(FIELDS, PROMPTS[0])
    values["aux_hidden"][tokens, slot] = torch.tensor(row).bfloat16()
    monkeypatch.setattr(shard_sink, "find_invalid_value", lambda *arguments: None)
    write_cache(tmp_path, PROMPTS, FIELDS, values=lambda *arguments: values)
    causes = [problem.cause for problem in speccache.validate(tmp_path).problems]
    assert causes == ([cause] if cause else [])


@pytest.mark.parametrize("chunk_tokens", [100, 1000])
def test_another_writers_chunks_are_as_good(tmp_path, monkeypatch, chunk_tokens):
    monkeypatch.setattr(shard_writer, "PIECE_TOKENS", chunk_tokens)
    monkeypatch.setattr(shard_writer, "_hashes_its_blocks", lambda column: False)
    write_cache(tmp_path, PROMPTS, FIELDS)
    assert speccache.validate(tmp_path).valid
    (batch,) = speccache.Loader(speccache.Dataset(tmp_path), max_length=550)
    assert same_bits(batch["aux_hidden"][0], make_values(FIELDS, PROMPTS[0])["aux_hidden"][:550])
