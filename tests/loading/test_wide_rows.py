"""The compiled loop that reads wide rows: its checksums, its bounds, and life without it."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import xxhash

import speccache
from speccache import DamagedCacheError, Dataset, Loader
from speccache.reading import read_loops, wide_rows
from speccache.reading.sample import SampleReader
from speccache.storage import LocalFile
from tests.support import caches
from tests.support.batches import assert_same_batch, numbered_prompts, numbers_in
from tests.support.caches import flip_bit, make_values, same_bits, write_cache

FIELDS = caches.hidden(layers=(0, 2, 3), width=288)
PROMPTS = numbered_prompts([130, 600, 257, 256, 150, 1])
UNTOUCHED = 0xA5


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    write_cache(folder, PROMPTS, FIELDS)
    return folder


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    path = tmp_path_factory.mktemp("noise") / "file"
    path.write_bytes(data := np.random.default_rng(0).bytes(3 << 20))
    with LocalFile(path, "file") as file:
        yield file, data


def aligned(*shape, shift=0):
    memory = np.full(np.prod(shape) + 128, UNTOUCHED, np.uint8)
    return memory[-memory.ctypes.data % 64 + shift :][: np.prod(shape)].reshape(shape)


def written(number, stop=None, fields=FIELDS):
    prompt = PROMPTS[number]
    ids, mask = torch.tensor(prompt.input_ids), torch.tensor(prompt.loss_mask)
    sample = {"input_ids": ids, "loss_mask": mask, **make_values(fields, prompt)}
    return {name: values[:stop] for name, values in sample.items()}


def test_the_loop_agrees_with_xxhash_and_writes_only_the_rows_asked_for(noise):
    (file, data), random = noise, np.random.default_rng(1)
    # Every count of stripes around XXH3's scrambles, and then rows that straddle two reads.
    shapes = [(1, 64 * stripes) for stripes in range(4, 70)]
    shapes += [(256, 4096), (257, 4096), (205, 5120), (256, 5120), (3, 960 << 10), (511, 4160)]
    for tokens, width in shapes:
        offset = int(random.integers(len(data) - tokens * width))
        block = data[offset : offset + tokens * width]
        checksum, kept = xxhash.xxh3_64_intdigest(block), int(random.integers(tokens + 1))
        whole = aligned(2 + tokens, 2, width + 64)
        expected = whole.copy()
        expected[1 : 1 + kept, 1, :width] = np.frombuffer(block, "u1").reshape(-1, width)[:kept]
        out = whole[: 1 + kept, :, :width]
        assert wide_rows.read(file, [(offset, tokens, checksum, 1, 1)], out)
        assert np.array_equal(whole, expected)
        wrong = checksum ^ 1 << int(random.integers(64))
        assert not wide_rows.read(file, [(offset, tokens, wrong, 1, 1)], out)


def test_one_bad_block_among_good_ones_fails_the_call(noise):
    file, data = noise
    good = [(n * 512, 1, xxhash.xxh3_64_intdigest(data[n * 512 :][:512]), n, 0) for n in range(3)]
    assert wide_rows.read(file, good, aligned(3, 512))
    for n in range(3):
        for offset in (8, len(data) - 511, 2**53 - 1):
            blocks = [*good[:n], (offset, *good[n][1:]), *good[n + 1 :]]
            assert not wide_rows.read(file, blocks, aligned(3, 512))


@pytest.mark.parametrize(
    "out", [aligned(2, 512, shift=32), aligned(2, 544), aligned(2, 544)[:, :512], aligned(1, 192)]
)
def test_rows_that_are_not_whole_aligned_stripes_are_left_alone(noise, out):
    file, data = noise
    checksum = xxhash.xxh3_64_intdigest(data[: out.size])
    assert not wide_rows.read(file, [(0, len(out), checksum, 0, 0)], out)
    assert not wide_rows.clear(out) and (out == UNTOUCHED).all()


def test_clearing_zeroes_only_its_rows():
    whole = aligned(3, 9, 576)
    expected = whole.copy()
    expected[:, 2:7] = 0
    assert wide_rows.clear(whole.swapaxes(0, 1)[2:7]) and np.array_equal(whole, expected)


@pytest.mark.parametrize("max_length", [None, 270])
@pytest.mark.parametrize("options", [{"batch_size": 3}, {"max_tokens": 800, "cp_size": 3}])
def test_intact_states_are_read_by_the_loop_alone(cache, monkeypatch, options, max_length):
    read_plainly, plain = SampleReader._read_raw_blocks, set()

    def noting(self, targets, *given):
        plain.update(column.name for column, _ in targets)
        read_plainly(self, targets, *given)

    monkeypatch.setattr(SampleReader, "_read_raw_blocks", noting)
    loader = Loader(Dataset(cache), shuffle=False, max_length=max_length, prefetch=1, **options)
    for batch in (batch for _ in range(2) for batch in loader):
        samples = [written(number, max_length) for number in numbers_in(batch)]
        is_padded = "batch_size" in options
        expected = speccache.collate(samples) if is_padded else speccache.pack(samples, cp_size=3)
        assert_same_batch(batch, expected)
    assert plain == {"input_ids", "loss_mask"}


@pytest.mark.parametrize(("dtype", "width"), [("float32", 128), ("float16", 256), ("float16", 260)])
def test_any_dtype_width_and_order_of_layers_is_read(tmp_path, dtype, width):
    fields = caches.hidden(dtype, (0, 2), width)
    write_cache(tmp_path, PROMPTS, fields)
    for number, batch in enumerate(Loader(Dataset(tmp_path, layers=[2, "final", 0]), 1, False)):
        values = written(number, fields=fields)
        slots = [values["aux_hidden"][:, 1], values["last_hidden"], values["aux_hidden"][:, 0]]
        assert same_bits(batch["aux_hidden"][0], torch.stack(slots, 1))
        assert same_bits(batch["last_hidden"][0], values["last_hidden"])


def test_a_layout_gets_interleaved_rows_from_the_loop(cache, monkeypatch):
    read, results = wide_rows.read, []
    monkeypatch.setattr(wide_rows, "read", lambda *given: results.append(read(*given)) or True)
    (batch,) = Loader(Dataset(cache), 6, False, layout="deepspec")
    expected = speccache.collate([written(number) for number in range(6)])
    assert same_bits(batch["target_hidden_states"], expected["aux_hidden"].flatten(2))
    assert results and all(results)


@pytest.mark.parametrize("token", [256, 269, 511])
def test_damage_is_named_even_in_rows_past_max_length(cache, tmp_path, token):
    (shard,) = shutil.copytree(cache, tmp_path / "copy").glob("shards/*")
    state = bytes(written(1)["aux_hidden"][token, 1].clone().untyped_storage())
    flip_bit(shard, shard.read_bytes().index(state) + len(state) - 1)
    cause = r"sample 1 \('s1'\): aux_hidden.2 fails its checksum in the chunk that starts at .* 256"
    with pytest.raises(DamagedCacheError, match=cause):
        list(Loader(Dataset(tmp_path / "copy"), 2, max_length=270))


@pytest.mark.parametrize("fault", ["truncated", "unreadable"])
def test_a_file_that_fails_in_mid_read_gives_its_own_error(cache, tmp_path, monkeypatch, fault):
    (shard,) = shutil.copytree(cache, tmp_path / "copy").glob("shards/*")
    read = wide_rows.read

    def failing(file, blocks, rows):
        if fault == "truncated":
            os.truncate(shard, blocks[0][0] + 100)
        else:
            os.dup2(folder := os.open(tmp_path, os.O_RDONLY), file.descriptor)
            os.close(folder)
        return read(file, blocks, rows)

    monkeypatch.setattr(wide_rows, "read", failing)
    loader = Loader(Dataset(tmp_path / "copy").subset([0]), 1)
    with pytest.raises(DamagedCacheError if fault == "truncated" else OSError) as raised:
        list(loader)
    if fault == "truncated":
        assert "is truncated at byte" in str(raised.value)
    else:
        assert raised.value.errno == errno.EISDIR


@pytest.mark.parametrize("fault", ["no compiler", "no import"])
def test_a_raw_cache_loads_where_numba_does_not_work(cache, monkeypatch, fault):
    if fault == "no compiler":
        monkeypatch.setattr(read_loops, "USABLE", False)
    else:
        monkeypatch.delattr("speccache.reading.read_loops")
        monkeypatch.setitem(sys.modules, "speccache.reading.read_loops", None)
    monkeypatch.setattr(wide_rows, "load_loops", wide_rows.load_loops.__wrapped__)
    assert wide_rows.load_loops() is None
    (batch,) = Loader(Dataset(cache), 6, False)
    assert_same_batch(batch, speccache.collate([written(number) for number in range(6)]))


def test_validating_and_reading_one_sample_load_neither_numba_nor_torch(cache):
    script = (
        "import sys, speccache; from speccache.reading import cache, selection;"
        "one = cache.Cache(sys.argv[1]); assert speccache.validate(sys.argv[1]).valid;"
        "one.read(1, selection.select(one.fields, None, None, None), slice(None));"
        "print({'numba', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, cache], text=True) == "set()\n"
