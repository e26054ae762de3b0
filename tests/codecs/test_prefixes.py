"""A prefix is stored once in a shard, and only where its values are the same."""

import numpy as np
import pytest
import torch

import speccache
from speccache.codecs import prefixes
from speccache.plugin import Reject
from speccache.writing import pipeline
from tests.codecs.helpers import CODED, ERRORS, prompt, read, row_errors, shard_bytes, states, write
from tests.core.test_spec import description_of
from tests.support.caches import VOCABULARY, files_of, flip_bit, same_bits

RANDOM = np.random.default_rng(0)
SYSTEM = RANDOM.integers(VOCABULARY, size=300)
PROMPTS = [prompt(f"s{n}", [*SYSTEM, n, *RANDOM.integers(VOCABULARY, size=19)]) for n in range(6)]


def last_hidden_blocks(folder):
    _, records, _ = description_of(folder / "shards" / "000000.arrow")
    return [[tuple(chunk[-1]) for chunk in record["blocks"]] for record in records]


def test_samples_are_cut_where_they_part():
    system, turn = list(range(30)), list(range(100, 140))
    samples = [
        [*system, 1, 2, 3],
        [*system, *turn],
        [7] * 50,
        [*system, *turn, 5],
        [*system, 1, 2, 4],
        system[:5],
    ]
    arrays = list(map(np.array, samples))
    assert prefixes.find_cuts(arrays) == [(30,), (30, 70), (), (30, 70), (30,), ()]
    assert prefixes.count_repeated(arrays) == 3 * 30 + 40


def test_nested_prefixes_give_a_bounded_number_of_chunks():
    samples = [np.arange(length) for length in range(1, 1000)]
    assert max(map(len, prefixes.find_cuts(samples))) <= 4 + 1000 // 64


@pytest.mark.parametrize("codec", CODED)
def test_a_system_prompt_is_stored_once(tmp_path, codec):
    written = write(tmp_path / "together", PROMPTS, codec)
    write(tmp_path / "apart", PROMPTS, codec, shard_tokens=1)
    assert shard_bytes(tmp_path / "together") < 0.3 * shard_bytes(tmp_path / "apart")
    assert row_errors(written, read(tmp_path / "together")).mean() <= ERRORS[codec]
    assert speccache.validate(tmp_path / "together", meaning=False).problems == []


@pytest.mark.parametrize(
    ("codec", "change", "shares"),
    [
        ("lossless", "one bit", False),
        ("int8", "one bit", True),
        ("compact", "rounding", True),
        ("compact:0.3%", "rounding", False),
        ("compact", "one row", False),
        ("int8", "one row", False),
    ],
)
def test_equal_tokens_with_other_values(tmp_path, codec, change, shares):
    def changed(prompt):
        rows = states(prompt.input_ids).bfloat16()
        if prompt.id in ("s1", "s2"):
            if change == "one bit":
                rows.view(torch.int16)[100, 1, 4] ^= 1
            elif change == "one row":
                rows[100, 1] *= 1.1
            else:
                noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
                rows = rows * (1 + 0.007 * noise)
        return rows

    written = write(tmp_path, PROMPTS[:4], codec, changed)
    first = [blocks[0] for blocks in last_hidden_blocks(tmp_path)]
    assert (first[0] == first[1]) == shares
    assert first[1] == first[2] and first[0] == first[3]
    decoded = read(tmp_path)
    if codec == "lossless":
        assert all(map(same_bits, written, decoded))
    else:
        stated = speccache.Dataset(tmp_path).manifest.row_errors()["aux_hidden.1"]
        found = row_errors(written, decoded)[:, 1]
        assert (stated.mean, stated.max) == pytest.approx((found.mean(), found.max()), rel=1e-3)
        assert found.max() < 0.02


@pytest.mark.parametrize("codec", ["int8", "compact"])
@pytest.mark.parametrize(
    ("dtype", "gap", "shares"),
    [("bfloat16", 0.02, True), ("bfloat16", 0.04, False), ("float32", 0.02, False)],
)
def test_forwards_that_differ_by_their_dtypes_rounding_share(tmp_path, codec, dtype, gap, shares):
    def forward(prompt):
        rows = states(prompt.input_ids)
        noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        return rows * (1 + gap * noise * (prompt.id == "s1"))

    written = write(tmp_path, PROMPTS[:2], codec, forward, dtype=dtype)
    first, second = last_hidden_blocks(tmp_path)
    assert (first[0] == second[0]) == shares
    stated = speccache.Dataset(tmp_path).manifest.row_errors()["last_hidden"]
    assert stated.mean == pytest.approx(row_errors(written, read(tmp_path))[:, 2].mean(), rel=1e-3)


def test_a_shared_prefix_keeps_each_samples_own_mask_and_outlives_a_reject(tmp_path):
    prompts = [prompt("bad", SYSTEM), prompt("short", SYSTEM[:40]), *PROMPTS[:2]]

    def first_is_nan(prompt):
        return states(prompt.input_ids) * (torch.nan if prompt.id == "bad" else 1)

    entries = [Reject(id="row", reason="no answer"), *prompts]
    written = write(tmp_path, entries, "lossless", first_is_nan, max_reject_rate=1)
    assert all(map(same_bits, written[1:], read(tmp_path)))
    for sample, given in zip(speccache.Dataset(tmp_path), prompts[1:], strict=True):
        assert sample["loss_mask"].tolist() == given.loss_mask.tolist()
    assert len({blocks[0] for blocks in last_hidden_blocks(tmp_path)}) == 1


@pytest.mark.parametrize("codec", CODED)
def test_the_bytes_depend_on_neither_threads_nor_interruptions(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(pipeline, "rank_cores", lambda ranks: 8)
    write(tmp_path / "many", PROMPTS, codec, shard_tokens=1000)
    monkeypatch.setattr(pipeline, "rank_cores", lambda ranks: 1)
    monkeypatch.setattr(pipeline, "_LEAST_QUEUE_BYTES", 0)
    monkeypatch.setattr(pipeline, "_USUAL_FORWARD_TOKENS", 1)
    write(tmp_path / "one", PROMPTS, codec, shard_tokens=1000)
    for lost in ("manifest.json", "shards/000001.arrow"):
        (tmp_path / "one" / lost).unlink()
    write(tmp_path / "one", PROMPTS, codec, shard_tokens=1000)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "many")


def test_damage_to_a_shared_block_is_told_for_each_sample_and_spares_other_tokens(tmp_path):
    write(tmp_path, PROMPTS[:3], "compact")
    before = read(tmp_path)
    _, records, _ = description_of(tmp_path / "shards" / "000000.arrow")
    flip_bit(tmp_path / "shards" / "000000.arrow", records[0]["blocks"][0][3][0] + 50)
    problems = speccache.validate(tmp_path, meaning=False).problems
    assert [problem.sample for problem in problems] == [0, 1, 2]
    assert all("aux_hidden.1 fails its checksum" in problem.cause for problem in problems)
    with pytest.raises(speccache.DamagedCacheError, match=r"aux_hidden\.1 fails"):
        speccache.Dataset(tmp_path, fields="last")[2]
    assert same_bits(speccache.Dataset(tmp_path).read(2, 150)["last_hidden"], before[2][150:, 2])
    assert same_bits(speccache.Dataset(tmp_path, "aux", [0])[2]["aux_hidden"], before[2][:, :1])


def test_many_samples_read_back_a_prefix_while_others_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "rank_cores", lambda ranks: 8)
    prompts = [prompt(f"s{n}", [*SYSTEM[:16], n % VOCABULARY]) for n in range(300)]
    written = write(tmp_path, prompts, "lossless", lambda p: states(p.input_ids, 8))
    assert all(map(same_bits, written, read(tmp_path)))
