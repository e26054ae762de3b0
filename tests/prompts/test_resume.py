"""Resuming a capture whose rows an earlier version parsed."""

import json
import shutil

import pytest

import speccache
from speccache_prompts import source
from speccache_prompts.rows import flags
from tests.support.caches import files_of
from tests.support.models import conversations, save_model, save_rows


class Stopped(Exception):
    pass


class StopOncePlanned(speccache.Reporter):
    def __init__(self, cache):
        self.cache = cache

    def progress(self, stage, done, total, unit):
        if done and (self.cache / "plan.json").exists():
            raise Stopped


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target") / "model")


@pytest.fixture
def capture(target, tmp_path):
    def run(name, *, stop=False, **settings):
        out = tmp_path / name
        settings |= {"model": target, "data": tmp_path / "rows.jsonl", "shard_tokens": 100}
        if not stop:
            return speccache.capture(out=out, **settings)
        with pytest.raises(Stopped):
            speccache.capture(out=out, reporter=StopOncePlanned(out), **settings)
        assert list((out / "prepared").iterdir())

    return run


def as_before(patch):
    """The first release stated no parser, and read neither `status` nor `truncated`."""
    init = source.ConversationSource.__init__

    def without_version(self, *arguments):
        init(self, *arguments)
        del self.origin["row_parser"]

    patch.setattr(source.ConversationSource, "__init__", without_version)
    patch.setattr(flags, "outcome", lambda keys, owner: "")


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("column", [{"truncated": True}, {"status": "error"}], ids=str)
def test_rows_that_now_read_otherwise_are_refused(capture, tmp_path, monkeypatch, column, prepared):
    rows = conversations(12)
    save_rows(tmp_path / "rows.jsonl", [*rows[:-1], rows[-1] | column])
    with monkeypatch.context() as patch:
        as_before(patch)
        capture("cache", stop=True)
    if not prepared:
        shutil.rmtree(tmp_path / "cache/prepared")
    before = files_of(tmp_path / "cache")
    with pytest.raises(speccache.IdentityError, match=r"(?s)identity.*rows differently.*new --out"):
        capture("cache")
    assert files_of(tmp_path / "cache") == before


def test_rows_that_read_as_before_resume_to_the_same_bytes(capture, tmp_path, monkeypatch):
    save_rows(tmp_path / "rows.jsonl", conversations(12))
    with monkeypatch.context() as patch:
        as_before(patch)
        capture("whole")
        capture("cache", stop=True)
    assert "row_parser" not in json.loads((tmp_path / "cache/plan.json").read_text())["origin"]
    capture("cache")
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "whole")


def test_a_resume_of_this_versions_capture_reads_no_rows(capture, tmp_path, monkeypatch):
    save_rows(tmp_path / "rows.jsonl", conversations(12))
    capture("cache", stop=True)
    monkeypatch.setattr(source.ConversationSource, "read", None)
    capture("cache")
    assert len(speccache.Dataset(tmp_path / "cache")) == 12
