"""Blocks and records that no writer would make, but whose checksums could be right."""

import struct

import numpy as np
import pytest
import torch
import zstandard

import speccache
from speccache import Field
from speccache.codecs import exact, hidden
from speccache.codecs.scattered import Scattered
from speccache.codecs.sections import BlockError, BlockReader, pack
from speccache.errors import DamagedFileError
from speccache.format.fields import columns_of
from speccache.reading.cache import Cache
from speccache.reading.shard import ShardReader
from speccache.reading.tensors import to_storage_dtype
from tests.codecs.helpers import CODED, WIDTH, encode, read, states, write
from tests.support.caches import make_prompts, topk

FIELD, TOKENS = Field(name="last_hidden", dtype="bfloat16", shape=(WIDTH,)), 40


def block_of(codec):
    rows = states(np.arange(TOKENS) % 7)[:, 0]
    rows[0, 3], rows[5, 9] = 26_000, 40
    return encode(codec, FIELD, to_storage_dtype(FIELD, rows))


@pytest.mark.parametrize("codec", CODED)
def test_a_changed_block_is_refused_or_stays_within_its_rows(codec):
    block, random = block_of(codec), np.random.default_rng(0)
    places = [
        *range(300),
        *range(len(block) - 60, len(block)),
        *random.integers(len(block), size=300),
    ]
    refused = 0
    for place in places:
        changed = bytearray(block)
        changed[place] ^= int(random.integers(1, 256))
        memory = np.zeros((TOKENS + 2, 3, WIDTH), np.uint16)
        try:
            hidden.parse(codec, FIELD, TOKENS, changed, None).write(0, memory[1:-1, 1])
        except BlockError:
            refused += 1
        memory[1:-1, 1] = 0
        assert not memory.any()
    assert refused


@pytest.mark.parametrize("codec", CODED)
def test_a_block_of_another_length_is_refused(codec):
    block = block_of(codec)
    for wrong in [*(block[:size] for size in range(0, len(block), 37)), block[:-1], block + b"\1"]:
        with pytest.raises(BlockError):
            hidden.parse(codec, FIELD, TOKENS, wrong, None)


def test_a_frame_that_promises_a_terabyte_is_refused_unread():
    frame = zstandard.FRAME_HEADER + b"\xe0" + struct.pack("<Q", 1 << 40) + b"\x03\x00\x10\x00"
    assert zstandard.frame_content_size(frame) == 1 << 40
    with pytest.raises(BlockError, match="wrong size"):
        BlockReader(struct.pack("<I", len(frame)) + frame).section(10, 10)


@pytest.mark.parametrize("positions", [[100], [5, 5], [6, 5], [2**32 - 1]])
def test_a_list_must_rise_within_its_chunk(positions):
    data = np.array([len(positions), *positions, *positions], np.uint32).tobytes()
    with pytest.raises(BlockError, match="out of order, or outside"):
        Scattered.parse(BlockReader(data), np.float32, 100)


def test_a_reference_before_the_chunk_is_refused():
    side = np.zeros(9 * 2 + 2, np.uint8)
    side[3 * 2 + 2 + 1] = 2
    with pytest.raises(BlockError, match="before its chunk"):
        hidden.parse("compact", FIELD, 2, pack([side]) + bytes(12), None)


def test_a_top_k_row_cannot_overflow():
    column = columns_of(topk(3))["topk_ids"]
    blocks = [pack([np.array([4, 0], np.uint8)]), pack([np.zeros(8, np.uint8)])]
    with pytest.raises(BlockError, match="more slots"):
        exact.decode(column, 1, blocks)


def test_a_small_file_cannot_ask_for_much_memory(tmp_path):
    write(tmp_path, make_prompts([256]), "compact")
    cache = Cache(tmp_path)
    with cache.open_sample(0) as sample:
        [blocks] = sample.record.blocks
        for change, cause in [
            (
                {"chunks": (256,) * 60_000, "blocks": (blocks,) * 60_000},
                "ends before|times the file",
            ),
            ({"blocks": (tuple((at, 8, checksum) for at, _, checksum in blocks),)}, "wrong size"),
            ({"chunks": (257,)}, "too long"),
            ({"codec": "wavelet"}, "does not fit"),
        ]:
            with pytest.raises(DamagedFileError, match=cause):
                ShardReader(sample.file, cache.columns).sample(
                    sample.record.model_copy(update=change)
                )


@pytest.mark.parametrize("codec", ["lossless", "compact"])
def test_values_that_pack_to_nothing_still_meet_that_limit(tmp_path, codec):
    def one_row(prompt):
        return torch.eye(8192)[0].expand(len(prompt), 2, -1)

    routes = Field(name="routed_experts", dtype="int8", shape=(60, 8))
    [written] = write(tmp_path, make_prompts([256]), codec, one_row, more=[routes])
    assert speccache.validate(tmp_path, meaning=False).problems == []
    assert (read(tmp_path)[0] - written).abs().max() < 0.02
