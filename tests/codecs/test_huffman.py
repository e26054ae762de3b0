"""The frames that we write, as two builds of the Zstandard library read them."""

import numpy as np
import pyarrow as pa
import pytest
import zstandard

from speccache.codecs import huffman, sections

BLOCK = 1 << 17


def draw(random, size, symbols, skew):
    shares = skew ** np.arange(symbols)
    values = random.permutation(256) if random.random() < 0.5 else np.arange(256) - 5
    return random.choice(values[:symbols], size, p=shares / shares.sum()).astype(np.uint8)


def round_trip(groups):
    """Return the section's size, and whether we wrote its frame."""
    given, section = b"".join(group.tobytes() for group in groups), bytes(huffman.pack(groups))
    body = section[4:]
    assert int.from_bytes(section[:4], "little") == len(body) <= len(given)
    if len(body) == len(given):
        assert body == given
    else:
        assert zstandard.frame_content_size(body) == len(given)
        assert zstandard.ZstdDecompressor().decompress(body, allow_extra_data=False) == given
        assert pa.decompress(body, len(given), "zstd", asbytes=True) == given
    return len(body), body.startswith(huffman._FRAME_START)


@pytest.mark.parametrize("symbols", [3, 4, 17, 129, 255, 256])
def test_any_code_is_read_back_and_is_near_the_entropy(symbols):
    random = np.random.default_rng(symbols)
    for skew in (0.62, 0.8, 0.93, 0.98):
        data = draw(
            random, 60_000 + int(random.integers(4)), symbols, max(skew, 0.9 * (symbols < 5))
        )
        size, ours = round_trip([data])
        shares = np.unique(data, return_counts=True)[1] / len(data)
        entropy = -(shares * np.log2(shares)).sum()
        assert ours and entropy < 8 * size / len(data) < entropy + 0.13


@pytest.mark.parametrize("rest", [-1, 0, 1, 5, 255, 256, 257, 258, 259])
def test_a_last_block_of_any_size(rest):
    assert round_trip([draw(np.random.default_rng(0), BLOCK + rest, 20, 0.8)])[1]


def test_values_that_the_sample_misses_get_a_code():
    random = np.random.default_rng(0)
    data = draw(random, 3 * BLOCK + 7, 12, 0.7)
    data[random.choice(len(data), 256, replace=False)] = np.arange(256)
    data[[0, -1]] = 100, 200
    assert round_trip([data])[1]


@pytest.mark.parametrize("noisy", [0, 1, 3])
def test_a_block_that_would_grow_is_left_plain(noisy):
    random = np.random.default_rng(0)
    data = draw(random, 4 * BLOCK, 8, 0.7).reshape(4, -1)
    data[noisy] = random.integers(256, size=BLOCK)
    size, ours = round_trip([data])
    assert ours and size < (1 + 3 * 0.45) * BLOCK


def test_each_group_has_its_own_code():
    random = np.random.default_rng(0)
    groups = [random.integers(n, n + 4, 70_001).astype(np.uint8) for n in (0, 100, 252)]
    small, empty = np.arange(9, dtype=np.uint8), np.empty(0, np.uint8)
    size, ours = round_trip([groups[0], small, empty, *groups[1:], small, empty])
    assert ours and size < 3 * 70_001 * 2.3 / 8


@pytest.mark.parametrize("values", [[7], [0, 1], [2, 254]])
def test_a_small_group_of_few_values_does_not_send_the_section_to_the_library(values):
    random = np.random.default_rng(0)
    small = random.choice(values, 900).astype(np.uint8)
    assert round_trip([draw(random, BLOCK, 20, 0.8), small])[1]


def test_noise_stays_plain_and_runs_go_to_the_library():
    noise = np.random.default_rng(0).integers(256, size=BLOCK).astype(np.uint8)
    assert round_trip([noise]) == (BLOCK, False)
    noise[1000:] = 0
    assert huffman.pack([noise]) == sections.pack([noise])
    assert round_trip([noise])[0] < 1500
