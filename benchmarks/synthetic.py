"""Caches of random values in a real model's shapes, for timing what reads them."""

import itertools
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import speccache
from speccache import CaptureSettings, Field, Prompt, Reporter
from speccache.format import paths
from speccache.format.arrow import INDEX_SCHEMA
from speccache.format.documents import Totals, seal
from speccache.format.hashing import Digest
from speccache.plugin import TargetInfo
from speccache.reading.cache import Cache
from speccache.storage import open_store
from speccache_prompts import make_source

# Qwen3-4B, with the five layers that DeepSpec's recipe takes and the final state.
LAYERS, WIDTH = (1, 9, 17, 25, 33), 2560
TARGET = TargetInfo(model_type="qwen3", num_layers=36, hidden_size=WIDTH, vocab_size=1 << 20)


def sample_lengths(data: str | None, model: str, limit: int) -> list[int]:
    """Return the lengths of a data set's first conversations or, without one, seeded lengths."""
    if data is None:
        return (
            np.random.default_rng(0).lognormal(5.4, 0.6, limit).astype(int).clip(8, 2048).tolist()
        )
    return list(map(len, read_prompts(data, model, limit, 2048)))


def read_prompts(data: str, model: str, limit: int | None, max_length: int) -> list[Prompt]:
    settings = {"model": model, "data": data, "limit": limit, "max_length": max_length}
    source = make_source(CaptureSettings.parse(settings | {"out": "unused"}), TARGET)
    source.identify({})
    return [entry for entry in source.read(Reporter()) if isinstance(entry, Prompt)]


def write_cache(folder: Path, lengths: list[int], width: int = WIDTH) -> Path:
    fields = [
        Field(name="aux_hidden", dtype="bfloat16", shape=(width,), layers=LAYERS),
        Field(name="last_hidden", dtype="bfloat16", shape=(width,)),
    ]
    prompts = [
        Prompt(
            f"conversation-{number:07d}",
            np.arange(length),
            np.ones(length, bool),
            source="benchmark",
        )
        for number, length in enumerate(lengths)
    ]
    torch.manual_seed(0)
    noise = torch.randn(max(lengths) + 64, len(LAYERS) + 1, width).bfloat16()
    shifts = itertools.cycle(range(64))
    with speccache.Writer(folder, prompts, speccache.Recipe(fields, {}, target=TARGET)) as writer:
        for prompt in itertools.chain.from_iterable(writer.batches()):
            rows = noise[next(shifts) :][: len(prompt)]
            writer.write(prompt, {"aux_hidden": rows[:, :-1], "last_hidden": rows[:, -1]})
    return folder


def repeat_cache(source: Path, folder: Path, times: int) -> Path:
    """Make a valid cache that holds another's samples many times, in hard links to its shards."""
    cache, store = Cache(source), open_store(folder)
    manifest, table = cache.manifest, cache.index.table
    (folder / paths.SHARDS).mkdir(parents=True)
    shards = []
    for number, shard in enumerate(manifest.shards * times):
        shards.append(shard.model_copy(update={"path": paths.shard(number)}))
        os.link(source / shard.path, folder / shards[-1].path)
    with pa.ipc.new_file(str(folder / paths.INDEX), INDEX_SCHEMA) as index:
        for turn in range(times):
            numbers = cache.index.numbers("shard") + turn * len(manifest.shards)
            column = INDEX_SCHEMA.get_field_index("shard")
            index.write(table.set_column(column, INDEX_SCHEMA[column], [numbers.astype("u4")]))
    digest = Digest(manifest.fields)
    for sample_hash in [value.hex() for value in table["hash"].to_pylist()] * times:
        digest.add(sample_hash)
    for path in (paths.PLAN, paths.REJECTS):
        os.link(source / path, folder / path)
    files = []
    for entry in manifest.files:
        with store.open(entry.path) as file:
            files.append(file.entry())
    totals = Totals(**{name: count * times for name, count in manifest.totals})
    changes = {"digest": digest.hexdigest(), "totals": totals, "files": tuple(files)}
    store.publish(
        paths.MANIFEST, seal(manifest.model_copy(update=changes | {"shards": (*shards,)}))
    )
    return folder
