"""Everything that reads a cache, held against the values that the cache should have."""

import itertools
import math

import pytest
import torch

import speccache
from spec.reference_reader import Reader
from speccache_peers.layouts import LAYOUTS
from tests.combinations import truth
from tests.layouts import by_hand
from tests.layouts.helpers import differing
from tests.support.caches import same_bits
from tests.support.commands import run, run_json


def read_by_the_spec(chain, cache):
    reader = Reader(chain.download(cache.path))
    assert len(reader) == len(cache.samples)
    for number, sample in enumerate(cache.samples.values()):
        found = reader[number]
        assert found.keys() == sample.keys()
        for name, values in sample.items():
            assert torch.equal(torch.tensor(found[name]).double(), values.double()), name


def load(chain, cache):
    """Padded and packed, with other layers, cut short, and from two caches as one."""
    layers = chain.random.sample(cache.layers, -(-len(cache.layers) // 2))
    dataset = speccache.Dataset(cache.path, cache.fields, layers or None)
    samples = [*cache.cut(cache.fields, layers).samples.values()] * 2
    for settings in ({"batch_size": 5}, {"max_tokens": 400}):
        length = chain.random.choice([None, 20, 260])
        loader = speccache.Loader([dataset] * 2, shuffle=False, max_length=length, **settings)
        _assert_serves(loader, by_hand.cut(samples, length))


def skip_damage(chain, cache):
    copy = type(cache)(chain.download(cache.path), cache.samples, cache.layers, cache.error)
    samples = [*cache.samples.values()]
    del samples[chain.damage_sample(copy, chain.random.randrange(len(samples)))]
    with pytest.raises(speccache.DamagedCacheError):
        list(speccache.Loader(copy.open()))
    _assert_serves(speccache.Loader(copy.open(), 99, shuffle=False, skip_damaged=True), samples)


def _assert_serves(loader, samples):
    served = []
    for batch in loader:
        if "cu_seqlens" in batch:
            edges = batch["cu_seqlens"].tolist()
            places = [(0, slice(*edge)) for edge in itertools.pairwise(edges)]
        else:
            places = [*enumerate(batch["attention_mask"].bool())]
        served += [{name: batch[name][place] for name in samples[0]} for place in places]
    for found, wanted in zip(served, samples, strict=True):
        assert [name for name in wanted if not same_bits(found[name], wanted[name])] == []


def lay_out(chain, cache):
    layers = sorted(layer for layer in cache.layers if layer != "final")
    dataset = speccache.Dataset(cache.path, cache.fields, layers or None)
    samples = [*cache.cut(cache.fields, layers or cache.layers).samples.values()]
    for name in LAYOUTS:
        if _fits(name, cache, layers, chain.kind):
            length = chain.random.choice([24, 70])
            options = {"check_masks": False} if name.startswith("specforge-d") else {}
            options |= {"pad_id": by_hand.PAD} if name.startswith(("auto", "nemo")) else {}
            loader = speccache.Loader(
                dataset, 2, shuffle=False, max_length=length, layout=name, layout_options=options
            )
            batch = next(iter(loader))
            wanted = by_hand.batch_by_hand(name, _Expected(samples, dataset), [0, 1], length)
            if "target_probs" in wanted:
                probs = batch.pop("target_probs"), wanted.pop("target_probs")
                torch.testing.assert_close(*probs, rtol=0.05, atol=1e-4)
            assert differing(batch, wanted) == [], name


def _fits(layout, cache, layers, kind):
    held = set(cache.aliases)
    if layout == "nemo-rl":
        return "routes" in held
    if layout == "modelopt-sparse":
        return "topk" in held and kind == "policy"
    if layout.startswith("speculators"):
        return layers and "prenorm" in held
    if (layout.endswith("eagle3") and len(layers) != 3) or not layers:
        return False
    refused = {"automodel-dspark": 3, "automodel-eagle3": -1}.get(layout) in layers
    return not refused and ("last" in held or layout == "specforge-dflash")


class _Expected(list):
    def __init__(self, samples, dataset):
        super().__init__(samples)
        self._dataset = dataset

    def __getattr__(self, name):
        return getattr(self._dataset, name)


def compute_logits(chain, cache):
    dataset = speccache.Dataset(cache.path)
    if "last_hidden" in dataset.fields:
        sample = dataset[-1]
        wanted = truth.forward(chain.model, chain.dtype, sample["input_ids"])["logits"]
        logits = dataset.logits(sample["last_hidden"].float())
        truth.assert_near(logits, wanted, truth.ROUNDING[chain.dtype] + cache.error)


def check(chain, cache):
    run("validate", cache.path, "--teacher", chain.model, "--teacher-samples", 2)
    page = chain.scratch / "page.html"
    report = run_json("inspect", cache.path, "--html", page)
    masks = [sample["loss_mask"] for sample in cache.samples.values()]
    assert (report["samples"], report["tokens"]) == (len(masks), sum(map(len, masks)))
    assert report["supervised_tokens"] == sum(mask.sum() for mask in masks)
    assert f"{report['tokens']:,}" in page.read_text()
    has_states = bool(set(cache.fields) & set(truth.HIDDEN))
    lossy = speccache.Dataset(cache.path).manifest.lossy_codecs()
    assert not has_states or bool(lossy) == bool(cache.error)


def compare(chain, cache):
    for codec in ("raw", "int8"):
        run("convert", cache.path, chain.scratch / codec, "--codec", codec)
        differs = codec == "int8" and bool(set(cache.fields) & set(truth.HIDDEN))
        run("diff", cache.path, chain.scratch / codec, code=int(differs))


def train(chain, cache):
    held = set(cache.aliases)
    flags = []
    if "aux" in held and held & {"last", "prenorm"}:
        flags += [["dspark", "--mask-token", 271, "--num-anchors", 2, "--markov-rank", 4]]
        flags += [["eagle3"]] * (len(set(cache.layers) - {3, "final", -1}) == 3)
    if "topk" in held and chain.kind == "policy":
        flags += [["external", "--draft-model", chain.model]]
    if flags:
        common = ["--cache", cache.path, "--out", chain.scratch / "draft", "--max-steps", 1]
        report = run_json("train", *common, "--algorithm", *chain.random.choice(flags))
        assert 0 < report["log"][0]["loss"] < math.inf


ALL = (read_by_the_spec, load, skip_damage, lay_out, compute_logits, check, compare, train)
