"""The library against spec/: its text, its schemas, its golden cache and its reference reader."""

import ast
import json
import re
import struct
import sys

import jsonschema
import numpy as np
import polars
import pyarrow as pa
import pytest
import torch
import xxhash

import speccache
from spec import write_schemas
from spec.golden import values, write
from spec.reference_reader import Reader
from speccache.format import limits
from speccache.format.arrow import INDEX_SCHEMA
from tests.support.caches import REPOSITORY
from tests.support.commands import run_python

SPEC = REPOSITORY / "spec"
GOLDEN = SPEC / "golden" / "v1-raw"
GOLDEN_DIGEST = "9bd406fa1400f49296b5be756e79e90d"


@pytest.fixture(scope="module", params=["committed", "written now"])
def cache(request, tmp_path_factory):
    if request.param == "committed":
        return GOLDEN
    folder = tmp_path_factory.mktemp("golden")
    write.write(folder)
    return folder


def manifest_of(cache):
    return json.loads((cache / "manifest.json").read_bytes())


def description_of(shard):
    reader = pa.ipc.open_file(shard)
    batch, metadata = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    text = metadata[b"speccache.description"]
    assert len(batch) == 0
    assert metadata[b"speccache.checksum"].decode() == xxhash.xxh3_128_hexdigest(text)
    header, *lines = map(json.loads, text.splitlines())
    return header, lines[: header["samples"]], lines[header["samples"] :]


def schema(name):
    return json.loads((SPEC / "schemas" / f"{name}.schema.json").read_text())


def test_both_readers_find_the_golden_values(cache):
    assert speccache.validate(cache).problems == []
    dataset, reference = speccache.Dataset(cache), Reader(cache)
    assert dataset.manifest.digest == GOLDEN_DIGEST
    assert list(zip(dataset.ids, dataset.sources, dataset.lengths, strict=True)) == values.SAMPLES
    assert [shard.samples for shard in dataset.manifest.shards] == [2, 1, 0]
    for number in range(len(values.SAMPLES)):
        expected = values.sample(number)
        assert dataset[number].keys() == reference[number].keys() == expected.keys()
        for name, array in expected.items():
            assert np.array_equal(dataset[number][name].double().numpy(), array), name
            assert np.array_equal(reference[number][name], array), name


def test_both_readers_apply_the_head_as_the_text_says(cache):
    dataset, reference = speccache.Dataset(cache), Reader(cache)
    state, weights = values.sample(0)["last_hidden"], values.weights()
    logits = np.tanh((state @ weights["head.weight"].T)[:, :22] / 2 / 30) * 30
    np.testing.assert_allclose(dataset.logits(torch.from_numpy(state)), logits, atol=1e-5)
    np.testing.assert_allclose(reference.logits(state), logits, atol=1e-5)
    normed = (
        state / np.sqrt((state**2).mean(-1, keepdims=True) + 1e-6) * (1 + weights["norm.weight"])
    )
    rounded = torch.from_numpy(normed).bfloat16()
    assert torch.equal(dataset.head.normalize(torch.from_numpy(state).bfloat16()), rounded)
    assert np.array_equal(reference.normalize(state), rounded.float().numpy())


def test_the_digest_follows_from_the_text_alone(cache):
    def bfloat16(array):
        return (array.view(np.uint32) >> 16).astype("<u2")

    fraction = "f64:" + struct.pack(">d", 0.9).hex()
    meaning = (
        '[{"attributes":{},"dtype":"bfloat16","layers":[2,-1,"final"],"name":"aux_hidden","shape":[4]},'
        '{"attributes":{},"dtype":"int64","layers":null,"name":"input_ids","shape":[]},'
        '{"attributes":{},"dtype":"bfloat16","layers":null,"name":"last_hidden","shape":[4]},'
        '{"attributes":{},"dtype":"bfloat16","layers":null,'
        '"name":"last_hidden_prenorm","shape":[4]},'
        '{"attributes":{},"dtype":"bool","layers":null,"name":"loss_mask","shape":[]},'
        '{"attributes":{"by":"ä\\n","discount":"' + fraction + '","scale":2},'
        '"dtype":"float32","layers":null,"name":"reward","shape":[]},'
        '{"attributes":{"moe_layers":[1,2],"num_experts":6},'
        '"dtype":"int64","layers":null,"name":"routed_experts","shape":[2,2]},'
        '{"attributes":{},"dtype":"int64","layers":null,"name":"topk_ids","shape":[3]},'
        '{"attributes":{"kind":"raw","rows":"all"},'
        '"dtype":"float16","layers":null,"name":"topk_logprobs","shape":[3]}]\n'
    ).replace(" ", "")
    hashes = []
    for number in range(len(values.SAMPLES)):
        sample = values.sample(number)
        columns_by_name = [
            bfloat16(sample["aux_hidden"][:, 1]),
            bfloat16(sample["aux_hidden"][:, 0]),
            sample["input_ids"].astype("<i8"),
            bfloat16(sample["last_hidden"]),
            bfloat16(sample["last_hidden_prenorm"]),
            sample["loss_mask"].astype("u1"),
            sample["reward"].astype("<f4"),
            sample["routed_experts"].astype("<i8"),
            sample["topk_ids"].astype("<i8"),
            sample["topk_logprobs"].astype("<f2"),
        ]
        pieces = [c[t : t + 256].tobytes() for c in columns_by_name for t in range(0, len(c), 256)]
        hashes.append(xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_64_digest, pieces))))
    assert pa.ipc.open_file(cache / "index.arrow").read_all()["hash"].to_pylist() == hashes
    assert xxhash.xxh3_128_hexdigest(meaning.encode() + b"".join(hashes)) == GOLDEN_DIGEST


def test_every_byte_is_checksummed_as_the_text_says(cache):
    manifest = manifest_of(cache)
    for name in ("manifest.json", "plan.json", "target/head.json"):
        first, _, rest = (cache / name).read_bytes().partition(b"\n")
        assert first.decode() == f'{{"checksum": "{xxhash.xxh3_128_hexdigest(rest)}",'
    for entry in manifest["files"]:
        data = (cache / entry["path"]).read_bytes()
        assert (len(data), xxhash.xxh3_128_hexdigest(data)) == (entry["bytes"], entry["checksum"])
    for entry in manifest["shards"]:
        data = np.fromfile(cache / entry["path"], np.uint8)
        header, records, _ = description_of(cache / entry["path"])
        is_framing = np.arange(len(data)) < header["body_bytes"]
        for offset, size, checksum in (b for r in records for chunk in r["blocks"] for b in chunk):
            assert xxhash.xxh3_64_hexdigest(data[offset : offset + size]) == checksum
            is_framing[offset : offset + size] = False
        assert xxhash.xxh3_128_hexdigest(data[is_framing]) == header["framing_checksum"]
        assert xxhash.xxh3_128_hexdigest(data[entry["body_bytes"] :]) == entry["tail_checksum"]
    listed = {entry["path"] for entry in manifest["files"] + manifest["shards"]}
    present = {str(path.relative_to(cache)) for path in cache.rglob("*") if path.is_file()}
    assert {path for path in present if not path.startswith("runs/")} == listed | {"manifest.json"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest.pop("digest"),
        lambda manifest: manifest.update(format_version=2),
        lambda manifest: manifest["shards"][0].update(path="../outside.arrow"),
        lambda manifest: manifest["fields"][0].update(dtype="float8"),
    ],
)
def test_the_schema_refuses_a_wrong_manifest(edit):
    manifest = manifest_of(GOLDEN)
    edit(manifest)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema("manifest"))


@pytest.mark.parametrize("name", write_schemas.MODELS)
def test_a_schema_is_the_librarys_model_and_the_text_names_its_members(name):
    stored = schema(name)
    assert stored == write_schemas.schema_of(write_schemas.MODELS[name])
    objects = [stored, *stored.get("$defs", {}).values()]
    members = {member for definition in objects for member in definition.get("properties", ())}
    text = (SPEC / "format.md").read_text() + (SPEC / "following.md").read_text()
    words = set(re.findall(r"\w+", text))
    assert (members | set(INDEX_SCHEMA.names)) - words == set()


def test_the_text_states_the_librarys_limits():
    stated = (SPEC / "format.md").read_text().partition("## 10. Limits")[2]
    for name, limit in vars(limits).items():
        if name.startswith("MAX_"):
            spellings = (f"{limit:,}", f"{limit / 2**20:g} MiB", f"{limit / 2**30:g} GiB")
            assert any(f" {spelling}" in stated for spelling in spellings), name


def test_the_reference_reader_stands_alone():
    source = SPEC / "reference_reader.py"
    nodes = list(ast.walk(ast.parse(source.read_text())))
    imported = {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"numpy", "pyarrow"}
    assert GOLDEN_DIGEST in run_python(source, GOLDEN)[0]


def test_polars_and_pyarrow_open_a_shard_as_it_is(cache):
    for shard in cache.glob("shards/*"):
        pa.ipc.open_file(shard).read_all().validate(full=True)
    frame = polars.read_ipc(cache / "shards" / "000000.arrow")
    tokens = np.concatenate([values.sample(number)["input_ids"] for number in (0, 1)])
    assert frame["input_ids"].to_list() == tokens.tolist()
    assert frame["topk_ids"].to_list()[:3] == [[], [1], [2, 7]]
