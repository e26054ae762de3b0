"""Caches that a release with the first lossy encoders began, such as the golden ones."""

import json
import shutil

import pytest

import speccache
from spec.golden import write
from speccache.format import documents
from tests.core.test_spec import SPEC

lossy = pytest.mark.parametrize("codec", ["int8", "compact"])
# What release a39ee87 makes of the golden values. The golden int8 cache is older than that.
FIRST_INT8_DIGEST = "a20719017c8842cc3529ab8087bd2d9a"


@lossy
def test_a_lost_plan_is_made_again_in_its_shards_version(tmp_path, codec):
    golden = SPEC / "golden" / f"v1-{codec}"
    cache = shutil.copytree(golden, tmp_path / "cache")
    for path in ("manifest.json", "plan.json"):
        (cache / path).unlink()
    write.write_coded(cache, codec)
    assert (cache / "plan.json").read_bytes() == (golden / "plan.json").read_bytes()


@lossy
def test_an_unfinished_capture_is_finished_in_its_own_version(tmp_path, codec):
    golden = SPEC / "golden" / f"v1-{codec}"
    cache = shutil.copytree(golden, tmp_path / "cache")
    for path in ("manifest.json", "index.arrow", "rejects.jsonl", "shards/000000.arrow"):
        (cache / path).unlink()
    manifest = write.write_coded(cache, codec)
    expected = FIRST_INT8_DIGEST if codec == "int8" else speccache.Dataset(golden).manifest.digest
    assert manifest.digest == expected
    assert manifest.required_features == () and speccache.validate(cache).problems == []


def test_a_new_int8_cache_requires_no_feature(tmp_path):
    manifest = write.write_coded(tmp_path, "int8")
    assert manifest.shards[0].codec.version == 2 and manifest.required_features == ()
    assert manifest.digest != FIRST_INT8_DIGEST


def test_a_release_without_the_feature_refuses_a_new_cache(tmp_path, monkeypatch):
    write.write_coded(tmp_path, "compact")
    for name in ("plan.json", "manifest.json"):
        assert json.loads((tmp_path / name).read_bytes())["required_features"] == ["compact-2"]
    monkeypatch.setattr(documents, "KNOWN_FEATURES", frozenset())
    with pytest.raises(speccache.UnsupportedCacheError, match="compact-2"):
        speccache.Dataset(tmp_path)
