"""Hidden states with a target's habits, and caches of them."""

import zlib

import numpy as np
import torch

import speccache
from speccache import Prompt
from speccache.codecs.hidden import encode as encode_block
from speccache.format.codec import Codec
from speccache.format.fields import columns_of
from tests.support.caches import VOCABULARY, hidden, make_values, write_cache

WIDTH = 100
CODED = ["lossless", "int8", "compact"]
#: The most that a mean row error may be.
ERRORS = {"lossless": 0, "int8": 0.006, "compact": 0.011, "compact:2%": 0.022}


def states(token_ids, width=WIDTH, columns=3):
    """[tokens, columns, width], where a row depends only on the tokens up to it."""
    fixed = np.random.default_rng(0)
    means, spreads = fixed.normal(size=width), np.exp(fixed.normal(size=width) / 2)
    embedding = fixed.normal(size=(VOCABULARY, width))
    rows, prefix = [], 0
    for token in np.asarray(token_ids).tolist():
        prefix = zlib.crc32(b"%d " % token, prefix)
        noise = np.random.default_rng(prefix).normal(size=(columns, width)).cumsum(0)
        rows.append(means + spreads * (embedding[token] + noise / 2))
    return torch.from_numpy(np.array(rows, np.float32))


def encode(codec, field, values):
    """The block of one chunk in a field's first column."""
    column = next(iter(columns_of([field]).values()))
    return bytes(
        encode_block(Codec.parse(codec), column, values.copy(), None, np.ones(len(values))).data
    )


def prompt(name, token_ids):
    token_ids = np.asarray(token_ids)
    return Prompt(name, token_ids, np.arange(len(token_ids)) >= len(token_ids) // 2)


def write(folder, prompts, codec, given=None, *, dtype="bfloat16", more=(), **options):
    """Write `given(prompt)`, as from `states`. Return what was given, in the dtype, by sample."""
    given = given or (lambda prompt: states(prompt.input_ids))
    written = {p.id: given(p).to(getattr(torch, dtype)) for p in prompts if isinstance(p, Prompt)}
    _, columns, width = next(iter(written.values())).shape

    def values(fields, prompt):
        rows = written[prompt.id]
        return make_values(more, prompt) | {"aux_hidden": rows[:, :-1], "last_hidden": rows[:, -1]}

    fields = [*hidden(dtype, tuple(range(columns - 1)), width), *more]
    write_cache(folder, prompts, fields, values=values, codec=codec, **options)
    return list(written.values())


def read(folder):
    return [
        torch.cat([sample["aux_hidden"], sample["last_hidden"][:, None]], 1)
        for sample in speccache.Dataset(folder)
    ]


def row_errors(given, decoded):
    """[tokens, columns]"""
    given, decoded = torch.cat(given).double(), torch.cat(decoded).double()
    return ((given - decoded).norm(dim=-1) / given.norm(dim=-1)).nan_to_num(0, torch.inf).numpy()


def shard_bytes(folder):
    return sum(shard.bytes for shard in speccache.Dataset(folder).manifest.shards)


def extreme_states(random, shape, dtype):
    """Rows of three kinds, drawn from those at which an encoder's arithmetic can go wrong."""
    width, limits = shape[-1], torch.finfo(getattr(torch, dtype))
    rows, kinds = random.normal(size=shape), random.integers(8, size=3)
    for row in rows.reshape(-1, width):
        sparse = random.random(width) < 0.1
        row[:] = [
            row,
            row * 0,
            row * 10.0 ** random.uniform(-44, 38),
            np.where(sparse, row * 10.0 ** random.uniform(-44, 38, width), row),
            np.where(sparse, row, 0),
            row + 1000 * (np.arange(width) == 0),
            np.where(sparse, limits.max, row * limits.max / 8),
            np.round(row) * limits.smallest_normal * limits.eps,
        ][random.choice(kinds)]
    return torch.from_numpy(rows).clamp(limits.min, limits.max).to(getattr(torch, dtype))
