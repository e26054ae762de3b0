"""A codec's size is estimated from other targets. A wrong estimate is named, and loses nothing."""

import pytest

import speccache
from tests.support.caches import files_of, hidden, make_prompts, write_cache

PROMPTS = make_prompts([100] * 6)
OPTIONS = {"fields": hidden(width=64), "codec": "lossless", "shard_tokens": 100}


class Warnings(speccache.Reporter):
    def __init__(self):
        self.given = []

    def warn(self, message):
        self.given.append(message)


@pytest.fixture(autouse=True)
def far_too_low(monkeypatch):
    monkeypatch.setattr("speccache.writing.sizes._LOSSLESS_BITS", {"bfloat16": 1})
    monkeypatch.setattr("speccache.writing.forecast._NOTABLE_BYTES", 0)


def test_it_is_named_once(tmp_path):
    write_cache(tmp_path, PROMPTS, reporter=(reporter := Warnings()), **OPTIONS)
    (warning,) = reporter.given
    assert "was estimated at" in warning and "by its shards so far it takes" in warning


def test_max_bytes_stops_the_capture_at_its_first_shard_and_a_higher_one_resumes(tmp_path):
    with pytest.raises(speccache.CaptureError, match=r"estimated at .* allows 100\.0 kB"):
        write_cache(tmp_path / "cache", PROMPTS, max_bytes=100_000, **OPTIONS)
    with pytest.raises(speccache.PreflightError, match="Those shards are safe"):
        write_cache(tmp_path / "cache", PROMPTS, max_bytes=100_000, **OPTIONS)
    assert len(write_cache(tmp_path / "cache", PROMPTS, max_bytes=300_000, **OPTIONS)) == 5
    write_cache(tmp_path / "unbroken", PROMPTS, **OPTIONS)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "unbroken")


def test_a_cache_that_passes_max_bytes_with_its_last_shard_is_completed(tmp_path):
    reporter, options = Warnings(), OPTIONS | {"shard_tokens": 600}
    write_cache(tmp_path, PROMPTS, max_bytes=100_000, reporter=reporter, **options)
    assert "past --max-bytes" in reporter.given[0] and len(speccache.Dataset(tmp_path)) == 6


def test_a_resume_asks_for_the_room_that_the_shards_show(tmp_path, monkeypatch):
    monkeypatch.setattr("speccache.storage.local.LocalStore.free_bytes", lambda store: 100_000)
    with pytest.raises(speccache.CaptureError):
        write_cache(tmp_path, PROMPTS, max_bytes=100_000, **OPTIONS)
    with pytest.raises(speccache.PreflightError, match=r"needs about 1\d\d\.\d kB more"):
        write_cache(tmp_path, PROMPTS, **OPTIONS)
