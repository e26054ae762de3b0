"""A capture, and steps that make one cache of another. Each says what its result must hold."""

import dataclasses
import json
import random
from dataclasses import dataclass

import fsspec
import pyarrow as pa
import torch

import speccache
from tests.combinations import truth
from tests.combinations.launching import LAUNCHES
from tests.combinations.truth import CODEC_ERROR, HIDDEN
from tests.support.caches import same_bits
from tests.support.commands import run
from tests.support.models import save_rows

TOKENS = ("input_ids", "loss_mask")
ALIASES = {
    "aux": ("aux_hidden",),
    "last": ("last_hidden",),
    "prenorm": ("last_hidden_prenorm",),
    "topk": ("topk_ids", "topk_logprobs"),
    "routes": ("routed_experts",),
}
#: By name: the model, --fields, --layers and --topk-kind.
CONTENTS = {
    "eagle": ("llama", "aux,last", (0, 1, 2), None),
    "prenorm": ("llama", "aux,prenorm,topk", (-1, 1, 2), "raw"),
    "every": ("qwen3_moe", "aux,last,prenorm,topk,routes", (3, "final", 0), "policy"),
    "stateless": ("qwen3_moe", "topk,routes", (), "policy"),
}


@dataclass
class Cache:
    path: str
    #: In order, by id: the stored fields.
    samples: dict
    layers: tuple
    #: The row error that lossy codecs may have added.
    error: float

    @property
    def fields(self):
        return [*next(iter(self.samples.values()))]

    @property
    def aliases(self):
        return [alias for alias, names in ALIASES.items() if names[0] in self.fields]

    def open(self):
        return speccache.Dataset(self.path, self.fields)

    def cut(self, fields, layers):
        slots = [self.layers.index(layer) for layer in layers]
        samples = {
            name: {key: v[:, slots] if key == "aux_hidden" else v for key, v in sample.items()}
            for name, sample in self.samples.items()
        }
        kept = [key for key in self.fields if key in (*TOKENS, *fields)]
        samples = {name: {key: sample[key] for key in kept} for name, sample in samples.items()}
        return Cache(self.path, samples, tuple(layers), self.error)


class Chain:
    def __init__(self, case, models, scratch, root=None):
        self.case, self.scratch, self._root = case, scratch, root or scratch
        self.random = random.Random(repr(case))
        model, self._fields, self._layers, self.kind = CONTENTS[case["contents"]]
        self.model, self.dtype = models[model], getattr(torch, case["dtype"])
        self._made = 0
        #: The steps that a further capture must take to be of a kind with the chain's cache.
        self._conversions = []

    def run(self):
        cache = self.capture()
        for step in (self.case["first"], self.case["second"]):
            cache = getattr(self, step)(cache)
        return cache

    def capture(self):
        out, generates = self._new_path(), self.case["text"] == "generated"
        rows = truth.make_rows(self._made)
        data = save_rows(self.scratch / f"rows{self._made}.jsonl", rows)
        flags = ["--fields", self._fields, "--dtype", self.case["dtype"], "--shard-tokens", 200]
        flags += ["--codec", self.case["codec"], "--max-reject-rate", 0.5]
        flags += [_layers_flag(self._layers)] * bool(self._layers)
        if self.kind:
            flags += ["--top-k", truth.K, "--topk-kind", self.kind]
            flags += ["--topk-rows", "all"] * (self.kind == "raw")
        flags += ["--temperature", truth.TEMPERATURE] * (self.kind == "policy")
        flags += ["--generate", "--max-new-tokens", truth.NEW_TOKENS] * generates
        self._launch("capture", "--model", self.model, "--data", data, "--out", out, *flags)

        dataset, error = speccache.Dataset(out, self._fields), CODEC_ERROR[self.case["codec"]]
        del rows[2]
        assert list(dataset.ids) == [row["id"] for row in rows]
        for row, sample in zip(rows, dataset, strict=True):
            answer = sample["input_ids"][sample["loss_mask"]].tolist() if generates else None
            for name, wanted in truth.tokens_of(row["messages"], answer).items():
                assert torch.equal(sample[name], wanted)
            computed = truth.forward(self.model, self.dtype, sample["input_ids"])
            truth.assert_true(sample, computed, self._layers, self.kind, error)
        return Cache(out, dict(zip(dataset.ids, dataset, strict=True)), self._layers, error)

    def keep(self, cache):
        return cache

    def merge(self, cache):
        other, out = self.capture(), self._new_path()
        for conversion in self._conversions:
            other = conversion(other)
        first, second = self.random.sample([cache, other], 2)
        self._launch("merge", first.path, second.path, "--out", out, "--copy")
        # The new samples get names of their own, since some formats only number them.
        samples = [*first.samples.values(), *second.samples.values()]
        names = speccache.Dataset(first.path).ids + speccache.Dataset(second.path).ids
        merged = Cache(out, dict(enumerate(samples)), cache.layers, cache.error)
        return _checked(merged, names)

    def repair(self, cache):
        before, ids = _files_of(cache.path), cache.open().ids
        plans = cache.open().manifest.plans
        flags = []
        if any("converted" in plan.identity for plan in plans):
            flags = ["--backup", self.download(cache.path)]
        shards = [name for name in before if name.startswith("shards/")]
        others = [name for name in before if name not in shards and "plan" not in name]
        self.damage_sample(cache, self.random.randrange(len(ids)))
        for name in (self.random.choice(shards), self.random.choice(others)):
            with fsspec.open(f"{cache.path}/{name}", "wb") as file:
                file.write(before[name][:-9] + b"?")
        run("validate", cache.path, code=1)
        self._launch("repair", cache.path, *flags)
        assert _files_of(cache.path) == before
        return _checked(cache, ids)

    def salvage(self, cache):
        ids, out = [*cache.open().ids], self._new_path()
        lost = self.damage_sample(cache, self.random.randrange(len(ids)))
        self._launch("repair", cache.path, "--salvage", out)
        samples = dict(item for n, item in enumerate(cache.samples.items()) if n != lost)
        del ids[lost]
        return _checked(dataclasses.replace(cache, path=out, samples=samples), ids)

    def convert(self, cache):
        codec = self.random.choice([*CODEC_ERROR])
        aliases = self.random.sample(cache.aliases, max(1, len(cache.aliases) - 1))
        layers = self.random.sample(cache.layers, len(cache.layers) * ("aux" in aliases))
        layers = layers[: self.random.randint(1, 3)]
        fields = [name for alias in aliases for name in ALIASES[alias]]
        fields += ["last_hidden"] * ("final" in layers)

        def conversion(cache):
            out, ids = self._new_path(), cache.open().ids[1:]
            flags = ["--codec", codec, "--shard-tokens", 300, "--samples", "1:"]
            flags += ["--fields", ",".join(aliases), *[_layers_flag(layers)] * bool(layers)]
            self._launch("convert", cache.path, out, *flags)
            kept = cache.cut(fields, layers)
            kept.samples = dict([*kept.samples.items()][1:])
            return _checked(dataclasses.replace(kept, path=out), ids, CODEC_ERROR[codec])

        self._conversions.append(conversion)
        return conversion(cache)

    def export(self, cache):
        """Write a peer's files, and convert them back."""
        if not (choices := list(self._exports(cache))):
            return cache
        to, fields, layers = self.random.choice(choices)
        codec = self.random.choice([*CODEC_ERROR])

        def conversion(cache):
            theirs, out = self._new_path(), self._new_path()
            flags = [_layers_flag(layers)] * bool(layers)
            self._launch("convert", cache.path, theirs, "--to", to, *flags)
            theirs = self.download(theirs)
            kept = cache.cut(fields, layers)
            if to == "distillkit":
                kept.samples = {name: _in_distillkit(s) for name, s in kept.samples.items()}
            if to == "modelopt-sparse":
                kept.samples = dict(enumerate(_by_answer(kept.samples.values())))
            ids = _checked(dataclasses.replace(kept, path=theirs)).open().ids
            self._launch("convert", theirs, out, "--codec", codec, "--model", self.model)
            return _checked(dataclasses.replace(kept, path=out), ids, CODEC_ERROR[codec])

        self._conversions.append(conversion)
        return conversion(cache)

    def _exports(self, cache):
        numbered = sorted(layer for layer in cache.layers if layer != "final")
        # These two mean the final state by the last layer's number.
        normed = [n for n in numbered if n != 3] + ["final"] * ("final" in cache.layers)
        states, unnormed = ("aux_hidden", "last_hidden"), ("aux_hidden", "last_hidden_prenorm")
        topk = ALIASES["topk"]
        for to, fields, layers, fits in (
            ("automodel", states, normed, normed),
            ("modelopt", states, normed, normed),
            ("deepspec", states, numbered, numbered and self.dtype == torch.bfloat16),
            ("specforge-dspark", states, numbered, numbered),
            ("specforge-dflash", states[:1], numbered, numbered),
            ("speculators", unnormed, numbered, numbered),
            ("modelopt-vllm", unnormed, numbered, numbered),
            ("distillkit", topk, (), self.kind == "raw"),
            ("modelopt-sparse", topk, (), self.kind == "policy"),
        ):
            if fits and set(fields) <= set(cache.fields):
                yield to, fields, layers

    def damage_sample(self, cache, number):
        """Flip a bit of a sample's last block, which no other sample shares."""
        with fsspec.open(f"{cache.path}/index.arrow") as file:
            row = pa.ipc.open_file(file.read()).read_all().to_pylist()[number]
        path = f"{cache.path}/shards/{row['shard']:06d}.arrow"
        with fsspec.open(path) as file:
            data = bytearray(file.read())
        blocks = json.loads(data[row["record_offset"] :][: row["record_size"]])["blocks"]
        offset = self.random.choice([offset for offset, size, _ in blocks[-1] if size])
        data[offset] ^= 1
        with fsspec.open(path, "wb") as file:
            file.write(data)
        return number

    def download(self, path):
        self._made += 1
        folder = self.scratch / f"copy{self._made}"
        for name, data in _files_of(path).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return str(folder)

    def _launch(self, *arguments):
        LAUNCHES[self.case["launch"]](arguments, self.random.randint(1, 5))

    def _new_path(self):
        self._made += 1
        return f"{self._root}/cache{self._made}"


def _checked(cache, ids=None, error=0):
    """Return the cache with the values that it has: the expected bits, but for a lossy codec."""
    dataset = cache.open()
    assert dataset.layers == cache.layers and (ids is None or dataset.ids == tuple(ids))
    found = dict(zip(cache.samples, dataset, strict=True))
    for name, wanted in cache.samples.items():
        for key, values in wanted.items():
            if error and key in HIDDEN:
                truth.assert_near(found[name][key], values, error)
            else:
                assert same_bits(found[name][key], values), (name, key)
    return dataclasses.replace(cache, samples=found, error=cache.error + error)


def _in_distillkit(sample):
    sample = {name: values.clone() for name, values in sample.items()}
    sample["loss_mask"][:] = True
    sample["topk_ids"][-1], sample["topk_logprobs"][-1] = 0, -torch.inf
    return sample


def _by_answer(samples):
    for sample in samples:
        mask = [*sample["loss_mask"].tolist(), False]
        starts = [t for t in range(1, len(mask)) if mask[t] and not mask[t - 1]]
        for start in starts:
            record = {key: v[: mask.index(False, start)].clone() for key, v in sample.items()}
            record["loss_mask"][:start] = False
            record["topk_ids"][: start - 1], record["topk_logprobs"][: start - 1] = 0, -torch.inf
            yield record


def _layers_flag(layers):
    return f"--layers={','.join(map(str, layers))}"


def _files_of(path):
    system, root = fsspec.url_to_fs(path, use_listings_cache=False)
    names = [name.removeprefix(f"{root}/") for name in system.find(root)]
    return {n: system.cat_file(f"{root}/{n}") for n in names if not n.startswith("runs/")}
