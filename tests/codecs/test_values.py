"""What comes back from each codec, held against what went in."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import speccache
from spec.reference_reader import Reader
from speccache import Field
from speccache.codecs import hidden, scale_loops
from speccache.codecs.words import WORDS
from speccache.format.codec import Codec
from speccache.format.fields import columns_of
from speccache.format.values import find_invalid_value, to_float32
from speccache.reading.tensors import to_storage_dtype
from tests.codecs.helpers import CODED, ERRORS, encode, read, row_errors, shard_bytes, states, write
from tests.support.caches import make_prompts, same_bits, topk

DTYPES = ["bfloat16", "float16", "float32"]
LOSSY = ["int8", "compact"]


def round_trip(codec, field, values):
    codec = Codec.parse(codec)
    block = encode(codec, field, values)
    decoded = np.empty_like(values)
    hidden.parse(codec.name, field, len(values), block, None).write(0, decoded)
    return decoded


@pytest.mark.parametrize("dtype", DTYPES)
def test_lossless_keeps_every_bit_pattern(dtype):
    field = Field(name="last_hidden", dtype=dtype, shape=(256,))
    random = np.random.default_rng(0)
    bits = random.permutation(1 << 16).astype(np.uint16)
    if dtype == "float32":
        bits = bits.astype(np.uint32) << 16 | random.permutation(bits)
    values = bits.view(field.carrier).reshape(256, 256)
    assert round_trip("lossless", field, values).tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("dtype", "computed_in", "ratio"),
    [
        ("bfloat16", "bfloat16", 1.45),
        ("float16", "float16", 1.15),
        ("float32", "float32", 1.17),
        ("float32", "bfloat16", 2.9),
    ],
)
def test_large_lossless_blocks_read_in_the_reference_reader(tmp_path, dtype, computed_in, ratio):
    def rounded(prompt):
        return states(prompt.input_ids, 601, 2).to(getattr(torch, computed_in))

    [written] = write(tmp_path, make_prompts([255]), "lossless", rounded, dtype=dtype)
    assert same_bits(read(tmp_path)[0], written)
    assert np.array_equal(Reader(tmp_path)[0]["last_hidden"], written[:, 1].double().numpy())
    assert written.nbytes > ratio * shard_bytes(tmp_path)


@pytest.mark.parametrize("dtype", DTYPES)
def test_decoders_round_as_torch_does(dtype):
    levels = np.tile(np.arange(-4504, 4504, dtype=np.int16), (60, 1))
    steps = (torch.arange(1, 61) / 3 * 2.0 ** (torch.arange(60) - 48)).bfloat16()
    planes = steps.view(torch.uint8).reshape(-1, 2).T.flatten().numpy()
    expected = (torch.from_numpy(levels) * steps.float()[:, None]).to(getattr(torch, dtype))
    out = np.empty(levels.shape, WORDS[dtype])
    scale_loops.scale_levels[dtype](levels, planes, 0, out)
    assert out.tobytes() == expected.view(torch.int16).numpy().tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codec", ERRORS)
def test_the_error_is_small_and_is_the_one_in_the_manifest(tmp_path, codec, dtype):
    prompts = make_prompts([300, 1, 2, 60, 257])
    more = [*topk(), Field(name="reward", dtype="float32")]
    written = write(tmp_path / "coded", prompts, codec, dtype=dtype, more=more, shard_tokens=310)
    write(tmp_path / "raw", prompts, "raw", dtype=dtype, more=more)
    assert speccache.validate(tmp_path / "coded", meaning=False).problems == []
    coded, raw = speccache.Dataset(tmp_path / "coded"), speccache.Dataset(tmp_path / "raw")
    reference = Reader(tmp_path / "coded")
    for number, sample in enumerate(coded):
        for name, referred in reference[number].items():
            assert np.array_equal(sample[name].double().numpy(), referred), name
            assert "hidden" in name or same_bits(sample[name], raw[number][name]), name

    errors, manifest = row_errors(written, read(tmp_path / "coded")), coded.manifest
    assert errors.mean(0).max() <= ERRORS[codec]
    if codec == "lossless":
        assert manifest.digest == raw.manifest.digest
        assert (manifest.row_errors(), manifest.lossy_codecs()) == ({}, [])
        return
    assert manifest.lossy_codecs() == [codec]
    assert list(manifest.row_errors()) == ["aux_hidden.0", "aux_hidden.1", "last_hidden"]
    for stated, found in zip(manifest.row_errors().values(), errors.T, strict=True):
        assert stated.rows == len(found)
        assert (stated.mean, stated.max) == pytest.approx((found.mean(), found.max()), rel=1e-3)


def test_each_codec_is_smaller_than_the_one_before(tmp_path):
    sizes = []
    for codec in ["raw", *ERRORS]:
        write(tmp_path / codec, make_prompts([250] * 3), codec, lambda p: states(p.input_ids, 512))
        sizes.append(shard_bytes(tmp_path / codec))
    # Without prediction, compact's levels would take over 6.5 bits, for a ratio under 2.5.
    assert (sizes[0] / np.array(sizes[1:]) > [1.4, 1.85, 2.8, 3.4]).all()


@pytest.mark.parametrize("codec", CODED)
def test_any_layers_and_tokens_read_as_that_part_of_the_whole(tmp_path, codec):
    def ten_columns(prompt):
        rows = states(prompt.input_ids, 20, 10)
        rows[::9, :, 3] = 20_000
        return rows

    write(tmp_path, make_prompts([600, 30]), codec, ten_columns)
    whole = read(tmp_path)
    for layers, slots in ([[8], [8]], [[7, 2], [7, 2]], [["final", 0, 8], [9, 0, 8]]):
        dataset = speccache.Dataset(tmp_path, layers=layers, mmap=True)
        for start, stop in [(0, 600), (199, 201), (205, 206), (300, 300), (450, 600)]:
            found = dataset.read(0, start, stop)
            assert same_bits(found["aux_hidden"], whole[0][start:stop, slots])
            assert same_bits(found["last_hidden"], whole[0][start:stop, 9])
        [batch] = speccache.Loader(dataset, shuffle=False, max_length=250)
        assert same_bits(batch["aux_hidden"][0], whole[0][:250, slots])
        assert same_bits(batch["aux_hidden"][1, :30], whole[1][:, slots])


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize(
    "where",
    [np.s_[0, :, [3, 50, 77]], np.s_[:, :, 9], np.s_[::2, :, 9], np.s_[17, 1, 9]],
    ids=["sink", "a channel", "a channel at times", "one value"],
)
def test_an_outlier_is_kept_and_spares_the_other_values(tmp_path, codec, where):
    def with_outliers(prompt):
        rows = states(prompt.input_ids)
        rows[where] = 70_000
        return rows

    [written] = write(tmp_path, make_prompts([200]), codec, with_outliers)
    [decoded] = read(tmp_path)
    huge = written > 60_000
    assert (decoded[huge].float() / written[huge].float() - 1).abs().max() < 0.01
    rest = row_errors([written.masked_fill(huge, 0)], [decoded.masked_fill(huge, 0)])
    assert rest.mean() < 1.5 * ERRORS[codec] and rest.max() < 0.03
    assert shard_bytes(tmp_path) < 0.7 * written.nbytes


@pytest.mark.parametrize("zeros", [1, 110, 200])
def test_int8_keeps_its_rate_among_rows_of_zeros(zeros):
    field = Field(name="aux_hidden", dtype="bfloat16", shape=(100,), layers=(-1,))
    values = to_storage_dtype(field, states(range(50))[:, 0].repeat(4, 1))
    values[:zeros] = 0
    assert len(encode("int8", field, values)) < 1.15 * values.size
    assert not round_trip("int8", field, values)[:zeros].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codec", [*LOSSY, "compact:10%", "compact:0.2%"])
@settings(max_examples=60)
@given(
    tokens=st.sampled_from([1, 2, 9, 40]),
    width=st.sampled_from([1, 2, 8, 65, 130]),
    seed=st.integers(0, 1000),
    kinds=st.lists(st.integers(0, 7), min_size=1, max_size=3),
)
@pytest.mark.filterwarnings("error")
def test_valid_values_stay_valid_and_near(codec, dtype, tokens, width, seed, kinds):
    random, limits = np.random.default_rng(seed), torch.finfo(getattr(torch, dtype))
    rows = random.normal(size=(tokens, width))
    for row in rows:
        sparse = random.random(width) < 0.1
        row[:] = [
            row,
            row * 0,
            row * 10.0 ** random.uniform(-44, 38),
            row * 10.0 ** random.uniform(-44, 38, width),
            np.where(sparse, row, 0),
            np.where(sparse, 1 + limits.eps, 1),
            np.where(sparse, limits.max, row * limits.max / 8),
            np.round(row) * limits.smallest_normal * limits.eps,
        ][random.choice(kinds)]
    field = Field(name="aux_hidden", dtype=dtype, shape=(width,), layers=(0,))
    values = to_storage_dtype(field, torch.from_numpy(rows).clamp(limits.min, limits.max))
    decoded = round_trip(codec, field, values)
    column = columns_of([field])["aux_hidden.0"]
    for row, found in zip(values[:, None], decoded[:, None], strict=True):
        assert find_invalid_value(column, row, None) or not find_invalid_value(column, found, None)
    errors = row_errors(*([torch.from_numpy(to_float32(field, v))] for v in (values, decoded)))
    assert errors.max() <= (0.03 if codec == "int8" else 2 * Codec.parse(codec).error + limits.eps)
