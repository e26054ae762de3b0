"""What is fuzzed. A target takes any bytes, and may raise only an error of speccache's own."""

import contextlib
import functools
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import xxhash

import speccache
from speccache import SpeccacheError
from speccache.checks.sample_text import inspect_sample
from speccache.checks.samples import open_samples
from speccache.format.codec import CODECS
from speccache.format.documents import Manifest, unseal
from speccache.format.fields import columns_of
from speccache.plugin import PromptSource, Reject
from speccache.reading.description import read_description
from speccache.reading.index import parse_index
from speccache.reading.shard import ShardReader
from speccache.storage import MemoryFile
from tests.fuzzing.forge import Choices, Forgery
from tests.support import caches

_SHARD = "shards/000000.arrow"
_MOST_CHANGES = 4
_TOKENIZER = (
    '{"version":"1.0","added_tokens":[],"model":{"type":"WordLevel","unk_token":"a",'
    '"vocab":{"a":0,"b":1}}}'
)


class _Source(PromptSource):
    def identify(self, pinned):
        return {"engine": "none"}

    def read(self, reporter):
        padded = (
            replace(p, attributes={"pad": " " * 200}) for p in caches.make_prompts([5, 270, 3])
        )
        return iter([*padded, Reject(id="bad", reason="no answer")])

    def tokenizer_json(self):
        return _TOKENIZER


@functools.cache
def sound_cache(codec):
    """Return the files of a small cache that has every kind of column."""
    routes = speccache.Field(
        name="routed_experts", dtype="int8", shape=(2, 2), attributes={"num_experts": 50}
    )
    fields = [*caches.hidden(), *caches.topk(), routes]
    recipe = speccache.Recipe(
        fields, {}, target=caches.TARGET, target_config='{"model_type": "toy"}', head_bytes=1000
    )
    with tempfile.TemporaryDirectory() as folder:
        with speccache.Writer(folder, _Source(), recipe, codec=codec, shard_tokens=275) as writer:
            writer.write_head(caches.make_head())
            for batch in writer.batches():
                for prompt in batch:
                    writer.write(prompt, caches.make_values(fields, prompt))
        return caches.files_of(folder)


def _tail(codec):
    data = sound_cache(codec)[_SHARD]
    return data[read_description(MemoryFile(_SHARD, data)).header.body_bytes :]


@functools.cache
def _body(codec):
    return sound_cache(codec)[_SHARD].removesuffix(_tail(codec))


@functools.cache
def _sample(codec, number):
    files = sound_cache(codec)
    manifest = unseal(files["manifest.json"], Manifest, "")
    record = read_description(MemoryFile(_SHARD, files[_SHARD])).records[number]
    return record, list(columns_of(manifest.fields).values())


def fuzz_document(data):
    sealed = b'{"checksum": "%s",\n' % xxhash.xxh3_128_hexdigest(data).encode() + data
    with contextlib.suppress(SpeccacheError):
        unseal(sealed, Manifest, "manifest.json")


def fuzz_index(data):
    with contextlib.suppress(SpeccacheError):
        table = parse_index(data)
        assert table.get_total_buffer_size() <= len(data) * len(table.columns) * 3
        table.to_pylist()


def fuzz_tail(data):
    with contextlib.suppress(SpeccacheError):
        read_description(MemoryFile(_SHARD, _body("raw") + data))


def fuzz_block(data):
    """Two bytes choose a codec, a sample and a part. The rest stands in for that block."""
    codec, (number, part) = Choices(data).among(CODECS), divmod(Choices(data[1:]).below(256), 128)
    record, columns = _sample(codec, number)
    shard, blocks = sound_cache(codec)[_SHARD], list(record.blocks[0])
    blocks[part % len(blocks)] = (len(shard), len(data[2:]), xxhash.xxh3_64_hexdigest(data[2:]))
    record = record.model_copy(update={"blocks": (tuple(blocks), *record.blocks[1:])})
    file = MemoryFile(_SHARD, shard + data[2:])
    with contextlib.suppress(SpeccacheError):
        sample = ShardReader(file, {column.name: column for column in columns}).sample(record)
        for column in columns:
            assert len(sample.column(column)) == record.length


def fuzz_cache(data):
    choices = Choices(data)
    forgery = Forgery(sound_cache(choices.among(CODECS)))
    for _ in range(_MOST_CHANGES):
        if choices:
            forgery.change(choices)
    with tempfile.TemporaryDirectory() as scratch:
        use_in_every_way(write_files(Path(scratch, "cache"), forgery.sealed()))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def use_in_every_way(folder):
    """Return how many of the uses passed, and how many there are."""

    def read(mmap):
        dataset = speccache.Dataset(folder, mmap=mmap)
        return [(dataset[n], dataset.read(n, 2, 260)) for n in range(len(dataset))]

    def logits():
        dataset = speccache.Dataset(folder, fields=["last_hidden"])
        dataset.head.normalize(dataset.logits(dataset[0]["last_hidden"]).new_ones(1, caches.WIDTH))

    def salvage():
        try:
            speccache.salvage(folder, folder.with_name("salvaged"))
        finally:
            shutil.rmtree(folder.with_name("salvaged"), ignore_errors=True)

    uses = [
        lambda: speccache.inspect(folder),
        lambda: inspect_sample(open_samples(folder), 1),
        lambda: speccache.validate(folder),
        lambda: speccache.repair(folder, dry_run=True),
        lambda: read(mmap=False),
        lambda: read(mmap=True),
        logits,
        lambda: speccache.Dataset(folder).target_config,
        lambda: list(speccache.Loader(speccache.Dataset(folder), batch_size=2)),
        salvage,
    ]
    passed = 0
    for use in uses:
        with contextlib.suppress(SpeccacheError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            use()
            passed += 1
    return passed, len(uses)


def _blocks():
    for number, codec in enumerate(CODECS):
        shard = sound_cache(codec)[_SHARD]
        for sample in (0, 1):
            for part, (offset, size, _) in enumerate(_sample(codec, sample)[0].blocks[0]):
                yield bytes([number, 128 * sample + part]) + shard[offset : offset + size]


#: By name: the target, and what gives its first inputs.
TARGETS = {
    "document": (fuzz_document, lambda: [sound_cache("raw")["manifest.json"].split(b"\n", 1)[1]]),
    "index": (fuzz_index, lambda: [sound_cache("raw")["index.arrow"]]),
    "tail": (fuzz_tail, lambda: [_tail("raw")]),
    "block": (fuzz_block, lambda: list(_blocks())),
    "cache": (
        fuzz_cache,
        lambda: [bytes([c, kind, 0, 9, 0, 3, 4]) for c in range(len(CODECS)) for kind in range(6)],
    ),
}
