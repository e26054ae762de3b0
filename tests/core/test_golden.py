"""The committed caches of version 1. If a pin here fails, a promise is broken: mend the code."""

import hashlib
import json
import shutil

import jsonschema
import numpy as np
import pytest
import torch

import speccache
from spec.golden import values, write
from spec.reference_reader import Reader
from tests.codecs.helpers import ERRORS, row_errors
from tests.core.test_spec import SPEC, description_of, schema
from tests.support.caches import files_of

#: Each cache's digest, and the start of a SHA-256 of all its files.
PINS = {
    "v1-compact": ("f11e8f136a3452b1e385d27b9dcaca63", "0b321a6baea13024"),
    "v1-compact-2": ("0dc7d37de56f40c1f3def9d2d8072b0b", "6c9de3156cf99066"),
    "v1-int8": ("85d488b64bc84e9168effd79c3135d42", "8cf823e69f113b6d"),
    "v1-lossless": ("456dda043624875ddef35c770ab74bad", "068888870b32e83a"),
    "v1-merged-float16": ("e9534d2d1b70295c3979cbafa3a52d7a", "164ce010cfb568ea"),
    "v1-merged-float32": ("2b59679d290ff61d81be87f0bf37a013", "fbcce8f6c9d548be"),
    "v1-other-writer": ("81a89509db788068785dfa56bd397fbc", "6fbbfa4cd2bf3391"),
    "v1-raw": ("9bd406fa1400f49296b5be756e79e90d", "61a772e6e67a7724"),
}
#: The most mean and row error under `DRAFT_CODEC`. A dead zone errs by up to 2.3 times the aim.
DRAFT_ERRORS = {"aux": (0.32, 2.3 * 0.3), "last": (0.025, 2.3 * 0.05)}


def expected_samples(name):
    """Yield each sample's codec and values."""
    kind = name.removeprefix("v1-")
    if kind.startswith("merged-"):
        for number in range(8):
            yield values.MERGED_CODECS[number // 2], values.merged_sample(kind[7:], number)
    elif kind == "compact-2":
        yield from ((kind, values.draft_sample(number)) for number in range(3))
    elif kind in ERRORS:
        yield from ((kind, values.coded_sample(number)) for number in range(3))
    else:
        yield from (("raw", values.sample(number)) for number in range(3))


def as_array(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def test_no_golden_cache_has_been_written_again():
    found = {}
    for folder in (SPEC / "golden").glob("v*-*"):
        files = files_of(folder, runs=True)
        whole = b"".join(path.encode() + files[path] for path in sorted(files))
        digest = json.loads(files["manifest.json"])["digest"]
        found[folder.name] = digest, hashlib.sha256(whole).hexdigest()[:16]
    assert found == PINS


@pytest.mark.parametrize("name", PINS)
def test_it_is_valid_and_both_readers_find_its_values(name):
    cache = SPEC / "golden" / name
    result = speccache.validate(cache)
    assert (result.problems, result.digest) == ([], PINS[name][0])
    dataset, reference = speccache.Dataset(cache), Reader(cache)
    samples = zip(expected_samples(name), dataset, reference, strict=True)
    for (codec, expected), found, referred in samples:
        assert referred.keys() <= found.keys()
        assert referred.keys() == expected.keys() or name == "v1-other-writer"
        for field, array in referred.items():
            assert np.array_equal(as_array(found[field]), array), field
            mean, most = ERRORS.get(codec, 0), 3 * ERRORS.get(codec, 0)
            if "hidden" in field and codec == "compact-2":
                mean, most = DRAFT_ERRORS[field.split("_")[0]]
            if "hidden" in field and mean:
                errors = row_errors([torch.from_numpy(expected[field])], [found[field]])
                assert errors.mean() <= mean and errors.max() <= most, field
            else:
                assert np.array_equal(array, expected[field]), field


@pytest.mark.parametrize("name", PINS)
def test_every_json_object_fits_its_schema(name):
    cache, all_rejects = SPEC / "golden" / name, []
    for path in cache.rglob("*.json"):
        if (kind := "plan" if path.parent.name == "plans" else path.stem) != "config":
            jsonschema.validate(json.loads(path.read_bytes()), schema(kind))
    for shard in sorted(cache.glob("shards/*")):
        header, records, rejects = description_of(shard)
        for kind, lines in (
            ("shard-header", [header]),
            ("sample-record", records),
            ("reject", rejects),
        ):
            for line in lines:
                jsonschema.Draft202012Validator(schema(kind)).validate(line)
        all_rejects += rejects
    assert list(map(json.loads, (cache / "rejects.jsonl").read_text().splitlines())) == all_rejects


@pytest.mark.parametrize("name", PINS)
def test_a_lost_manifest_is_rebuilt_with_its_digest(name, tmp_path):
    cache = shutil.copytree(SPEC / "golden" / name, tmp_path / "cache")
    (cache / "manifest.json").unlink()
    speccache.repair(cache)
    assert speccache.Dataset(cache).manifest.digest == PINS[name][0]


def test_lossless_has_the_digest_of_raw(tmp_path):
    assert write.write_coded(tmp_path, "raw").digest == PINS["v1-lossless"][0]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_todays_writer_gives_the_exact_samples_their_hashes(dtype, tmp_path):
    write.write_merged(tmp_path, dtype)
    now, then = (
        Reader(c).index["hash"][:4] for c in (tmp_path, SPEC / f"golden/v1-merged-{dtype}")
    )
    assert now == then


def test_a_merged_cache_has_its_targets_files():
    cache = SPEC / "golden/v1-merged-float16"
    dataset, reference, weights = speccache.Dataset(cache), Reader(cache), values.merged_weights()
    assert [shard.samples for shard in dataset.manifest.shards] == [2, 2, 2, 0, 2]
    assert dataset.target_config == {"model_type": "formula"}
    assert json.loads(dataset.tokenizer_json)["model"]["vocab"]["t5"] == 5

    state = values.merged_sample("float16", 0)["last_hidden_prenorm"]
    x = state.astype(np.float64)
    x = ((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)).astype("f2")
    normed = (x * weights["norm.weight"] + weights["norm.bias"]).astype("f2").astype("f4")
    logits = 3 * (normed / 4 @ weights["embedding.weight"].T + weights["head.bias"])
    for found in (dataset.head.normalize(torch.from_numpy(state)), reference.normalize(state)):
        np.testing.assert_allclose(found, normed, atol=0.01)
    for found in (dataset.logits(torch.from_numpy(normed)), reference.logits(normed)):
        np.testing.assert_allclose(found, logits, atol=1e-3)
