"""Ours to a peer's format and back, on drawn caches. The fixtures vouch for the readers."""

import pickle
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import speccache
from speccache.foreign.record import RECORD
from speccache_peers.formats import modelopt_sparse, speculators, writing
from tests.formats.helpers import EXPORTING, assert_same, states, topk, validate
from tests.support.caches import make_head, make_prompts, write_cache

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=13)
FLOATS = st.sampled_from(["bfloat16", "float16", "float32"])
SEEDS = st.integers(0, 1000)
# The fields that come back, and the layers that a format can name.
HIDDEN = {
    "automodel": (["aux", "last"], [-1, 0, 1, 2, "final"]),
    "deepspec": (["aux", "last"], [-1, 0, 1, 2, 3]),
    "specforge-eagle3": (["aux", "last"], [-1, 0, 1, 2, 3]),
    "specforge-dflash": (["aux"], [-1, 0, 1, 2, 3]),
    "specforge-dspark": (["aux", "last"], [-1, 0, 1, 2, 3]),
    "speculators": (["aux", "prenorm"], [-1, 0, 1, 2, 3]),
    "modelopt": (["aux", "last"], [-1, 0, 1, 2, "final"]),
    "modelopt-vllm": (["aux", "prenorm"], [-1, 0, 1, 2, 3]),
}


@pytest.fixture(autouse=True)
def small_shards():
    with (
        mock.patch.object(writing, "SHARD_BYTES", 1500),
        mock.patch.object(speculators, "_TABLE_TOKENS", 40),
        mock.patch.object(speculators, "_BATCH_TOKENS", 15),
        mock.patch.object(modelopt_sparse, "_SHARD_SLOTS", 30),
    ):
        yield


@pytest.mark.parametrize("name", HIDDEN)
@settings(max_examples=6)
@given(data=st.data(), lengths=LENGTHS, dtype=FLOATS, seed=SEEDS)
def test_hidden_states_come_back_bit_for_bit(name, data, lengths, dtype, seed):
    fields, choices = HIDDEN[name]
    count = 3 if name.endswith("eagle3") else data.draw(st.integers(2, 5))
    layers = data.draw(st.permutations(choices))[:count]
    dtype = "bfloat16" if name == "deepspec" else dtype
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs, back, direct = (
            Path(scratch) / n for n in ("ours", "theirs", "back", "direct")
        )
        write_cache(ours, make_prompts(lengths, seed), states(dtype, layers), head=make_head())
        speccache.convert(ours, theirs, to=name, **EXPORTING.get(name, {}))
        if name.startswith(("deepspec", "modelopt")):
            layers = sorted(layers, key=choices.index)
        wanted = speccache.Dataset(ours, fields, layers)
        found = pickle.loads(pickle.dumps(speccache.Dataset(theirs)))
        assert (found.fields, found.layers) == (wanted.fields, wanted.layers)
        assert found.lengths.tolist() == lengths
        assert found.supervised_counts.tolist() == wanted.supervised_counts.tolist()
        assert_same(found, wanted)
        span = data.draw(st.tuples(st.integers(-22, 22), st.integers(-22, 22)))
        assert_same([found.read(-1, *span)], [wanted.read(-1, *span)])
        digest = speccache.convert(ours, direct, fields=fields, layers=layers)["digest"]
        assert speccache.convert(theirs, back)["digest"] == digest


@settings(max_examples=10)
@given(
    lengths=LENGTHS, k=st.integers(1, 6), dtype=st.sampled_from(["float16", "float32"]), seed=SEEDS
)
def test_distillkit_keeps_every_row_but_the_last(lengths, k, dtype, seed):
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch) / "ours", Path(scratch) / "theirs"
        write_cache(ours, make_prompts(lengths, seed), topk(k, dtype, kind="raw", rows="all"))
        speccache.convert(ours, theirs, to="distillkit")
        (theirs / RECORD).unlink()
        wanted = list(speccache.Dataset(ours))
        for sample in wanted:
            sample["loss_mask"][:] = True
            sample["topk_ids"][-1], sample["topk_logprobs"][-1] = 0, -torch.inf
        found = speccache.Dataset(theirs, pad_id=50)
        order = np.random.default_rng(seed).permutation(len(lengths))
        assert_same([found[n] for n in order], [wanted[n] for n in order])
        assert validate(theirs, pad_id=50).problems == []


@settings(max_examples=10)
@given(
    lengths=LENGTHS, k=st.integers(1, 6), dtype=st.sampled_from(["float16", "float32"]), seed=SEEDS
)
def test_a_sparse_dump_has_a_record_for_each_answer(lengths, k, dtype, seed):
    policy = {"kind": "policy", "rows": "supervised", "temperature": 0.7, "top_p": 0.9}
    prompts = make_prompts([*lengths, 4], seed)
    prompts[-1].loss_mask[2] = True
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch) / "ours", Path(scratch) / "theirs"
        write_cache(ours, prompts, topk(k, dtype, **policy))
        report = speccache.convert(ours, theirs, to="modelopt-sparse")
        wanted = []
        for sample in speccache.Dataset(ours):
            mask, start = [False, *sample["loss_mask"].tolist()[1:], False], None
            for place in range(1, len(mask)):
                if mask[place] and not mask[place - 1]:
                    start = place
                if mask[place - 1] and not mask[place]:
                    answer = {key: values[:place].clone() for key, values in sample.items()}
                    answer["loss_mask"][:start] = False
                    for rows in slice(0, start - 1), -1:
                        answer["topk_ids"][rows], answer["topk_logprobs"][rows] = 0, -torch.inf
                    wanted.append(answer)
        found = speccache.Dataset(theirs, local_cache=Path(scratch) / "decoded")
        assert_same(found, wanted)
        assert found.manifest.field("topk_logprobs").attributes == policy
        assert (report["samples"], report["tokens"]) == (len(wanted), found.lengths.sum())
        assert set(found.sources) <= {"src0", "src1"}
