"""Caches that a release with `compact`'s first version began, such as the golden one."""

import json
import shutil

import pytest

import speccache
from spec.golden import write
from speccache.format import documents
from tests.core.test_spec import SPEC

GOLDEN = SPEC / "golden" / "v1-compact"


def test_a_lost_plan_is_made_again_in_its_shards_version(tmp_path):
    cache = shutil.copytree(GOLDEN, tmp_path / "cache")
    for path in ("manifest.json", "plan.json"):
        (cache / path).unlink()
    write.write_coded(cache, "compact")
    assert (cache / "plan.json").read_bytes() == (GOLDEN / "plan.json").read_bytes()


def test_an_unfinished_capture_is_finished_in_its_own_version(tmp_path):
    cache = shutil.copytree(GOLDEN, tmp_path / "cache")
    for path in ("manifest.json", "index.arrow", "rejects.jsonl", "shards/000000.arrow"):
        (cache / path).unlink()
    manifest = write.write_coded(cache, "compact")
    assert manifest.digest == speccache.Dataset(GOLDEN).manifest.digest
    assert manifest.required_features == () and speccache.validate(cache).problems == []


def test_a_release_without_the_feature_refuses_a_new_cache(tmp_path, monkeypatch):
    write.write_coded(tmp_path, "compact")
    for name in ("plan.json", "manifest.json"):
        assert json.loads((tmp_path / name).read_bytes())["required_features"] == ["compact-2"]
    monkeypatch.setattr(documents, "KNOWN_FEATURES", frozenset())
    with pytest.raises(speccache.UnsupportedCacheError, match="compact-2"):
        speccache.Dataset(tmp_path)
